"""A job's roofline, as the JSON that docs/reference/roofline.md describes."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import polars as pl

from finitewatch.metrics.packs import architectures
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.kernel_records import BYTES, DURATION, KERNEL, ROOFLINE_COLUMNS
from finitewatch.protocol.source import Ceilings, Source
from finitewatch.reports.roofline.bounds import add_shares_and_ranks
from finitewatch.reports.roofline.points import Json, kernel_entry
from finitewatch.reports.roofline.verdicts import where_to_look
from finitewatch.stages.column_names import FIRST, JOB, KINDS, SLICE
from finitewatch.stages.kernels.quantities import complete_quantities
from finitewatch.stages.totals.merging import merge_rows

if TYPE_CHECKING:  # a capture's roofline needs neither, and they are slow to import
    from finitewatch.stages.incidents.report import Findings
    from finitewatch.stages.state import Snapshot

FORMAT_VERSION = 1
_KERNELS_BETWEEN_PAUSES = 64


def timestamp(at_ns: int) -> str:
    moment = datetime.fromtimestamp(at_ns // 1_000_000 / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def roofline_report(snapshot: "Snapshot", job_id: str, pause: Callable[[], object] = int) -> Json:
    """`pause` is called every few milliseconds."""
    job, catalog = snapshot.jobs[job_id], snapshot.catalog
    rows = kernel_sums(snapshot, [job_id])
    report = report_of(rows, job.source, catalog, snapshot.findings.get(job_id), pause)
    if job.slices:
        report["window"]["start"] = timestamp(job.slices[0].first_ns)
        report["window"]["end"] = timestamp(job.slices[-1].last_ns)
    return report


def kernel_sums(snapshot: "Snapshot", job_ids: list[str]) -> pl.DataFrame:
    """Each kernel's sums over its job's window. All jobs must have the same rules."""
    variables = snapshot.jobs[job_ids[0]].source.variables
    rules, rows = snapshot.catalog.rules_for(variables), snapshot.tables["window"]
    needed = rules.with_dependencies(ROOFLINE_COLUMNS) | {""}
    rows = rows[[name for name in rows.columns if name.partition(":")[2] in needed]]
    rows = rows.filter(pl.col(JOB).is_in(job_ids)).drop(SLICE)
    return complete_quantities(merge_rows(rows, [JOB, KERNEL]).sort(FIRST), rules, variables)


def report_of(
    rows: pl.DataFrame,
    source: Source,
    catalog: Catalog,
    findings: "Findings | None" = None,
    pause: Callable[[], object] = int,
) -> Json:
    """`rows` has each kernel's sums, as `complete_quantities` returns them."""
    levels = [
        level
        for level, name in BYTES.items()
        if any(
            f"{count}:{name}" in rows and rows[f"{count}:{name}"].sum() for count in ("n", *KINDS)
        )
    ]
    named = rows.filter(pl.col(KERNEL).is_not_null())
    ceilings = catalog.roof(source.gpu_model, source.variables, source.ceilings)
    kernels = []
    for part in named.iter_slices(_KERNELS_BETWEEN_PAUSES):
        pause()
        sums = part.to_dicts()
        kernels += [kernel_entry(each, levels or ["dram"], ceilings) for each in sums]
    unlisted = int(rows["launches"].sum()) - int(named["launches"].sum())
    others = rows.filter(pl.col(KERNEL).is_null()).get_column(f"sum:{DURATION}", default=None)
    add_shares_and_ranks(kernels, 0.0 if others is None else float(others.sum()) / 1e9)
    return {
        "format_version": FORMAT_VERSION,
        "job_id": source.job_id,
        "gpu_model": source.gpu_model,
        "summary": where_to_look(kernels),
        "window": {
            "start": None,
            "end": None,
            "launches": int(rows["launches"].sum()),
            "unlisted_launches": unlisted,
        },
        "coverage": _coverage(kernels, rows, findings),
        "ceilings": _ceilings(ceilings),
        "kernels": kernels,
        "warnings": _warnings(kernels, unlisted) + _lacking_flops(kernels, source),
    }


def _coverage(kernels: list[Json], rows: pl.DataFrame, findings: "Findings | None") -> Json:
    name = f"sum:{DURATION}"
    seconds = float(rows[name].sum()) / 1e9 if name in rows else 0.0
    drawn = sum(
        kernel["mean_seconds"] * kernel["counts"][DURATION]["finite"]
        for kernel in kernels
        if any(point["excluded"] is None for point in kernel["levels"].values())
    )
    training = findings.training if findings else None
    return {
        "drawn_share": min(drawn / seconds, 1.0) if 0 < seconds < math.inf else None,
        "profiled_share": (training["profiled_share"] or None) if training else None,
    }


def _ceilings(ceilings: Ceilings | None) -> Json:
    if ceilings is None:
        return {}
    return {
        "origin": ceilings.origin,
        "bandwidth": ceilings.bandwidth,
        "compute": ceilings.compute,
        "ridges": {
            precision: {level: peak / rate for level, rate in ceilings.bandwidth.items()}
            for precision, peak in ceilings.compute.items()
        },
    }


def _lacking_flops(kernels: list[Json], source: Source) -> list[str]:
    architecture = architectures.stated(source.variables)
    has_flops = any(k["counts"]["flops"]["absent"] < k["launches"] for k in kernels)
    if architecture is None or has_flops or not kernels:
        return []
    return [
        f"no pack computes FLOPs from these {architecture} counters. Collect those that a pack "
        "needs, or add one with --pack."
    ]


def _warnings(kernels: list[Json], unlisted: int) -> list[str]:
    warnings = []
    for kernel in kernels:
        levels_by_reason: dict[str, list[str]] = {}
        for level, point in kernel["levels"].items():
            if (point["excluded"] or "").startswith("invalid"):
                levels_by_reason.setdefault(point["reason"], []).append(level)
        warnings += [
            f"{kernel['kernel']}: no point for {', '.join(levels)}: {reason}"
            for reason, levels in levels_by_reason.items()
        ]
    if unlisted:
        warnings.append(
            f"{unlisted} launches are unlisted: their kernels passed the roofline's cap"
        )
    return warnings
