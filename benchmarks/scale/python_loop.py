"""An exporter as it is usually written: a loop over records that sets prometheus-client gauges.

It is handed its batches, and keeps no journal, history or aggregates. Every series exists before
the clock starts.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from prometheus_client import CollectorRegistry, Gauge

from benchmarks.scale.load import FORMULAS, Batch, Totals, check, job_id
from finitewatch.protocol.batches import decode_batch


def loop_rate(batches: list[Batch], *, keeps_children: bool) -> float:
    """With `keeps_children` it calls `labels` once for each series, not once for each value."""
    registry = CollectorRegistry()
    gauges = [Gauge(each.name, "", ["job", "kernel"], registry=registry) for each in FORMULAS]
    formulas = [(each.compute, itemgetter(*each.counters)) for each in FORMULAS]
    children: dict[tuple[str, str], Sequence[Gauge]] = {}
    for index, batch in enumerate(batches):
        for kernel in decode_batch(batch.body)["kernel"].to_pylist():
            if (key := (job_id(index), kernel)) not in children:
                children[key] = [gauge.labels(*key) for gauge in gauges]
    reals = [field.name for field in decode_batch(batches[0].body).schema if field.type == "double"]

    started, invalid = time.process_time(), Counter[str]()
    for index, batch in enumerate(batches):
        job, table = job_id(index), decode_batch(batch.body)
        names = table.column_names
        for values in zip(*(column.to_numpy().tolist() for column in table.columns), strict=True):
            record = dict(zip(names, values, strict=True))
            kernel = record["kernel"]
            for name in reals:
                if not math.isfinite(record[name]):
                    invalid[name] += 1
            targets = children[job, kernel] if keeps_children else gauges
            for (compute, inputs), gauge in zip(formulas, targets, strict=True):
                try:
                    value = compute(*inputs(record))
                except ZeroDivisionError:
                    value = math.nan
                if not math.isfinite(value):
                    invalid["results"] += 1
                elif keeps_children:
                    gauge.set(value)
                else:
                    gauge.labels(job, kernel).set(value)
    seconds, sent = time.process_time() - started, Totals.of(batches, len(batches))
    check("the loop's invalid values", invalid.total(), sent.invalid_values.total())
    return sent.records / seconds
