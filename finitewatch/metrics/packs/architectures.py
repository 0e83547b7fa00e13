"""Finds a sender's GPU architecture: the one it states, or else a guess from counter names."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from finitewatch.protocol.source import Variable

STATED = "gpu_arch"
ASSUMED = "assumed_gpu_arch"

# The first match wins, since each AMD generation has most counters of the one before.
_COUNTER_PATTERNS = {
    "gfx950": re.compile(r"^(TCC_EA0_RDREQ_(64|128)B|SQ_INSTS_VALU_MFMA_MOPS_F6F4)", re.MULTILINE),
    "gfx942": re.compile(r"^(TCC_EA0_|SQ_INSTS_VALU_MFMA_MOPS_F8)", re.MULTILINE),
    "gfx90a": re.compile(r"^((SQ|TCC|TCP|GRBM)_|(FETCH|WRITE)_SIZE$)", re.MULTILINE),
    "sm_": re.compile(r"^(gpu|sm|smsp|dram|lts|l1tex)__", re.MULTILINE),
}
_SAME_AS = {"gfx940": "gfx942", "gfx941": "gfx942"}


def stated(variables: Mapping[str, Variable]) -> str | None:
    if STATED not in variables:
        return None
    return str(variables[STATED]).partition(":")[0].lower()  # gfx90a:sramecc+:xnack-


def fits(architecture: str, patterns: Iterable[str]) -> bool:
    names = (architecture, _SAME_AS.get(architecture, architecture))
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


@lru_cache(maxsize=128)
def _matching(names: str) -> list[str]:
    return [name for name, pattern in _COUNTER_PATTERNS.items() if pattern.search(names)]


def with_assumed(
    variables: Mapping[str, Variable], columns: Iterable[str], before: Mapping[str, Variable]
) -> dict[str, Variable]:
    """Adds the guess. Counter sets rotate, so the job's earlier guess in `before` counts too."""
    if STATED in variables:
        return dict(variables)
    matching, earlier = _matching("\n".join(columns)), before.get(ASSUMED)
    if earlier in _COUNTER_PATTERNS and (not matching or str(earlier)[:2] == matching[0][:2]):
        matching = [name for name in _COUNTER_PATTERNS if name in (*matching, earlier)]
    return {**variables, ASSUMED: matching[0]} if matching else dict(variables)
