"""How far the ratio of a kernel's mean times in two runs can be off by chance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Student's t for 99%, from these degrees of freedom on.
_T = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 7: 3.50, 10: 3.17, 20: 2.85, 60: 2.66}
ASSUMED_SHARE, ASSUMED_SECONDS = 0.1, 1e-6


class Noise(NamedTuple):
    share: float  # of the earlier mean
    source: str


def noise_of(
    before: Mapping[str, Any], after: Mapping[str, Any], pairs: Sequence[tuple[float, float]]
) -> Noise:
    """`pairs` has the times of the n-th launches of both runs, if those launched alike."""
    counts = [_timed(before), _timed(after)]
    deviations = [kernel.get("std_seconds") for kernel in (before, after)]
    # Equal times mean a coarse clock or a summary, and not a lack of noise.
    if not all(deviations):
        return Noise(max(ASSUMED_SHARE, ASSUMED_SECONDS / before["mean_seconds"]), "assumed")
    error = math.hypot(
        *((std or 0) / math.sqrt(n) for std, n in zip(deviations, counts, strict=True))
    )
    spread = Noise(_t(min(counts) - 1) * error / before["mean_seconds"], "spread")
    return min(spread, _paired(pairs, counts[0])) if len(pairs) > 1 else spread


def _paired(pairs: Sequence[tuple[float, float]], launches: int) -> Noise:
    """One kernel often runs at several sizes. Pairing keeps those differences out of the noise."""
    earlier, later = (math.fsum(times) / len(pairs) for times in zip(*pairs, strict=True))
    if not earlier:
        return Noise(math.inf, "paired")
    distance = math.hypot(*(b - a * later / earlier for a, b in pairs))
    error = distance / math.sqrt((len(pairs) - 1) * launches)
    return Noise(_t(len(pairs) - 1) * error / earlier, "paired")


def _timed(kernel: Mapping[str, Any]) -> int:
    return int(kernel["counts"]["duration_ns"]["finite"])


def _t(freedom: int) -> float:
    return _T[max(least for least in _T if least <= max(1, freedom))]
