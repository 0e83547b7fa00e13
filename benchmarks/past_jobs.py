"""How long the list and a search take with 100,000 jobs in history.

The jobs are made up: 30 days of them, on 1 to 64 of 500 nodes, and 3% with an incident. Each row is
a real job's with other names. A day has one file, as it does after compaction. A real daemon
serves the folder. The first request reads the files. Before each later one, a job is committed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.scale.processes import memory_mb
from finitewatch.agent.client.client import InternalClient
from finitewatch.history.frames import read_frames
from finitewatch.history.parquet import write_file
from finitewatch.history.rows import TIMESTAMP
from finitewatch.history.store import Store
from finitewatch.history.tables import Table
from tests.rig.daemon_process import DaemonProcess, finitewatch
from tests.rig.load import rows_of
from tests.rig.training import steps

DAYS, DAY_US, NODES, REPEATS, TARGET_SECONDS = 30, 86_400 * 10**6, 500, 5, 1.0
REQUESTS = {
    "the page, for 30 days": "/?since=30d",
    "the list of 1,000": "/api/v1/jobs?since=30d&sort=severity",
    "a search": "/api/v1/jobs?since=30d&find=job-4711",
    "by node and user": "/api/v1/jobs?since=30d&node=n7&user=user3",
    "nodes that recur": "/api/v1/nodes?since=30d",
    "a past job's page": "/?job=job-4711",
}


def run_a_job(daemon: DaemonProcess, job_id: str) -> None:
    with InternalClient(daemon.endpoint, job_id=job_id, rank=0) as client:
        client.send_tensor_records([row for batch in steps(40, 30) for row in batch])
        client.set_exit_code(1)
    rows_of(daemon, "SELECT 1 FROM jobs LIMIT 1")  # which waits for a commit


def one_day(job: pl.DataFrame, numbers: range, day: int, chance: random.Random) -> pl.DataFrame:
    firsts = sorted(day * DAY_US + chance.randrange(DAY_US // 2) for _ in numbers)
    nodes = [
        [f"n{n}" for n in chance.sample(range(NODES), 2 ** chance.randrange(7))] for _ in numbers
    ]
    failure = job["failures"][0][0]
    failures = [[failure | {"node": each[0]}] * (chance.random() < 0.15) for each in nodes]
    first = pl.Series(firsts).cast(TIMESTAMP)
    return job[[0] * len(numbers)].with_columns(
        job_id=pl.Series([f"job-{n}" for n in numbers]),
        user=pl.Series([f"user{chance.randrange(200)}" for _ in numbers]),
        nodes=pl.Series(nodes),
        failures=pl.Series(failures, dtype=job.schema["failures"]),
        outcome=pl.Series(["failed" if each else "finished" for each in failures]),
        first_seen=first,
        **dict.fromkeys(("last_seen", "received_at"), first.dt.offset_by("1h")),
    )


def fill(folder: Path, count: int) -> None:
    job, incident = (
        pl.concat(read_frames(folder, lambda file, table=table: file.table is table, {})).tail(1)
        for table in (Table.JOBS, Table.INCIDENTS)
    )
    store, chance, today, files = Store(folder), random.Random(0), time.time() * 1e6 // DAY_US, []
    for index in range(DAYS - 1):
        numbers = range(count * index // (DAYS - 1), count * (index + 1) // (DAYS - 1))
        jobs = one_day(job, numbers, int(today) - 1 - index, chance)
        bad = jobs.gather_every(33)
        own = bad.select(
            "job_id", "first_seen", "last_seen", "received_at", node=pl.col("nodes").list.first()
        )
        files += [write_file(store, Table.JOBS, jobs)]
        files += [write_file(store, Table.INCIDENTS, incident[[0] * bad.height].with_columns(own))]
    store.commit_changes((folder / store.manifest.state).read_bytes(), files)


def timed(daemon: DaemonProcess, path: str) -> float:
    started = time.perf_counter()
    status, body = daemon.get(path)
    assert status == 200, body
    return time.perf_counter() - started


def show(what: str, seconds: float, more: str = "") -> None:
    print(f"{what:<44}{seconds:6.2f} s  {'met' if seconds < TARGET_SECONDS else 'MISSED'}{more}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=100_000)
    count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as folder:
        daemon = DaemonProcess(Path(folder)).start()
        try:
            run_a_job(daemon, "first")
            daemon.stop()
            fill(daemon.data_dir, count)
            before = memory_mb(daemon.start().process.pid, "VmRSS")
            show("the first list after a restart", timed(daemon, REQUESTS["the list of 1,000"]))
            assert json.loads(daemon.get(REQUESTS["the list of 1,000"])[1])["total"] == count + 1
            for what, path in REQUESTS.items():
                times = []
                for repeat in range(REPEATS):
                    run_a_job(daemon, f"{what} {repeat}")
                    times.append(timed(daemon, path))
                show(what, statistics.median(times), f"; slowest {max(times):.2f} s")
            started = time.perf_counter()
            found = finitewatch(
                "status", "--since", "30d", "--find", "job-4711", "--url", daemon.url
            )
            assert "job-4711 " in found.stdout, found.stderr
            show("status --find, with its own start", time.perf_counter() - started)
            print(f"the daemon grew by {memory_mb(daemon.process.pid, 'VmRSS') - before:.0f} MB")
        finally:
            daemon.kill()


if __name__ == "__main__":
    main()
