"""The stages alone, and their core in pandas. Both start from encoded batches in this process.

pandas evaluates the formulas, sets invalid cells aside with their kinds, and keeps each kernel's
counts and sums. It finds no causes, checks no limits, bounds no table and looks for no incident.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.scale.load import FORMULAS, JOBS, PACK, Batch, Totals, check, job_id
from benchmarks.scale.senders import standard_sources
from finitewatch.daemon.settings import load_settings
from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.stages.pipeline import Pipeline
from finitewatch.wire.batches import decode_batch
from finitewatch.wire.messages import Envelope, MessageType

_BATCHES_PER_PASS = 64  # for both
_QUANTITIES = ["duration_ns", "flops", "dram_bytes", "l2_bytes"]


def stages_rate(batches: list[Batch], records: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (pack := Path(folder, "pack.yaml")).write_text(json.dumps(PACK))
        settings = load_settings(None, {"packs": [pack]})
    pipeline = Pipeline(settings.catalog, settings.policy)
    sources, entries = [source.encode() for source in standard_sources(JOBS)], []
    for index in range(count := records // batches[0].rows):
        (seq, sender), batch = divmod(index, JOBS), batches[index % len(batches)]
        envelope = Envelope(MessageType.KERNELS, str(sender), seq, seq, batch.rows).encode()
        at_ns = 10**18 + index * 10**6
        entries.append(
            Entry(EntryKind.MESSAGE, at_ns, batch.rows, envelope, sources[sender], batch.body)
        )
    started = time.process_time()
    for start in range(0, count, _BATCHES_PER_PASS):
        pipeline.advance(entries[start : start + _BATCHES_PER_PASS])
        tables = pipeline.snapshot().tables
    seconds, sent = time.process_time() - started, Totals.of(batches, count)
    check("the stages' launches", tables["window"]["launches"].sum(), sent.records)
    check("the stages' values", tables["invalid"]["count"].sum(), sent.invalid_values.total())
    return sent.records / seconds


def pandas_rate(batches: list[Batch], records: int) -> float:
    count = records // batches[0].rows
    started = time.process_time()
    totals: list[pd.DataFrame] = []
    for start in range(0, count, _BATCHES_PER_PASS):
        indices = range(start, min(count, start + _BATCHES_PER_PASS))
        tables = [decode_batch(batches[index % len(batches)].body) for index in indices]
        frame = pa.concat_tables(tables).to_pandas(use_threads=False)
        jobs = pd.Categorical([job_id(index) for index in indices])
        frame["job"] = jobs.repeat([table.num_rows for table in tables])
        new = _pandas_pass(frame)
        totals = (
            [a.add(b, fill_value=0) for a, b in zip(totals, new, strict=True)] if totals else new
        )
    seconds, sent = time.process_time() - started, Totals.of(batches, count)
    check("pandas' launches", totals[0]["launches"].sum(), sent.records)
    check("pandas' values", totals[1].sum(), sent.invalid_values.total())
    return sent.records / seconds


def _pandas_pass(frame: pd.DataFrame) -> list[pd.DataFrame]:
    results = {each.name: each.compute(*(frame[n] for n in each.counters)) for each in FORMULAS}
    checked = pd.concat([pd.DataFrame(results), frame.select_dtypes("float64")], axis=1)
    values = checked.to_numpy()
    finite = np.isfinite(values)
    rows, columns = np.nonzero(~finite)
    cells = values[rows, columns]
    quarantine = frame[["job", "kernel"]].iloc[rows]
    quarantine["metric"] = checked.columns[columns]
    quarantine["kind"] = np.select([np.isnan(cells), cells > 0], ["nan", "posinf"], "neginf")
    clean = checked[list(results)].where(finite[:, : len(results)])
    groups = pd.concat([frame[["job", "kernel", *_QUANTITIES]], clean], axis=1).groupby(
        ["job", "kernel"], observed=True, sort=False
    )
    sums = [groups.sum().add_prefix("sum:"), groups.count(), groups.size().rename("launches")]
    return [pd.concat(sums, axis=1), quarantine.value_counts(sort=False).loc[lambda n: n > 0]]
