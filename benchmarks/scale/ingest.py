"""The daemon, fed as fast as it answers."""

import time
from dataclasses import dataclass

from benchmarks.scale.daemon import serving
from benchmarks.scale.load import JOBS, Batch, Totals, check
from benchmarks.scale.processes import children_of, memory_mb
from benchmarks.scale.senders import connected, feed, standard_sources


@dataclass(frozen=True, slots=True)
class Ingest:
    per_cpu_second: float
    per_second: float
    peak_mb: float
    children_mb: float  # the process that draws rooflines
    history_bytes: float  # per record


def ingest(batches: list[Batch], records: int, *, senders: int = JOBS, keep: str = "all") -> Ingest:
    count = records // batches[0].rows
    sent = Totals.of(batches, count)
    with serving({"history": {"records": keep}}) as daemon:
        with connected(daemon.endpoint, standard_sources(senders)) as connections:
            started = time.monotonic()
            feed(connections, batches, count)
            daemon.catch_up()
            seconds = time.monotonic() - started
        daemon.check_counts(sent)
        pid = daemon.process.pid
        peaks = [memory_mb(each, "VmHWM") for each in (pid, *children_of(pid))]
        cpu_seconds = daemon.stop()
        rows, size = daemon.history("rows"), daemon.history("bytes").total()
    kept = sent.records if keep == "all" else sent.invalid_rows
    check("records in history", rows["records"], kept)
    check("values in quarantine", rows["quarantine"], sent.invalid_values.total())
    return Ingest(
        sent.records / cpu_seconds,
        sent.records / seconds,
        peaks[0],
        sum(peaks[1:]),
        size / sent.records,
    )
