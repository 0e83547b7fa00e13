"""What each part of a cluster spends: one collector, one worker and three NATS servers.

All are on this machine, without TLS, with the default partitions. The worker's CPU leaves out the
process that draws, and what it commits after the last record.
"""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scale.daemon import Daemon, serving, total
from benchmarks.scale.load import JOBS, Batch, Totals, check
from benchmarks.scale.processes import cpu_seconds
from benchmarks.scale.senders import connected, drain, feed, standard_sources
from benchmarks.scale.training import STEPS_PER_BATCH, rank_sources, steps_batch
from finitewatch.protocol.record_types import TENSORS

PROGRAM = "nats-server"
_RANKS, _ROUNDS, _BATCHES_PER_SECOND = 250, 4, 500


@dataclass(frozen=True, slots=True)
class Costs:
    """CPU-seconds by part."""

    per_record: dict[str, float]
    per_step_batch: dict[str, float]


@contextlib.contextmanager
def _nats() -> Iterator[dict[str, int]]:
    """Each server's address and process."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with contextlib.ExitStack() as probes:
            free = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(6)]
            addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in free]
        servers, routes = {}, [f"nats://{address}" for address in addresses[3:]]
        for n in range(3):
            config = {
                "server_name": f"n{n}",
                "listen": addresses[n],
                "jetstream": {"store_dir": str(folder / str(n))},
                "cluster": {"name": "bench", "listen": addresses[3 + n], "routes": routes},
            }
            (path := folder / f"{n}.conf").write_text(json.dumps(config))
            command = [PROGRAM, "-c", str(path), "--log", f"{path}.log"]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            servers[addresses[n]] = process.pid
        yield servers


def _processed(worker: Daemon, records: int) -> None:
    deadline = time.monotonic() + 120
    while total(worker.scrape(), 'records_total{outcome="processed"') < records:
        check("processed in time", time.monotonic() < deadline, True)
        time.sleep(2)


def cluster_costs(batches: list[Batch], records: int) -> Costs:
    with _nats() as servers, contextlib.ExitStack() as stack:
        config = {"journal": {"backend": "jetstream"}, "jetstream": {"servers": list(servers)}}
        collector = stack.enter_context(serving(config | {"role": "collector"}))
        worker = stack.enter_context(serving(config | {"role": "worker"}))
        while not json.loads(worker.get("/api/v1/jobs"))["complete"]:
            time.sleep(0.2)
        pids = {"collector": [collector.process.pid], "worker": [worker.process.pid]}
        pids["three NATS servers"] = list(servers.values())

        def so_far() -> dict[str, float]:
            return {part: sum(map(cpu_seconds, each)) for part, each in pids.items()}

        def spent(work: Callable[[], None], units: int) -> dict[str, float]:
            before = so_far()
            work()
            return {part: (now - before[part]) / units for part, now in so_far().items()}

        count = records // batches[0].rows
        sent = Totals.of(batches, count)
        with connected(collector.endpoint, standard_sources(JOBS)) as senders:

            def send_records() -> None:
                feed(senders, batches, count)
                _processed(worker, sent.records)

            per_record = spent(send_records, sent.records)
        worker.check_counts(sent)

        sources = [each for job in range(JOBS) for each in rank_sources(f"train-{job}", _RANKS)]
        with connected(collector.endpoint, sources) as senders:

            def send_steps() -> None:
                for first in range(0, _ROUNDS * STEPS_PER_BATCH, STEPS_PER_BATCH):
                    body, rows = steps_batch(range(first, first + STEPS_PER_BATCH))
                    for sender in senders:
                        time.sleep(1 / _BATCHES_PER_SECOND)
                        sender.listen()
                        sender.send(TENSORS, body, rows)
                drain(senders)
                _processed(worker, sent.records + len(senders) * _ROUNDS * STEPS_PER_BATCH)

            return Costs(per_record, spent(send_steps, len(senders) * _ROUNDS))
