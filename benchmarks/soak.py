"""A daemon under a steady flow of short jobs: is it bounded, and do its totals add up?

Each job is a real client with ten kernel names of its own. One in ten holds a few NaNs, and one in
fifty a burst. One more job lasts the whole run, and its names keep changing. Expiry and retention
are shortened, so that the daemon is full after three minutes.

A measure is flat if its median over the last quarter of the run is within its tolerance of that
over the second. A run of under eight minutes is still filling then, so only its totals are judged.
Linux only.

    python benchmarks/soak.py [--seconds 600] [--jobs 10000]
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

import finitewatch

MIB, MINUTE_IN_DAYS = 1 << 20, 1 / 1440
CONFIG = {
    "journal": {"checkpoint_seconds": 5},
    "history": {
        "max_bytes": 8 * MIB,
        "records_days": 2 * MINUTE_IN_DAYS,
        "rooflines_days": MINUTE_IN_DAYS,
        "evidence_days": 2 * MINUTE_IN_DAYS,
    },
    "jobs": {"expire_after_seconds": 20, "max_senders": 1000},
    "incidents": {"keep_seconds": 20},
    "roofline": {"window_seconds": 20, "interval_seconds": 5, "max_jobs": 100},
    "records": {"recent_bytes": 8 * MIB},
}
NAMES_PER_JOB, RECORDS_PER_JOB = 10, 200
SAMPLE_SECONDS = 5  # well within a job's expiry, so that every job's last counts are seen
STEADY_SECONDS = 480
# Files and bytes rise and fall with each compaction.
TOLERANCES = {"memory_mib": 0.05, "series": 0.1, "files": 0.25, "disk_mib": 0.25, "open_files": 0.5}
COMMAND = [sys.executable, "-m", "finitewatch"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True, slots=True)
class Sample:
    seconds: float
    memory_mib: float
    children_mib: float  # the process that draws rooflines
    series: int
    files: int
    disk_mib: float
    history_mib: float
    journal_mib: float
    open_files: int
    lag_kib: float


@dataclass(frozen=True, slots=True)
class Daemon:
    pid: int
    endpoint: str
    url: str
    folder: Path

    def scrape(self) -> dict[str, float]:
        with DIRECT.open(f"{self.url}/metrics", timeout=60) as response:
            lines = response.read().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series.removeprefix("finitewatch_"): float(value) for series, value in pairs}

    def rows(self, table: str) -> tuple[int, int]:
        """Those in history and those that have expired, with no expiry between the two counts."""
        series = f'history_expired_rows_total{{table="{table}"}}'
        sql = f"SELECT count(*) AS n FROM {table}"
        while True:
            expired = self.scrape()[series]
            query = [*COMMAND, "query", "--url", self.url, "--format", "json", sql]
            kept = json.loads(subprocess.check_output(query))["rows"][0]["n"]
            if self.scrape()[series] == expired:
                return kept, int(expired)


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Daemon]:
    config, log, data = folder / "config.yaml", folder / "daemon.log", folder / "data"
    config.write_text(json.dumps(CONFIG))
    addresses = ["--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"]
    command = [*COMMAND, "serve", *addresses, "--data-dir", str(data), "--config", str(config)]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            pattern = r"taking records on (\S+), serving (\S+),"
            while not (found := re.search(pattern, log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield Daemon(process.pid, found[1], found[2], data)
        finally:
            process.terminate()
            for line in log.read_text().splitlines():
                if not re.search(r'"level": ?"(info|warning)"', line):
                    print(line, file=sys.stderr)


def batch(names: range, rows: int, nans: int) -> dict[str, Any]:
    random = np.random.default_rng(names.start)
    residual = random.random(rows)  # no formula reads it, so each NaN is one invalid value
    residual[:nans] = np.nan
    return {
        "kernel": [f"void kernel_{names[row % len(names)]}<float, 128>" for row in range(rows)],
        "duration_ns": random.integers(10_000, 100_000, rows),
        "flops": random.integers(10**6, 10**9, rows),
        "dram_bytes": random.integers(10**5, 10**7, rows),
        "residual": residual,
    }


def nans_of(job: int) -> int:
    return 40 if job % 50 == 0 else 3 if job % 10 == 0 else 0


def short_job(endpoint: str, job: int, due: float) -> None:
    time.sleep(max(0, due - time.monotonic()))
    names = range(job * NAMES_PER_JOB, (job + 1) * NAMES_PER_JOB)
    with finitewatch.Client(endpoint=endpoint, job_id=f"job-{job}", block=True) as client:
        for nans in (0, nans_of(job)):
            client.send(batch(names, RECORDS_PER_JOB // 2, nans))
        client.flush(60)


def resident_mib(pid: int | str) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


def sizes_in(folder: Path) -> list[int]:
    sizes = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes += sizes_in(path) if path.is_dir() else [path.stat().st_size]
    return sizes


def children_of(pid: int) -> list[str]:
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in (path / "status").read_text():
                children.append(path.name)
    return children


def measure(daemon: Daemon, seconds: float, series: dict[str, float]) -> Sample:
    sizes = sizes_in(daemon.folder)
    return Sample(
        seconds=seconds,
        memory_mib=resident_mib(daemon.pid),
        children_mib=sum(map(resident_mib, children_of(daemon.pid))),
        series=len(series),
        files=len(sizes),
        disk_mib=sum(sizes) / MIB,
        history_mib=total(series, "history_bytes{") / MIB,
        journal_mib=series["journal_bytes"] / MIB,
        open_files=len(list(Path(f"/proc/{daemon.pid}/fd").iterdir())),
        lag_kib=series["journal_lag_bytes"] / 1024,
    )


def total(series: dict[str, float], prefix: str) -> int:
    return int(sum(value for name, value in series.items() if name.startswith(prefix)))


def median(samples: Sequence[Sample], name: str) -> float:
    return float(statistics.median(asdict(sample)[name] for sample in samples))


def print_row(title: object, samples: Sequence[Sample]) -> None:
    cells = (f"{median(samples, field.name):14,.1f}" for field in fields(Sample)[1:])
    print(f"{title:>6}", *cells, sep="", flush=True)


def soak(daemon: Daemon, seconds: int, jobs: int) -> tuple[list[Sample], dict[str, float], int]:
    """The samples, the last value of every counter of records or NaNs, and the records sent."""
    samples: list[Sample] = []
    counters: dict[str, float] = {}
    kept = ("kernel_records_total", "invalid_values_total", "records_total")

    def scrape() -> dict[str, float]:
        series = daemon.scrape()
        counters.update({name: value for name, value in series.items() if name.startswith(kept)})
        return series

    print("minute", *(f"{field.name:>14}" for field in fields(Sample)[1:]), sep="")
    started, sent = time.monotonic(), jobs * RECORDS_PER_JOB
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(16)
        stack.callback(pool.shutdown, cancel_futures=True)
        long_job = finitewatch.Client(endpoint=daemon.endpoint, job_id="long", block=True)
        stack.enter_context(long_job)
        waiting = [
            pool.submit(short_job, daemon.endpoint, job, started + seconds * job / jobs)
            for job in range(jobs)
        ]
        while waiting:
            first = len(samples) * 500 % (jobs * NAMES_PER_JOB)
            long_job.send(batch(range(first, first + 500), 1000, 0))
            sent += 1000
            time.sleep(max(0, started + (len(samples) + 1) * SAMPLE_SECONDS - time.monotonic()))
            samples.append(measure(daemon, time.monotonic() - started, scrape()))
            minute, rest = divmod(len(samples), 60 // SAMPLE_SECONDS)
            if not rest:
                print_row(minute, samples[-60 // SAMPLE_SECONDS :])
            while waiting and waiting[0].done():
                waiting.pop(0).result()
        long_job.flush(60)
    DIRECT.open(f"{daemon.url}/api/v1/jobs", timeout=60).close()  # waits for what was acknowledged
    scrape()
    print_row("last", samples[-1:])
    return samples, counters, sent


def verdict(holds: bool, text: str) -> bool:
    print("ok    " if holds else "FAILED", text)
    return holds


def flatness(samples: Sequence[Sample]) -> Iterator[bool]:
    quarter = len(samples) // 4
    for name, tolerance in TOLERANCES.items():
        early, late = median(samples[quarter : 2 * quarter], name), median(samples[-quarter:], name)
        peak = max(asdict(sample)[name] for sample in samples)
        text = f"{name}: {early:,.1f} in the second quarter, {late:,.1f} in the last"
        yield verdict(late <= early * (1 + tolerance), f"{text}, {peak:,.1f} at most")


def totals(daemon: Daemon, counters: dict[str, float], sent: Counter[str]) -> Iterator[bool]:
    processed = total(counters, 'records_total{outcome="processed"}')
    others = total(counters, "records_total{") - processed
    text = f"records: {sent['records']:,} sent, {processed:,} processed, {others:,} not"
    yield verdict(processed == sent["records"] and not others, text)
    for table, name in (
        ("records", "kernel_records_total"),
        ("quarantine", "invalid_values_total"),
    ):
        counted, (kept, expired) = total(counters, name), daemon.rows(table)
        text = f"{table}: {sent[table]:,} sent, {counted:,} in jobs' series"
        text += f", {kept:,} in history + {expired:,} expired"
        yield verdict(sent[table] == counted == kept + expired, text)
    failures = total(daemon.scrape(), "write_failures_total")
    yield verdict(not failures, f"{failures} failed writes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--jobs", type=int, help="by default 1,000 a minute")
    options = parser.parse_args()
    jobs = options.jobs or options.seconds * 1000 // 60
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as daemon:
        samples, counters, records = soak(daemon, options.seconds, jobs)
        cpu_seconds = daemon.scrape()["process_cpu_seconds_total"]
        print(
            f"\n{jobs:,} jobs and {jobs * NAMES_PER_JOB:,} kernel names in "
            f"{samples[-1].seconds:.0f} s, for {cpu_seconds:.0f} of the daemon's CPU-seconds"
        )
        sent = Counter(records=records, quarantine=sum(map(nans_of, range(jobs))))
        verdicts = list(totals(daemon, counters, sent))
        if options.seconds >= STEADY_SECONDS:
            verdicts += flatness(samples)
        else:
            print(f"Flatness is not judged in less than {STEADY_SECONDS} s.")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
