"""A job of 1,000 ranks that diverges. A twentieth of them report late, the origin among them.

Each rank has its own connection. After the fault it sends a batch for each step, twice a second.
"""

import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.scale.daemon import Daemon, serving
from benchmarks.scale.load import Batch, check
from benchmarks.scale.senders import Sender, connected, drain
from benchmarks.scale.training import BATCH_SECONDS, STEPS_PER_BATCH, rank_sources, steps_batch
from finitewatch.protocol.record_types import KERNELS, TENSORS
from finitewatch.stages.policy import Policy

RANKS, LATE_SECONDS = 1000, 2.0
_ORIGIN, _FAULT_STEP, _FAULTY_STEPS = 617, 2 * STEPS_PER_BATCH, 10
_STEP_SECONDS = BATCH_SECONDS / STEPS_PER_BATCH
_FAULT_SECONDS = _FAULT_STEP * _STEP_SECONDS
_PATIENCE_SECONDS = 120

_Event = tuple[float, int, bytes, int]  # when, rank, batch, rows


@dataclass(frozen=True, slots=True)
class Divergence:
    seconds: float  # from the fault until the origin is right and certain
    series: int
    cap: int


def diverge(kernels: list[Batch]) -> Divergence:
    events = _events()
    with (
        serving() as daemon,
        connected(daemon.endpoint, rank_sources("big", RANKS)) as senders,
        ThreadPoolExecutor(1) as pool,
    ):
        for sender, batch in zip(senders, kernels, strict=False):  # to press on the series' cap
            sender.send(KERNELS, batch.body, batch.rows)
        drain(senders)
        daemon.catch_up()
        started = time.monotonic()
        sending = pool.submit(_play, senders, events, started)
        seconds = _await_origin(daemon, started) - _FAULT_SECONDS
        sending.result()
        daemon.catch_up()
        incidents = json.loads(daemon.get("/api/v1/jobs/big/incidents"))["incidents"]
        check("incidents", [each["affected_ranks"] for each in incidents], [RANKS])
        check("the origin is right", _is_right(incidents[0]["origin"]), True)
        series = sum('job_id="big"' in name for name in daemon.scrape())
    return Divergence(seconds, series, Policy().max_series_per_job)


def _events() -> list[_Event]:
    chance = random.Random(0)
    late = {rank: chance.uniform(0, LATE_SECONDS) for rank in chance.sample(range(RANKS), 49)}
    late[_ORIGIN] = LATE_SECONDS
    clean = [range(n, n + STEPS_PER_BATCH) for n in range(0, _FAULT_STEP, STEPS_PER_BATCH)]
    faulty = [range(n, n + 1) for n in range(_FAULT_STEP, _FAULT_STEP + _FAULTY_STEPS)]
    events: list[_Event] = []
    for steps in clean + faulty:
        others, own = (steps_batch(steps, _FAULT_STEP, is_origin=each) for each in (False, True))
        events += [
            (steps[-1] * _STEP_SECONDS + late.get(n, 0), n, *(own if n == _ORIGIN else others))
            for n in range(RANKS)
        ]
    return sorted(events)


def _play(senders: list[Sender], events: list[_Event], started: float) -> None:
    for due, rank, body, rows in events:
        time.sleep(max(0, started + due - time.monotonic()))
        senders[rank].listen()
        senders[rank].send(TENSORS, body, rows)
    drain(senders)


def _is_right(origin: dict[str, object]) -> bool:
    return (origin["rank"], origin["step"], origin["certain"]) == (_ORIGIN, _FAULT_STEP, True)


def _await_origin(daemon: Daemon, started: float) -> float:
    while time.monotonic() < started + _PATIENCE_SECONDS:
        incidents = json.loads(daemon.get("/api/v1/jobs/big/incidents"))["incidents"]
        if any(_is_right(each["origin"]) for each in incidents):
            return time.monotonic() - started
        time.sleep(0.1)
    return math.inf
