"""The comparison of two runs, as the JSON that docs/reference/roofline.md describes."""

import math
from typing import Any

from finitewatch.reports.comparison.noise import ASSUMED_SHARE, noise_of
from finitewatch.reports.comparison.runs import Run
from finitewatch.reports.comparison.words import summary
from finitewatch.reports.roofline.bounds import total_seconds

Json = dict[str, Any]

FORMAT_VERSION = 1
THRESHOLD = 0.05  # clocks and temperature differ between runs, which no launch shows


def compare(before: Run, after: Run, threshold: float = THRESHOLD) -> Json:
    old, new = ({k["kernel"]: k for k in run.roofline["kernels"]} for run in (before, after))
    kernels = []
    for name in old | new:
        is_alike = name in old and name in new and old[name]["launches"] == new[name]["launches"]
        times = (run.times.get(name, ()) if is_alike else () for run in (before, after))
        pairs = [pair for pair in zip(*times, strict=False) if math.isfinite(sum(pair))]
        kernels.append({"kernel": name} | _change(old.get(name), new.get(name), pairs, threshold))
    kernels.sort(key=lambda kernel: -abs(kernel["seconds_added"] or 0))
    report = {
        "format_version": FORMAT_VERSION,
        "before": _described(before),
        "after": _described(after),
        "threshold": threshold,
        "kernels": [kernel for kernel in kernels if kernel["change"]],
        "unchanged": [kernel for kernel in kernels if not kernel["change"]],
        "invalid_values": _invalid_changes(before, after, threshold),
        "warnings": _warnings(before, after),
    }
    return report | {"summary": summary(report)}


def _change(
    old: Json | None, new: Json | None, pairs: list[tuple[float, float]], threshold: float
) -> Json:
    found: Json = dict.fromkeys(("change", "ratio", "noise", "noise_source", "seconds_added"))
    found["is_uncertain"] = False
    for side, kernel in (("before", old), ("after", new)):
        found[side] = kernel and {key: kernel[key] for key in ("launches", "mean_seconds")}
    if old is None or new is None:
        seconds = total_seconds(new or old or {}) * (1 if new else -1)
        return found | {
            "change": "new" if new else "gone",
            "seconds_added": _finite(seconds or None),
        }
    if not (old["mean_seconds"] and new["mean_seconds"]):
        return found
    ratio, noise = new["mean_seconds"] / old["mean_seconds"], noise_of(old, new, pairs)
    least = max(noise.share, threshold)
    if abs(ratio - 1) > least:
        found["change"] = "slower" if ratio > 1 else "faster"
    return found | {
        "is_uncertain": max(threshold, ASSUMED_SHARE) < abs(ratio - 1) <= least,
        "ratio": _finite(ratio),
        "noise": _finite(least),
        "noise_source": noise.source if noise.share > threshold else "threshold",
        "seconds_added": _finite((new["mean_seconds"] - old["mean_seconds"]) * new["launches"]),
    }


def _invalid_changes(before: Run, after: Run, threshold: float) -> list[Json]:
    """A longer run has more of them, so it is their number per record that must differ."""
    changes = []
    for key in before.invalid | after.invalid:
        old, new = (
            run.invalid[key] / max(1, run.records.get(key[0], 0)) for run in (before, after)
        )
        if before.invalid[key] != after.invalid[key] and abs(new - old) > threshold * old:
            place = dict.fromkeys(("metric", "phase")) | {key[0]: key[1], "kind": key[2]}
            change = "new" if not old else "gone" if not new else "more" if new > old else "fewer"
            changes.append(
                place
                | {"change": change, "before": before.invalid[key], "after": after.invalid[key]}
            )
    return changes


def _described(run: Run) -> Json:
    roofline = run.roofline
    return {
        "name": roofline["job_id"],
        "gpu_model": roofline["gpu_model"],
        "launches": roofline["window"]["launches"],
        "seconds": _finite(sum(map(total_seconds, roofline["kernels"]))),
    }


def _warnings(before: Run, after: Run) -> list[str]:
    old, new = before.roofline, after.roofline
    warnings = list(dict.fromkeys([*old["warnings"], *new["warnings"]]))
    if old["gpu_model"] and new["gpu_model"] and old["gpu_model"] != new["gpu_model"]:
        warnings.append(f"the GPUs differ: {old['gpu_model']} and {new['gpu_model']}")
    clocks = [{k["time_source"] for k in each["kernels"]} - {None} for each in (old, new)]
    if all(clocks) and clocks[0] != clocks[1]:
        warnings.append("one run was timed on the host, and the other on the device")
    return warnings


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
