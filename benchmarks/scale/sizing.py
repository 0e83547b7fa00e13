"""What a site's senders cost the daemon when they send no kernel records."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.scale.daemon import Daemon, serving, total
from benchmarks.scale.load import check
from benchmarks.scale.processes import MB, cpu_seconds, memory_mb
from benchmarks.scale.senders import Sender, connected, drain
from benchmarks.scale.training import BATCH_SECONDS, STEPS_PER_BATCH, rank_sources, steps_batch
from finitewatch.protocol.messages import MessageType
from finitewatch.protocol.record_types import TENSORS

JOBS, RANKS = 8, 250
_ROUNDS = 5
_IDLE_SECONDS = 4


@dataclass(frozen=True, slots=True)
class Sizing:
    idle_cores: float
    heartbeat_seconds: float  # of CPU, beyond what an idle daemon takes
    step_batch_seconds: float
    sender_bytes: float


def size_up() -> Sizing:
    """Messages are spread evenly, 1,000 a second."""
    sources = [source for job in range(JOBS) for source in rank_sources(f"job-{job}", RANKS)]
    steps = [range(n * STEPS_PER_BATCH, (n + 1) * STEPS_PER_BATCH) for n in range(_ROUNDS)]
    with serving() as daemon:
        pid = daemon.process.pid
        daemon.catch_up()
        empty_mb = memory_mb(pid)
        with connected(daemon.endpoint, sources) as senders:
            daemon.catch_up()
            before = cpu_seconds(pid)
            time.sleep(_IDLE_SECONDS)
            idle = (cpu_seconds(pid) - before) / _IDLE_SECONDS
            heartbeat = _cost(daemon, senders, [(b"", 0)] * _ROUNDS, idle)
            sender_mb = (memory_mb(pid) - empty_mb) / len(senders)
            batch = _cost(daemon, senders, [steps_batch(each) for each in steps], idle)
        records = len(senders) * _ROUNDS * STEPS_PER_BATCH
        check("steps", total(daemon.scrape(), 'records_total{outcome="processed"'), records)
        daemon.stop()
        check("steps in history", daemon.history("rows")["tensors"], records)
    return Sizing(idle, heartbeat, batch, sender_mb * MB)


def _cost(
    daemon: Daemon, senders: Sequence[Sender], rounds: Sequence[tuple[bytes, int]], idle: float
) -> float:
    before, started, sent = cpu_seconds(daemon.process.pid), time.monotonic(), 0
    for body, rows in rounds:
        for sender in senders:
            time.sleep(max(0, started + BATCH_SECONDS * sent / len(senders) - time.monotonic()))
            sender.listen()
            sender.send(TENSORS if rows else MessageType.HEARTBEAT, body, rows)
            sent += 1
    drain(senders)
    daemon.catch_up()
    return (cpu_seconds(daemon.process.pid) - before - idle * (time.monotonic() - started)) / sent
