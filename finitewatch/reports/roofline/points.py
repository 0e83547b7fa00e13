"""One kernel's points, from the sums of its launches.

A point is built from each quantity's own mean, because counter sets rotate between launches. The
kernel's name and its points stay in one object, so no filter can separate them.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from finitewatch.protocol import kernel_records
from finitewatch.protocol.source import Ceilings
from finitewatch.reports.roofline.bounds import bound_of, with_roof
from finitewatch.stages.column_names import KINDS, TRAITS
from finitewatch.stages.kernels import traits

Json = dict[str, Any]

_SPELLED = {"nan": "NaN", "posinf": "+Inf", "neginf": "-Inf", "out_of_range": "out of range"}
_ZERO = {
    "duration": "a duration of 0",
    "flops": "no floating-point work",
    "bytes": "no bytes moved at this level",
}


_PRECISION_COUNTS = [
    (f"n:{name}", precision, name) for precision, name in kernel_records.FLOPS_BY_PRECISION.items()
]
_PIPE_COUNTS = [(f"n:{name}", pipe, name) for pipe, name in kernel_records.PIPE_USE.items()]


@cache
def _columns_of(name: str) -> tuple[str, str, list[tuple[str, str]]]:
    return f"n:{name}", f"sum:{name}", [(kind, f"{kind}:{name}") for kind in KINDS]


class _Quantity:
    __slots__ = ("collected", "finite", "invalid", "mean", "name")

    def __init__(self, sums: Mapping[str, Any], name: str) -> None:
        count, total, kinds = _columns_of(name)
        self.name, self.finite = name, sums.get(count) or 0
        self.invalid = {kind: sums.get(column) or 0 for kind, column in kinds}
        self.collected: int = self.finite + sum(self.invalid.values())
        self.mean = _ratio(sums.get(total), self.finite)

    def exclusion(self, role: str) -> tuple[str, str] | None:
        """A code and a message, if the mean cannot go on a logarithmic axis."""
        if self.mean is not None:
            return None if self.mean > 0 else (f"zero_{role}", _ZERO[role])
        if self.finite:
            return f"invalid_{role}", f"the sum of {self.name} overflows"
        if kinds := [_SPELLED[kind] for kind, count in self.invalid.items() if count]:
            return f"invalid_{role}", f"{self.name} was {' or '.join(kinds)} in every launch"
        return f"absent_{role}", f"{self.name} was not collected"


def kernel_entry(sums: Mapping[str, Any], levels: Sequence[str], roof: Ceilings | None) -> Json:
    bits = sums[TRAITS] or 0
    duration = _Quantity(sums, kernel_records.DURATION)
    by_precision = {
        precision: quantity
        for count, precision, name in _PRECISION_COUNTS
        if count in sums and (quantity := _Quantity(sums, name)).collected
    }
    flops = _Quantity(sums, kernel_records.FLOPS)
    traffic = {level: _Quantity(sums, kernel_records.BYTES[level]) for level in levels}
    seconds = _ratio(duration.mean, 1e9)
    rate = _ratio(flops.mean, seconds)
    declared = traits.unpack(bits, kernel_records.PRECISION)
    used = [name for name, quantity in by_precision.items() if quantity.mean] or declared
    peak_name = _highest_peak(used, roof, either_unit=not by_precision)
    peak = roof.compute[peak_name] if roof and peak_name else None
    bandwidths = roof.bandwidth if roof else {}
    entry = {
        "kernel": sums[kernel_records.KERNEL],
        "launches": sums["launches"],
        "mean_seconds": seconds,
        "std_seconds": _deviation(sums, duration),
        "mean_flops": flops.mean,
        "flop_rate": rate,
        "flops_source": _least_reliable_source(bits, kernel_records.FLOPS_SOURCE),
        "bytes_source": _least_reliable_source(bits, kernel_records.BYTES_SOURCE),
        "time_source": _least_reliable_source(bits, kernel_records.TIME_SOURCE),
        "precision": _precision(used),
        "flops_by_precision": {name: quantity.mean for name, quantity in by_precision.items()},
        "missing_precisions": [
            name for name in traits.unpack(bits, traits.COUNTABLE) if name not in by_precision
        ],
        "measured_share": _measured_share(sums),
        "pipe_use": {
            pipe: _ratio(_Quantity(sums, name).mean, 100)
            for count, pipe, name in _PIPE_COUNTS
            if sums.get(count)
        },
        "levels": {
            level: _point(duration, flops, moved, rate, peak, bandwidths.get(level))
            for level, moved in traffic.items()
        },
        "counts": {
            q.name: {"finite": q.finite, **q.invalid, "absent": sums["launches"] - q.collected}
            for q in (duration, flops, *traffic.values())
        },
    }
    if by_precision and not peak_name:
        peak_name = _highest_peak([with_roof(each, roof) for each in used], roof, either_unit=False)
    return entry | bound_of(entry, peak_name, roof)


def _deviation(sums: Mapping[str, Any], duration: _Quantity) -> float | None:
    variance = _ratio(sums.get(f"m2:{duration.name}"), max(0, duration.finite - 1))
    return None if variance is None else math.sqrt(max(0.0, variance)) / 1e9


def _measured_share(sums: Mapping[str, Any]) -> float | None:
    measured, whole = kernel_records.MEASURED_TIME, kernel_records.DURATION
    if not sums.get(f"n:{measured}"):
        return None
    return _ratio(sums[f"sum:{measured}"], sums.get(f"sum:{whole}"))


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or not denominator:
        return None
    ratio = numerator / denominator
    return ratio if math.isfinite(ratio) else None


def _least_reliable_source(bits: int, group: str) -> str | None:
    return next(reversed(traits.unpack(bits, group)), None)


def _precision(used: Sequence[str]) -> str | None:
    if len(used) > 1:
        return "mixed"
    return None if not used or used[0] == traits.UNKNOWN_PRECISION else used[0]


def _highest_peak(used: Sequence[str], roof: Ceilings | None, *, either_unit: bool) -> str | None:
    """The highest roof of the precisions in use, or None if one of them has no known roof."""
    peaks = []
    for precision in used:
        # A sender that says "fp16" does not say whether matrix units did the work.
        names = [precision, f"matrix_{precision}"] if either_unit else [precision]
        known = [(roof.compute[name], name) for name in names if roof and name in roof.compute]
        if not known:
            return None
        peaks += known
    return max(peaks)[1] if peaks else None


def _point(
    duration: _Quantity,
    flops: _Quantity,
    moved: _Quantity,
    rate: float | None,
    peak: float | None,
    bandwidth: float | None,
) -> Json:
    intensity = _ratio(flops.mean, moved.mean)
    code = words = None
    if min(intensity or 0, rate or 0, flops.mean or 0) <= 0:
        code, words = _exclusion(duration, flops, moved)
    slope = _ratio(bandwidth * intensity, 1) if bandwidth and intensity else None
    roofs = [value for value in (peak, slope) if value is not None]
    return {
        "mean_bytes": moved.mean,
        "intensity": intensity,
        "excluded": code,
        "reason": words,
        "roof": min(roofs) if len(roofs) == 2 else None,
        "above_roof": rate > min(roofs) if rate and roofs and not code else None,
    }


def _exclusion(duration: _Quantity, flops: _Quantity, moved: _Quantity) -> tuple[str, str]:
    found = [duration.exclusion("duration"), flops.exclusion("flops"), moved.exclusion("bytes")]
    # Report an invalid value first, even if the point has another reason to be left out.
    reasons = sorted(filter(None, found), key=lambda pair: not pair[0].startswith("invalid"))
    too_extreme = "invalid_ratio", "its intensity or its rate is beyond a 64-bit float"
    return reasons[0] if reasons else too_extreme
