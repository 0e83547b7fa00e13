"""Runs a capture's tables through the daemon's stages, and adds up what they give.

Records are freed table by table. Only two things are kept to the end: the inputs of quantiles, and
the counters of formulas such as `x - AVG(x)`, which need a further round over the records.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from finitewatch.metrics.packs.architectures import with_assumed
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.metrics.packs.rules import Rules
from finitewatch.protocol.kernel_records import DURATION, KERNEL, LAUNCHES
from finitewatch.protocol.source import Variable
from finitewatch.reports.analysis.groups import GROUP, Groups
from finitewatch.reports.analysis.selection import By, Selection, SelectionError
from finitewatch.stages import column_names
from finitewatch.stages.kernels.aggregate import Aggregator
from finitewatch.stages.kernels.cell_counts import verdicts_of
from finitewatch.stages.kernels.evaluate import evaluate, to_records
from finitewatch.stages.kernels.filter import filter_invalid
from finitewatch.stages.kernels.plan import Plan
from finitewatch.stages.kernels.pooling import pool_kernels
from finitewatch.stages.kernels.quantities import complete_quantities
from finitewatch.stages.kernels.window import Window
from finitewatch.stages.text import with_copied_text
from finitewatch.stages.totals.grouping import Grouping
from finitewatch.stages.totals.merging import merge_rows
from finitewatch.yaml_file import SettingsError

Choose = Callable[[Rules, Collection[str]], list[str]]
Observe = Callable[[pl.DataFrame], None]

_CELLS_PER_FRAME = 1 << 22
_BYTES_PER_FRAME = 64 << 20
_MAX_VALUES = 20_000_000
_CARRIED = (GROUP, KERNEL, LAUNCHES, column_names.RECORD)


@dataclass(frozen=True, slots=True)
class CaptureTotals:
    sums: pl.DataFrame  # a row per group, in the order of `groups`
    groups: Groups
    invalid: pl.DataFrame  # metric, kind, cause and count
    rules: Rules
    variables: dict[str, Variable]
    columns: list[str]  # every column that any record had
    chosen: list[str]
    hints: dict[str, str]


def sum_capture(
    tables: Iterable[pa.Table],
    variables: dict[str, Variable],
    catalog: Catalog,
    selection: Selection,
    choose: Choose,
    observe: Observe | None = None,
) -> CaptureTotals:
    """`observe` is shown the records' valid values, with their groups."""
    groups = Groups(selection)
    # Panels have thousands of sums, and none that needs the kernels kept apart.
    first = _Round(
        by_kernel=selection.by is By.ALL and bool(selection.metrics or not catalog.panels),
        observe=observe,
    )
    columns: dict[str, None] = {}
    retained: list[pl.DataFrame] = []
    known = variables
    for records in _frames(tables):
        known = with_assumed(variables, records.columns, known)
        rules = catalog.rules_for(known)
        records = _match_letter_case(rules, records)
        columns |= dict.fromkeys(records.columns)
        chosen = choose(rules, list(columns))
        needed = rules.with_dependencies([*chosen, DURATION])
        records = groups.assign(records)
        if len(groups) * len(chosen) > _MAX_VALUES:
            raise SelectionError(
                f"that is more than {_MAX_VALUES:,} values. Choose fewer with --kernel, --dispatch "
                "or --metric."
            )
        if records.height:
            own = [n for n in needed if n in rules.metrics and not rules.rounds[n]]
            first.add(records, rules, known, [*own, *(n for n in chosen if n not in rules.metrics)])
            later = rules.with_dependencies(name for name in needed if rules.rounds.get(name))
            kept = records[[n for n in records.columns if n in later or n in _CARRIED]]
            retained.append(kept if later else _one_per_group(kept))
    groups.check_selection_matched()
    sums, invalid = first.sums(rules.only(needed), known), first.invalid
    for number in range(1, max(rules.rounds.get(name, 0) for name in needed) + 1):
        own = [name for name in needed if rules.rounds.get(name) == number]
        records = pl.concat(retained, how="diagonal_relaxed")
        sums = _run_later_round(sums, invalid, records, rules, known, own)
    counted = pl.concat(invalid).group_by("metric", "kind", "cause").agg(pl.col("count").sum())
    return CaptureTotals(sums, groups, counted, rules, known, list(columns), chosen, first.hints())


class _Round:
    """One pass over the records."""

    def __init__(self, *, by_kernel: bool = False, observe: Observe | None = None) -> None:
        self._observe = observe
        self._keys = [GROUP, KERNEL] if by_kernel else [GROUP]
        self.invalid: list[pl.DataFrame] = []
        self._sums: list[pl.DataFrame] = []
        self._kept: list[pl.DataFrame] = []
        self._final_exprs: dict[str, pl.Expr] = {}
        self._plan: Plan | None = None
        self._shape: object = None

    def add(
        self, records: pl.DataFrame, rules: Rules, variables: dict[str, Variable], own: list[str]
    ) -> None:
        shape = rules, list(records.schema.items()), variables, set(own)
        if self._plan is None or shape != self._shape:
            self._plan = Plan(rules.only(own), records.schema, variables, averaged=own)
            self._shape = shape
            if self._plan.faults:
                raise SettingsError(next(iter(self._plan.faults.values())))
        plan = self._plan
        filtered, aggregator = filter_invalid(evaluate(records, plan), plan), Aggregator(plan)
        groups = Grouping.of(records, self._keys)
        aggregator.add(filtered, groups.numbers, groups.count)
        self._sums.append(pl.DataFrame([*groups.keys(), *aggregator.columns()]))
        counts = pl.Series("count", [len(cells.rows) for cells in filtered.invalid], pl.Int64)
        self.invalid.append(verdicts_of(filtered.invalid, plan).hstack([counts]))
        self._keep(filtered.clean, plan)
        if self._observe:
            self._observe(filtered.clean)
        if sum(frame.height * frame.width for frame in self._sums[1:]) > 4 * _CELLS_PER_FRAME:
            self._sums = [self._merged()]

    def sums(self, rules: Rules, variables: dict[str, Variable]) -> pl.DataFrame:
        if KERNEL in self._keys:
            sums = pool_kernels(self._merged().drop(KERNEL), [pl.col(GROUP)], rules, variables)
        else:
            sums = complete_quantities(self._merged(), rules, variables)
        sums = sums.sort(GROUP)
        if not self._final_exprs:
            return sums
        kept = pl.concat(self._kept, how="diagonal_relaxed").group_by(GROUP)
        return sums.hstack(kept.agg(**self._final_exprs).sort(GROUP).drop(GROUP))

    def hints(self) -> dict[str, str]:
        return self._plan.hints if self._plan else {}

    def _merged(self) -> pl.DataFrame:
        if len(self._sums) == 1:
            return self._sums[0]
        return merge_rows(pl.concat(self._sums, how="diagonal_relaxed"), self._keys)

    def _keep(self, clean: pl.DataFrame, plan: Plan) -> None:
        kept = {GROUP: None}
        for summary in plan.rules.summaries.values():
            for part in summary.parts:
                if part.quantile is not None and part.column in plan.outputs:
                    kept[part.column] = None
                    if part.name not in self._final_exprs:
                        quantile = pl.col(part.column).quantile(part.quantile, "linear")
                        self._final_exprs[part.name] = quantile
        for name in plan.texts:
            kept[name], text = None, pl.col(name)
            self._final_exprs[f"n:{name}"] = text.count()
            self._final_exprs[f"text:{name}"] = pl.when(text.min() == text.max()).then(text.min())
        self._kept.append(clean[list(kept)] if len(kept) > 1 else clean[[GROUP]].unique())


def _one_per_group(records: pl.DataFrame) -> pl.DataFrame:
    return with_copied_text(records.filter(pl.col(GROUP).is_first_distinct()))


def _run_later_round(
    sums: pl.DataFrame,
    invalid: list[pl.DataFrame],
    retained: pl.DataFrame,
    rules: Rules,
    variables: dict[str, Variable],
    own: list[str],
) -> pl.DataFrame:
    """Computes the `own` metrics, giving each record its group's aggregates as columns."""
    dependencies = rules.with_dependencies(own, through_summaries=False)
    known = [name for name in dependencies if name in rules.summaries and name not in own]
    results = Window(sums, rules, variables).results(known)
    records = retained.with_columns(
        result.values.gather(retained[GROUP]).alias(name) for name, result in results.items()
    )
    this = _Round()
    this.add(
        records, rules, variables, [n for n in dependencies - set(known) if n in rules.metrics]
    )
    labels = [rules.metrics[name].label for name in own]
    invalid += [frame.filter(pl.col("metric").is_in(labels)) for frame in this.invalid]
    return sums.hstack(
        [column for column in this.sums(rules.only(own), variables) if column.name not in sums]
    )


def _frames(tables: Iterable[pa.Table]) -> Iterator[pl.DataFrame]:
    """Small tables are joined, because each frame costs as much as a few thousand rows do."""
    waiting: list[pa.Table] = []
    for table in tables:
        if waiting and not waiting[0].schema.equals(table.schema):
            yield _drain(waiting)
        waiting.append(table)
        del table
        # Formulas add columns, so even a narrow table counts as many.
        cells = sum(each.num_rows for each in waiting) * max(32, waiting[0].num_columns)
        if cells >= _CELLS_PER_FRAME or sum(each.nbytes for each in waiting) >= _BYTES_PER_FRAME:
            yield _drain(waiting)
    if waiting:
        yield _drain(waiting)


def _drain(tables: list[pa.Table]) -> pl.DataFrame:
    frame = to_records(pa.concat_tables(tables))
    tables.clear()
    return frame


def _match_letter_case(rules: Rules, records: pl.DataFrame) -> pl.DataFrame:
    """Renames columns to the formulas' spelling, such as a spreadsheet's `HITS` to `hits`."""
    present = set(records.columns)
    used = {name for each in rules.uses.values() for name in each} | rules.limits.keys()
    lacking = {name.casefold(): name for name in used - present - rules.metrics.keys()}
    spare = (name for name in records.columns if name not in used)
    renamed = {name: lacking.pop(name.casefold()) for name in spare if name.casefold() in lacking}
    return records.rename(renamed) if renamed else records
