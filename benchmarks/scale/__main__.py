"""One daemon against its targets. It fails on a wrong count, and only reports a missed target.

Rates are records per CPU-second, of all the threads and children of what is measured. Linux only.

    python -m benchmarks.scale [--records 20000000] [PART...]
"""

import argparse
import os
import shutil
import statistics
from functools import cached_property

import numpy as np

from benchmarks.scale import client, cluster, delays, divergence, sizing, stages, victoria
from benchmarks.scale.ingest import Ingest, ingest
from benchmarks.scale.load import Batch, make_batches
from benchmarks.scale.python_loop import loop_rate
from benchmarks.scale.senders import allow_many_connections
from benchmarks.scale.transport import transport_rate


def show(what: str, figure: str, target: str = "", is_met: bool | None = None) -> None:
    verdict = {None: "", True: "met", False: "MISSED"}[is_met]
    print(f"{what:<58}{figure:>20}  {target:<14}{verdict}".rstrip(), flush=True)


def rate(what: str, value: float) -> float:
    show(what, f"{value:,.0f}")
    return value


def at_least(what: str, ratio: float, target: float) -> None:
    show(f"  against {what}", f"{ratio:.2f}x", f"{target:.3g}x", ratio >= target)


def under(what: str, value: float, target: float, unit: str) -> None:
    show(what, f"{value:.3g} {unit}", f"under {target:g} {unit}", value < target)


class Run:
    """A method for each part. What several need is measured once."""

    def __init__(self, records: int) -> None:
        self._records = records

    @cached_property
    def _batches(self) -> list[Batch]:
        return make_batches()

    @cached_property
    def _small_batches(self) -> list[Batch]:
        return make_batches(100)

    @cached_property
    def _loop(self) -> float:
        some = self._batches[:160]
        rate("Python loop that keeps each series' child", loop_rate(some, keeps_children=True))
        return rate("Python loop", loop_rate(some, keeps_children=False))

    @cached_property
    def _standard(self) -> Ingest:
        found = ingest(self._batches, self._records)
        rate("default settings", found.per_cpu_second)
        rate("  per second of the clock", found.per_second)
        show("  history per record", f"{found.history_bytes:.0f} bytes")
        return found

    def default(self) -> None:
        loop, imported = self._loop, None
        if shutil.which(victoria.PROGRAM):
            imported = rate("VictoriaMetrics' import", victoria.victoria_rate(self._batches[:160]))
        else:
            show("VictoriaMetrics' import", f"skipped: {victoria.PROGRAM} is not on PATH")
        at_least("the Python loop", self._standard.per_cpu_second / loop, 25)
        if imported:
            at_least("VictoriaMetrics", self._standard.per_cpu_second / imported, 10)

    def invalid(self) -> None:
        loop = self._loop
        limit = rate("transport limit", transport_rate(self._batches, self._records))
        found = ingest(self._batches, self._records, keep="invalid")
        rate("history.records: invalid", found.per_cpu_second)
        show("  history per record", f"{found.history_bytes:.1f} bytes")
        at_least("the Python loop", found.per_cpu_second / loop, 50)
        at_least("the transport limit", found.per_cpu_second / limit, 0.25)

    def stages(self) -> None:
        own, pandas = stages.rates(self._records // 5)
        rate("pandas", pandas)
        rate("the stages alone", own)
        at_least("pandas", own / pandas, 2)

    def senders(self) -> None:
        standard = self._standard.per_cpu_second
        found = ingest(self._small_batches, self._records // 3, senders=1000)
        rate("1,000 senders of 100-row batches", found.per_cpu_second)
        at_least("the standard load", found.per_cpu_second / standard, 1 / 3)

    def ranks(self) -> None:
        found = divergence.diverge(self._small_batches)
        what = f"1,000 ranks: one incident, its origin {divergence.LATE_SECONDS:g} s late"
        under(what, found.seconds, 5, "s")
        show("  series", f"{found.series:,}", f"{found.cap:,}", found.series <= found.cap)

    def delay(self) -> None:
        half = self._standard.per_second / 2
        found = delays.invalid_value_delays(self._batches, half)
        under("from send to /metrics, p99", float(np.quantile(found.seconds, 0.99)), 1, "s")
        show("  median", f"{statistics.median(found.seconds):.3g} s")
        rate("  records per second meanwhile", found.records_per_second)

    def scrape(self) -> None:
        found = delays.scrape_times(self._batches)
        what = f"a scrape of {found.series:,} series at full load, median"
        under(what, statistics.median(found.seconds) * 1e3, 250, "ms")
        under(f"  slowest of {len(found.seconds)}", max(found.seconds) * 1e3, 250, "ms")
        rate("  records per second meanwhile", found.records_per_second)

    def memory(self) -> None:
        many, few = self._standard, ingest(self._batches, self._records // 10)
        under("peak memory", many.peak_mb, 500, "MB")
        under("  with the process that draws", many.peak_mb + many.children_mb, 500, "MB")
        ratio = many.peak_mb / few.peak_mb
        show("  against a tenth of the records", f"{ratio:.2f}x", "within 1.1x", ratio <= 1.1)

    def client(self) -> None:
        under("client.kernel", client.kernel_seconds() * 1e6, 3, "us")
        under("importing the client", client.import_seconds() * 1e3, 300, "ms")

    def sizing(self) -> None:
        found = sizing.size_up()
        show(f"idle, with {sizing.JOBS * sizing.RANKS:,} senders", f"{found.idle_cores:.3f} cores")
        show("  CPU per heartbeat", f"{found.heartbeat_seconds * 1e6:.0f} us")
        show("  CPU per batch of steps", f"{found.step_batch_seconds * 1e6:.0f} us")
        show("  memory per sender", f"{found.sender_bytes / 1e3:.0f} kB")

    def cluster(self) -> None:
        if not shutil.which(cluster.PROGRAM):
            show("a cluster", f"skipped: {cluster.PROGRAM} is not on PATH")
            return
        found = cluster.cluster_costs(self._batches, self._records // 4)
        for part, seconds in found.per_record.items():
            rate(f"in a cluster: {part}", 1 / seconds)
            show("  CPU per batch of steps", f"{found.per_step_batch[part] * 1e6:.0f} us")


def main() -> None:
    parts = [name for name in vars(Run) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--records", type=int, default=20_000_000)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    if options.records < 100_000:
        parser.error("--records must be 100000 or more")
    allow_many_connections()
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} before this run")
    run = Run(options.records)
    for part in options.parts or parts:
        getattr(run, part)()


if __name__ == "__main__":
    main()
