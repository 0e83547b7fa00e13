"""The report of `analyze` for a job that only history has, computed again from its records."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.history import formulas
from finitewatch.history.past import PastJob
from finitewatch.history.tables import SCHEMAS, Table
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.metrics.packs.rules import Rules
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.reports.analysis.captures import analyze
from finitewatch.reports.analysis.report import Json
from finitewatch.reports.analysis.selection import Selection, SelectionError

_MAX_CELLS = 50_000_000  # which take a few seconds
_ID = "record_id"
_NOT_OF_RECORD = {*SCHEMAS[Table.RECORDS], formulas.COLUMN} - {KERNEL}


def past_metrics(job: PastJob, catalog: Catalog, selection: Selection) -> Json:
    source, context = job.source, ReadContext()
    tables = _records(job, catalog.rules_for(source.variables), context)
    machine = Machine(gpu_model=source.gpu_model, variables=source.variables)
    return analyze(Capture(machine, tables), catalog, selection, context)


def _records(job: PastJob, rules: Rules, context: ReadContext) -> Iterator[pa.Table]:
    sent, rows, cells = job.facts()["records"], 0, 0
    if not sent:
        raise SelectionError("this job has sent no kernel records")
    invalid = [each[[_ID, "metric", "value"]] for each in job.rows(Table.QUARANTINE)]
    for stored in job.rows(Table.RECORDS):
        if cells > _MAX_CELLS:
            context.remark(f"this covers the first {rows:,} of the job's {sent:,} records")
            return
        if stored.height:
            records = _as_sent(stored, invalid, rules)
            rows, cells = rows + records.height, cells + records.height * records.width
            yield records.to_arrow(compat_level=pl.CompatLevel.oldest())
    if rows < sent:
        raise SelectionError(
            f"history has {rows:,} of this job's {sent:,} kernel records, so it has no metrics for "
            "it. Records expire after history.records_days, and `history.records: invalid` keeps "
            "few. Try `finitewatch roofline --job-id`."
        )


def _as_sent(stored: pl.DataFrame, invalid: list[pl.DataFrame], rules: Rules) -> pl.DataFrame:
    """Removes the metrics, and takes the counters' invalid values back from the quarantine."""
    present = {each.name for each in stored if each.count()} - _NOT_OF_RECORD
    inputs = present - rules.metrics.keys()
    derived = {name for name in present - inputs if rules.with_dependencies([name]) & inputs}
    counters = [name for name in stored.columns if name not in derived | _NOT_OF_RECORD]
    is_own = pl.col(_ID).is_in(stored[_ID].implode()) & pl.col("metric").is_in(counters)
    for quarantine in invalid:
        for (name,), cells in quarantine.filter(is_own).group_by("metric"):
            values = stored[[_ID]].join(cells, _ID, "left", maintain_order="left")["value"]
            column = stored[str(name)]
            stored = stored.with_columns(column.fill_null(values.cast(column.dtype, strict=False)))
    return stored[[name for name in counters if stored[name].count()]]
