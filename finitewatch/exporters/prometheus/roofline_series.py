"""The points of each job's longest-running kernels, and their roofs.

Prometheus cannot work these out from the kernels' counters: where counter sets rotate or values
are invalid, FLOPs, bytes and time are summed over different launches.
"""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from finitewatch.exporters.prometheus.families import Family, gauge
from finitewatch.exporters.prometheus.labels import KERNEL_CHARS, label
from finitewatch.protocol.kernel_records import BYTES, DURATION, FLOPS, KERNEL, LEVELS
from finitewatch.protocol.source import Ceilings
from finitewatch.reports.roofline.points import Json, kernel_entry
from finitewatch.reports.roofline.report import kernel_sums
from finitewatch.stages.column_names import JOB
from finitewatch.stages.state import Snapshot

_MAX_KERNELS = 20
_MIN_SERIES_PER_JOB = 20
_FAMILIES = {
    "roofline_flops_per_second": ("A kernel's rate over the job's window.", ["kernel"]),
    "roofline_flops_per_byte": ("A kernel's intensity at one level.", ["kernel", "level"]),
    "roof_flops_per_second": ("The peak rate of the job's GPU.", ["precision"]),
    "roof_bytes_per_second": ("The peak bandwidth of the job's GPU.", ["level"]),
}

_Sample = tuple[str, tuple[str, ...], float]  # family, labels besides the job, value


def roofline_series(snapshot: Snapshot) -> Iterator[Family]:
    """Jobs share the series evenly. At the cap, running jobs come first, and then the newest."""
    per_job, total = snapshot.policy.series("rooflines")
    job_ids = [job_id for job_id, job in reversed(list(snapshot.jobs.items())) if job.slices]
    job_ids.sort(key=lambda job_id: not snapshot.jobs[job_id].running_senders)
    share = max(1, min(per_job, total, max(_MIN_SERIES_PER_JOB, total // max(1, len(job_ids)))))
    rows, top = defaultdict(list), min(share // 2, _MAX_KERNELS)
    for _, group in snapshot.alike(job_ids[: total // share]):
        for job_id, sums in _longest_running(kernel_sums(snapshot, group), top).items():
            source = snapshot.jobs[job_id].source
            roof = snapshot.catalog.roof(source.gpu_model, source.variables, source.ceilings)
            kernels = [kernel_entry(each, LEVELS, roof) for each in sums]
            for family, labels, value in _samples(kernels, roof, share):
                rows[family].append((label(job_id), *labels, value))
    for family, (text, names) in _FAMILIES.items():
        yield gauge(family, text, ["job_id", *names], rows[family])


def _longest_running(sums: pl.DataFrame, top: int) -> dict[str, list[Json]]:
    def is_known(name: str) -> pl.Expr:
        return pl.col(f"sum:{name}").fill_null(0) > 0 if f"sum:{name}" in sums else pl.lit(False)

    has_bytes = pl.any_horizontal(map(is_known, BYTES.values()))
    sums = sums.filter(pl.col(KERNEL).is_not_null(), is_known(DURATION), is_known(FLOPS), has_bytes)
    found = defaultdict(list)
    if sums.height:
        seconds = pl.col(f"sum:{DURATION}") / pl.col(f"n:{DURATION}") * pl.col("launches")
        ranked = sums.sort(seconds, descending=True, maintain_order=True)
        for row in ranked.filter(pl.int_range(pl.len()).over(JOB) < top).to_dicts():
            found[row[JOB]].append(row)
    return found


def _samples(kernels: list[Json], roof: Ceilings | None, max_series: int) -> list[_Sample]:
    """A kernel gets all of its series or none, because half a point cannot be drawn."""
    points: list[list[_Sample]] = []
    for kernel in kernels:
        name = label(kernel["kernel"], KERNEL_CHARS)
        drawn: list[_Sample] = [
            ("roofline_flops_per_byte", (name, level), point["intensity"])
            for level, point in kernel["levels"].items()
            if not point["excluded"]
        ]
        if drawn:
            points.append([*drawn, ("roofline_flops_per_second", (name,), kernel["flop_rate"])])
    levels = {labels[-1] for point in points for _, labels, _ in point[:-1]}
    samples = _roofs(kernels, levels, roof)[: max_series // 2] if roof else []
    for point in points:
        if len(samples) + len(point) <= max_series:
            samples += point
    return samples


def _roofs(kernels: list[Json], levels: set[str], roof: Ceilings) -> list[_Sample]:
    """The roofs of the levels and precisions in use. If no precision is known, every peak."""
    used = {name for k in kernels for name in (k["precision"], *k["flops_by_precision"]) if name}
    peaks = [name for name in roof.compute if used & {name, name.removeprefix("matrix_")}]
    slopes: list[_Sample] = [
        ("roof_bytes_per_second", (level,), rate)
        for level, rate in roof.bandwidth.items()
        if level in levels
    ]
    peaks = sorted(peaks or roof.compute, key=lambda name: -roof.compute[name])
    return slopes + [("roof_flops_per_second", (name,), roof.compute[name]) for name in peaks]
