"""Builds the reports of `analyze`, `roofline` and `compare` for a capture."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from finitewatch.files.readers.amd.machine import FACTS, ROOFLINE_DEVICE
from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.metrics.formula.errors import suggestion
from finitewatch.metrics.packs import architectures
from finitewatch.metrics.packs.catalog import Catalog, read_packs
from finitewatch.metrics.packs.norm import Norm
from finitewatch.metrics.packs.rules import Rules
from finitewatch.protocol.kernel_records import DURATION, KERNEL, LAUNCHES, QUANTITIES
from finitewatch.protocol.source import PARTITION, Source
from finitewatch.reports.analysis.choice import choose_metrics
from finitewatch.reports.analysis.groups import GROUP
from finitewatch.reports.analysis.report import Json, capture_report, remarks_on
from finitewatch.reports.analysis.selection import By, Selection, SelectionError, matches
from finitewatch.reports.analysis.totals import CaptureTotals, sum_capture
from finitewatch.reports.comparison.runs import Run, count_invalid
from finitewatch.reports.roofline.report import report_of

_PAIRED_LAUNCHES = 1000
_OTHER_FACTS = ("gpu_arch", "gpu_model", "num_memory_channels", ROOFLINE_DEVICE, PARTITION)


def catalog_for(
    capture: Capture, paths: Sequence[Path], context: ReadContext, norm: Norm = Norm.PER_KERNEL
) -> Catalog:
    """A single folder of panels was asked for by name, so it applies to any GPU."""
    packs, panels = read_packs(paths)
    stated = architectures.stated(capture.machine.variables)
    if len(panels) == 1:
        intended, panels[0].architectures = panels[0].architectures, ()
        if stated and intended and not architectures.fits(stated, intended):
            context.remark(f"the panels are for {intended[0]}, and the capture is from a {stated}")
    elif panels and not any(architectures.fits(stated or "", p.architectures) for p in panels):
        context.remark(f"no panels are for {stated or 'an unnamed GPU'}; see --set gpu_arch=NAME")
    for intended in (pack.architectures for pack in packs if not pack.built_in):
        if stated and intended and not architectures.fits(stated, intended):
            context.remark(f"a pack for {', '.join(intended)} does not apply to this {stated}")
    if stated and not any(architectures.fits(stated, pack.architectures) for pack in packs):
        context.remark(f"no built-in pack is for a {stated}")
    catalog = Catalog(packs, panels, norm)
    known = {*FACTS, *_OTHER_FACTS, *catalog.used_variables} if context.facts else set()
    for name in context.facts.keys() - known:
        context.remark(f"--set {name}: no formula uses ${name}{suggestion(name, known)}")
    return catalog


def analyze(capture: Capture, catalog: Catalog, selection: Selection, context: ReadContext) -> Json:
    choose = partial(choose_metrics, patterns=selection.metrics)
    totals = sum_capture(capture.tables, capture.machine.variables, catalog, selection, choose)
    if selection.metrics and not totals.chosen:
        known = [m.cell.row if m.cell else m.name for m in totals.rules.metrics.values()]
        near = suggestion(selection.metrics[0], [*known, *totals.columns])
        raise SelectionError(f"no metric or counter is named like {selection.metrics[0]!r}{near}")
    report = capture_report(totals, capture.machine.gpu_model)
    given = totals.variables.keys() | totals.rules.variables.keys()
    counts = {name for panels in catalog.panels for name in panels.counts} - given
    if counts and any(metric.cell for metric in totals.rules.metrics.values()):
        report["missing_facts"] = sorted({*report["missing_facts"], *counts})
    return report | {"remarks": context.remarks + remarks_on(totals)}


def roofline(
    capture: Capture, name: str, catalog: Catalog, kernels: Sequence[str], context: ReadContext
) -> Json:
    machine, selection = capture.machine, Selection(By.KERNEL, kernels)
    totals = sum_capture(capture.tables, machine.variables, catalog, selection, _quantities)
    report = _roofline_of(totals, name, machine, catalog)
    if not report["ceilings"]:
        known = [gpu.name for pack in catalog.packs for gpu in pack.gpus]
        alike = [name for name in known if machine.gpu_model and matches(name, [machine.gpu_model])]
        near = f"; there are {', '.join(alike)}" if alike else ""
        which = repr(machine.gpu_model) if machine.gpu_model else "an unnamed GPU"
        context.remark(
            f"no roof is known for {which}; --set gpu_model=NAME or a pack gives one{near}"
        )
    report["warnings"] = context.remarks + remarks_on(totals) + report["warnings"]
    return report


def run_to_compare(capture: Capture, name: str, catalog: Catalog, context: ReadContext) -> Run:
    times: dict[int, list[float]] = defaultdict(list)

    def keep_first_times(clean: pl.DataFrame) -> None:
        if DURATION in clean and LAUNCHES not in clean:
            first = pl.col(DURATION).cast(pl.Float64).fill_null(math.nan).head(_PAIRED_LAUNCHES)
            for group, found in clean.group_by(GROUP).agg(first).rows():
                times[group] += found[: _PAIRED_LAUNCHES - len(times[group])]

    def choose(rules: Rules, columns: Collection[str]) -> list[str]:
        return list(
            dict.fromkeys([*_quantities(rules, columns), *choose_metrics(rules, columns, ())])
        )

    machine, selection = capture.machine, Selection(By.KERNEL)
    totals = sum_capture(
        capture.tables, machine.variables, catalog, selection, choose, keep_first_times
    )
    report: Json = _roofline_of(totals, name, machine, catalog) | {"warnings": context.remarks}
    return Run(
        report,
        count_invalid("metric", totals.invalid.to_dicts()),
        {"metric": report["window"]["launches"]},
        {kernel: times[number] for kernel, number in totals.groups.kernels.items()},
    )


def _roofline_of(totals: CaptureTotals, name: str, machine: Machine, catalog: Catalog) -> Json:
    source = Source(
        name, "", gpu_model=machine.gpu_model, variables=totals.variables, ceilings=machine.ceilings
    )
    rows = totals.sums.with_columns(pl.Series(KERNEL, totals.groups.labels))
    return report_of(rows, source, catalog)


def _quantities(rules: Rules, columns: Collection[str]) -> list[str]:
    return [name for name in QUANTITIES if name in rules.metrics or name in columns]
