"""Looks up a GPU's peak rates in the `gpus` sections of the packs."""

import re
from collections.abc import Mapping, Sequence

from finitewatch.metrics.packs.pack import Gpu
from finitewatch.protocol.source import PARTITION, Ceilings, Variable

_VENDORS_AND_PUNCTUATION = re.compile(r"\b(nvidia|tesla|amd|instinct)\b|[^a-z0-9]")


def roof_for(
    gpus: Sequence[Gpu], model: str | None, facts: Mapping[str, Variable], given: Ceilings | None
) -> Ceilings | None:
    """A user's figures override the `given` roof, which overrides the built-in table."""
    is_whole = str(facts.get(PARTITION, "SPX")).upper() == "SPX"
    fitting = (gpu for gpu in gpus if gpu.built_in and is_whole and _fits(gpu, model, facts))
    listed = next(fitting, None)
    overrides = [
        gpu
        for gpu in gpus
        if not gpu.built_in and (_fits(gpu, model, facts) or (listed and listed.name == gpu.name))
    ]
    roof = given
    if roof is None and listed:
        roof = Ceilings(listed.bandwidth, listed.compute, f"published peaks of the {listed.name}")
    for gpu in overrides:
        base = roof or Ceilings({}, {})
        origin = gpu.source or f"your figures for {gpu.name}"
        roof = Ceilings(
            base.bandwidth | gpu.bandwidth,
            base.compute | gpu.compute,
            f"{origin}, over {base.origin}" if base.origin else origin,
        )
    return roof


def _fits(gpu: Gpu, model: str | None, facts: Mapping[str, Variable]) -> bool:
    """The whole name must match, because a GPU partition has a longer name or fewer CUs."""
    if gpu.cu_per_gpu and facts.get("cu_per_gpu", gpu.cu_per_gpu) != gpu.cu_per_gpu:
        return False
    if facts.get("gpu_chip_id") in gpu.chip_ids:
        return True
    if gpu.chip_ids and "gpu_chip_id" in facts:
        return False
    return model is not None and _normalized(model) in map(_normalized, (gpu.name, *gpu.names))


def _normalized(name: str) -> str:
    return _VENDORS_AND_PUNCTUATION.sub("", name.lower())
