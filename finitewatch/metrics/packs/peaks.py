"""The roof of a GPU that nobody has measured, from the `gpus` of the packs."""

import re
from collections.abc import Mapping, Sequence

from finitewatch.metrics.packs.pack import Gpu
from finitewatch.protocol.source import Ceilings, Variable

_MAKERS = re.compile(r"\b(nvidia|tesla|amd|instinct)\b|[^a-z0-9]")


def roof_for(
    gpus: Sequence[Gpu], model: str | None, facts: Mapping[str, Variable], given: Ceilings | None
) -> Ceilings | None:
    """A roof that was `given` goes before the built-in table, and a user's figures before both."""
    listed = next((gpu for gpu in gpus if gpu.built_in and _fits(gpu, model, facts)), None)
    own = [
        gpu
        for gpu in gpus
        if not gpu.built_in and (_fits(gpu, model, facts) or (listed and listed.name == gpu.name))
    ]
    roof = given
    if roof is None and listed:
        roof = Ceilings(listed.bandwidth, listed.compute, f"published peaks of the {listed.name}")
    for gpu in own:
        base = roof or Ceilings({}, {})
        origin = gpu.source or f"your figures for {gpu.name}"
        roof = Ceilings(
            base.bandwidth | gpu.bandwidth,
            base.compute | gpu.compute,
            f"{origin}, over {base.origin}" if base.origin else origin,
        )
    return roof


def _fits(gpu: Gpu, model: str | None, facts: Mapping[str, Variable]) -> bool:
    """A whole name must match: a slice of a GPU has its name and more, or fewer CUs."""
    if gpu.cu_per_gpu and facts.get("cu_per_gpu", gpu.cu_per_gpu) != gpu.cu_per_gpu:
        return False
    if facts.get("gpu_chip_id") in gpu.chip_ids:
        return True
    if gpu.chip_ids and "gpu_chip_id" in facts:
        return False
    return model is not None and _plain(model) in map(_plain, (gpu.name, *gpu.names))


def _plain(name: str) -> str:
    return _MAKERS.sub("", name.lower())
