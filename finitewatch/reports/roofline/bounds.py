"""What limits each kernel, and how much time reaching that roof would save.

Each roof gives a least time: the kernel's bytes or FLOPs divided by the roof's rate. The roof with
the longest such time is the one that applies.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from finitewatch.protocol.source import Ceilings

Json = dict[str, Any]

# A launch takes a few microseconds whatever it does, which hides the limit of a shorter kernel.
SHORT_SECONDS = 10e-6
# At this share of one roof, no other can be much nearer.
_NEAR = 0.6
_KEYS = ("bound", "no_bound", "nearest_roof", "roof_share", "seconds_saved")


class _Limit(NamedTuple):
    seconds: float
    bound: str
    roof: str


def bound_of(kernel: Json, peak: str | None, ceilings: Ceilings | None) -> Json:
    """`peak` names the highest compute roof of the kernel's precisions, if each has one."""
    ceilings = ceilings or Ceilings({}, {})
    limits, seconds = _limits(kernel, peak, ceilings), kernel["mean_seconds"]
    nearest = max(limits, default=None)
    share = _finite(nearest.seconds / seconds) if nearest and nearest.seconds and seconds else None
    doubt = None if (share or 0) >= _NEAR else _doubt(kernel, limits)
    if doubt is None and (share or 0) < _NEAR and peak is None:
        # Without its own compute roof, a kernel can still be beyond every ridge.
        memory = max(each.seconds for each in limits if each.bound == "memory")
        times = [kernel["mean_flops"] / rate for rate in ceilings.compute.values()]
        if times and min(times) > memory:
            return dict.fromkeys(_KEYS) | {"bound": "compute"}
        doubt = None if times and max(times) <= memory else "no_roof"
    if nearest is None or share is None:
        return dict.fromkeys(_KEYS) | {"no_bound": doubt or "no_roof"}
    saved = _finite(total_seconds(kernel) * max(0.0, 1 - share))
    values = None if doubt else nearest.bound, doubt, nearest.roof, share, None if doubt else saved
    return dict(zip(_KEYS, values, strict=True))


def with_roof(precision: str, ceilings: Ceilings | None) -> str:
    """Few machines list a roof for vector arithmetic in half precision. It is at least fp32's."""
    is_lacking = ceilings is not None and precision not in ceilings.compute
    return "fp32" if is_lacking and precision in ("fp16", "bf16") else precision


def _limits(kernel: Json, peak: str | None, ceilings: Ceilings) -> list[_Limit]:
    limits = [
        _Limit(point["mean_bytes"] / ceilings.bandwidth[level], "memory", level)
        for level, point in kernel["levels"].items()
        if point["mean_bytes"] is not None and level in ceilings.bandwidth
    ]
    # A slow precision can be the limit although it has only a part of the FLOPs.
    parts = [*kernel["flops_by_precision"].items(), (peak, kernel["mean_flops"])]
    return limits + [
        _Limit(flops / ceilings.compute[name], "compute", name)
        for name, flops in parts
        if flops and name in ceilings.compute
    ]


def _doubt(kernel: Json, limits: Sequence[_Limit]) -> str | None:
    causes = {
        "no_time": not kernel["mean_seconds"],
        "too_short": (kernel["mean_seconds"] or 0) < SHORT_SECONDS,
        "no_bytes": all(point["mean_bytes"] is None for point in kernel["levels"].values()),
        "no_flops": kernel["mean_flops"] is None,
        "no_roof": not any(each.bound == "memory" for each in limits),
        "integer": not kernel["mean_flops"],
    }
    return next((code for code, applies in causes.items() if applies), None)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def add_shares_and_ranks(kernels: Sequence[Json], unlisted_seconds: float) -> None:
    """Kernels whose saving is unknown rank after the others, by their time."""
    times = [total_seconds(kernel) for kernel in kernels]
    whole = sum(times) + unlisted_seconds
    for kernel, seconds in zip(kernels, times, strict=True):
        is_known = kernel["mean_seconds"] is not None and 0 < whole < math.inf
        kernel["time_share"] = seconds / whole if is_known else None
    order = sorted(kernels, key=lambda k: (-(k["seconds_saved"] or 0), -total_seconds(k)))
    for rank, kernel in enumerate(order, 1):
        kernel["rank"] = rank


def total_seconds(kernel: Mapping[str, Any]) -> float:
    return float((kernel["mean_seconds"] or 0.0) * kernel["launches"])


def ranked(report: Mapping[str, Any]) -> list[Json]:
    return sorted(report["kernels"], key=lambda kernel: kernel["rank"])
