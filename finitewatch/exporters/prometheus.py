"""Every series, rebuilt from a snapshot at each scrape. docs/series.md lists them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import polars as pl
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finitewatch.exporters.board import Board
from finitewatch.exporters.labels import KERNEL_CHARS, label
from finitewatch.exporters.metric_gauges import metric_gauges
from finitewatch.packs.catalog import Catalog
from finitewatch.stages.jobs import Liveness
from finitewatch.stages.names import JOB, NODE
from finitewatch.stages.policy import Policy
from finitewatch.stages.recent import SCHEMAS
from finitewatch.stages.state import Snapshot
from finitewatch.wire.columns import BYTES, DURATION, FLOPS, KERNEL
from finitewatch.wire.messages import Reason

OUTCOMES = ("processed", "refused", "dropped", "set_aside", "lost")

_Rows = Iterable[Sequence[Any]]  # label values, then the sample


def make_registry(board: Board, catalog: Catalog, policy: Policy) -> CollectorRegistry:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Exporter(board, catalog, policy))
    ProcessCollector(registry=registry)
    return registry


class _Exporter(Collector):
    def __init__(self, board: Board, catalog: Catalog, policy: Policy) -> None:
        self._board = board
        self._catalog = catalog
        self._policy = policy
        self._version = version("finitewatch")

    def collect(self) -> Iterator[Metric]:
        snapshot = self._board.snapshot
        gauges = metric_gauges(snapshot, self._catalog, self._policy)
        of_jobs = [
            *_record_counts(snapshot.tables),
            *_kernel_counters(snapshot.tables["kernels"]),
            _gauge(
                "metric_value",
                "A pack's metric over the job's window, from finite values only.",
                ["job_id", "kernel", "metric", "unit"],
                (
                    (label(job), label(kernel, KERNEL_CHARS), label(metric), unit, value)
                    for job, kernel, metric, unit, value, kind in gauges.rows
                    if kind is None
                ),
            ),
            _gauge(
                "metric_invalid",
                "1 in place of finitewatch_metric_value, while that value is invalid.",
                ["job_id", "kernel", "metric", "kind"],
                (
                    (label(job), label(kernel, KERNEL_CHARS), label(metric), kind, 1)
                    for job, kernel, metric, _, _, kind in gauges.rows
                    if kind is not None
                ),
            ),
        ]
        yield from of_jobs
        series = sum(len(family.samples) for family in of_jobs)
        yield _gauge("job_series", "Series that have a job_id label.", [], [[series]])
        yield _gauge(
            "omitted_metric_series",
            "Values of finitewatch_metric_value that the series caps leave out.",
            [],
            [[gauges.omitted]],
        )
        yield _gauge("build_info", "The daemon's version.", ["version"], [[self._version, 1]])
        yield from _ledger(snapshot)
        yield from _health(self._board, snapshot)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, rows: _Rows) -> Metric:
    for *labels, value in rows:
        if math.isfinite(value):  # finite values can still add up to an infinity
            family.add_metric(labels, value)
    return family


def _counter(name: str, text: str, labels: list[str], rows: _Rows) -> Metric:
    return _fill(CounterMetricFamily(f"finitewatch_{name}", text, labels=labels), rows)


def _gauge(name: str, text: str, labels: list[str], rows: _Rows) -> Metric:
    return _fill(GaugeMetricFamily(f"finitewatch_{name}", text, labels=labels), rows)


def _labelled(table: pl.DataFrame, *columns: str) -> _Rows:
    for *names, value in table.select(columns).iter_rows():
        yield (*map(label, names), value)


def _record_counts(tables: Mapping[str, pl.DataFrame]) -> Iterator[Metric]:
    yield _counter(
        "kernel_records",
        "Kernel records processed.",
        ["job_id", "node"],
        _labelled(tables["nodes"], JOB, NODE, "records"),
    )
    yield _counter(
        "dropped_records",
        "Records that a client reported having dropped.",
        ["job_id", "node"],
        _labelled(tables["nodes"], JOB, NODE, "dropped"),
    )
    yield _counter(
        "invalid_values",
        "Values of counters and metrics that were NaN, infinite or out of range.",
        ["job_id", "node", "metric", "kind", "cause"],
        _labelled(tables["invalid"], JOB, NODE, "metric", "kind", "cause", "count"),
    )
    yield _counter(
        "absent_values",
        "Values of counters and metrics that were not collected or did not apply.",
        ["job_id", "node", "metric"],
        _labelled(tables["absent"], JOB, NODE, "metric", "count"),
    )


def _kernel_counters(table: pl.DataFrame) -> Iterator[Metric]:
    names = ["job_id", "kernel"]
    keys = [
        (label(job), label(k, KERNEL_CHARS)) for job, k in table.select(JOB, KERNEL).iter_rows()
    ]

    def sums(quantity: str, *more_labels: str, divisor: float = 1) -> _Rows:
        """A quantity that was never finite has no series, rather than a zero."""
        if f"n:{quantity}" in table:
            rows = zip(keys, table[f"n:{quantity}"], table[f"sum:{quantity}"], strict=True)
            yield from ((*key, *more_labels, total / divisor) for key, n, total in rows if n)

    launches = ((*key, count) for key, count in zip(keys, table["launches"], strict=True))
    yield _counter("kernel_launches", "Launches of a kernel.", names, launches)
    yield _counter("kernel_seconds", "Time in a kernel.", names, sums(DURATION, divisor=1e9))
    yield _counter("kernel_flops", "Floating-point operations of a kernel.", names, sums(FLOPS))
    yield _counter(
        "kernel_bytes",
        "Bytes that a kernel moved at one level of memory.",
        [*names, "level"],
        (row for level, quantity in BYTES.items() for row in sums(quantity, level)),
    )


def _ledger(snapshot: Snapshot) -> Iterator[Metric]:
    def counts(what: str, values: Iterable[str]) -> _Rows:
        return [(str(value), snapshot.counts.get(f"{what}:{value}", 0)) for value in values]

    def single(key: str) -> _Rows:
        return [[snapshot.counts.get(key, 0)]]

    yield _counter(
        "records",
        "What became of the records of all jobs.",
        ["outcome"],
        counts("records", OUTCOMES),
    )
    yield _counter("refused_messages", "Messages refused.", ["reason"], counts("refusals", Reason))
    yield _counter(
        "duplicate_messages", "Resent messages that were ignored.", [], single("messages:duplicate")
    )
    yield _counter(
        "journal_damaged_entries",
        "Journal entries that failed their checksum.",
        [],
        single("journal:damaged"),
    )
    yield _counter(
        "evicted_jobs", "Ended jobs forgotten early to make room.", [], single("jobs:evicted")
    )
    yield _counter(
        "evicted_rows",
        "Rows that have left the buffer of recent records.",
        ["set"],
        counts("evicted", SCHEMAS),
    )
    states = Counter(job.state for job in snapshot.jobs.values())
    yield _gauge("jobs", "Jobs by state.", ["state"], [(str(s), states[s]) for s in Liveness])


def _health(board: Board, snapshot: Snapshot) -> Iterator[Metric]:
    journal = board.journal
    for name, text, value in (
        ("ready", "1 while the daemon takes records.", int(board.why_not_ready is None)),
        ("journal_bytes", "Size of the journal on disk.", journal.size_bytes),
        ("journal_lag_bytes", "Journal not yet processed.", max(0, journal.end - board.position)),
        (
            "journal_torn_bytes",
            "Unfinished entry cut off the journal at start.",
            journal.torn_bytes,
        ),
        (
            "processed_timestamp_seconds",
            "Arrival of the last entry processed.",
            snapshot.at_ns / 1e9,
        ),
    ):
        yield _gauge(name, text, [], [[value]])
    yield _counter(
        "write_failures",
        "Files that could not be written.",
        ["file"],
        list(board.write_failures.items()),
    )
