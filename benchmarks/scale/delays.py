"""How long a scrape takes, and how soon it shows an invalid value, while the load goes on."""

import contextlib
import math
import re
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import finitewatch
from benchmarks.scale.daemon import Daemon, parse_series, serving, total
from benchmarks.scale.load import JOBS, Batch, Totals, check
from benchmarks.scale.senders import connected, feed, standard_sources

_WARM_SECONDS = 3
_PROBE_SECONDS = 0.07  # between two NaNs
_SCRAPE_SECONDS = 0.5  # between two timed scrapes
_SERIES_PER_JOB = 2900  # with which the standard load has just over 10,000
_PROBES = re.compile(rb'invalid_values_total\{[^}]*job_id="probe"[^}]*\} (\S+)')


@dataclass(frozen=True, slots=True)
class Delays:
    seconds: list[float]
    series: int
    records_per_second: float  # of the load meanwhile


@contextlib.contextmanager
def _loaded(daemon: Daemon, batches: list[Batch], rate: float) -> Iterator[None]:
    stop = threading.Event()
    with (
        connected(daemon.endpoint, standard_sources(JOBS)) as senders,
        ThreadPoolExecutor(1) as pool,
    ):
        feeding = pool.submit(feed, senders, batches, sys.maxsize, rate, stop)
        try:
            time.sleep(_WARM_SECONDS)
            yield
        finally:
            stop.set()
        sent = Totals.of(batches, feeding.result())
    daemon.catch_up()
    check("records", total(daemon.scrape(), "kernel_records_total", '"job-'), sent.records)


def _records(daemon: Daemon) -> tuple[float, int]:
    return time.monotonic(), total(daemon.scrape(), "kernel_records_total")


def _delays(daemon: Daemon, seconds: list[float], since: tuple[float, int]) -> Delays:
    now, records = _records(daemon)
    return Delays(seconds, len(daemon.scrape()), (records - since[1]) / (now - since[0]))


def scrape_times(batches: list[Batch], seconds: float) -> Delays:
    """At full load."""
    config = {"series": {"max_per_job": _SERIES_PER_JOB}}
    with serving(config) as daemon, _loaded(daemon, batches, math.inf):
        since, times = _records(daemon), []
        while (started := time.monotonic()) < since[0] + seconds:
            text = daemon.get("/metrics")
            times.append(time.monotonic() - started)
            check("10,000 series or more", len(parse_series(text)) >= 10_000, True)
            time.sleep(_SCRAPE_SECONDS)
        return _delays(daemon, times, since)


def invalid_value_delays(batches: list[Batch], rate: float, seconds: float) -> Delays:
    """From `send` in a real client to the end of the first scrape that counts the value.

    Scrapes follow each other without a pause.
    """
    count, sent_at, seen_at = int(seconds / _PROBE_SECONDS), list[float](), list[float]()

    def probe(client: finitewatch.Client) -> None:
        for _ in range(count):
            sent_at.append(time.monotonic())
            client.send({"kernel": "probe", "probed": math.nan})
            time.sleep(_PROBE_SECONDS)

    with (
        serving() as daemon,
        _loaded(daemon, batches, rate),
        finitewatch.Client(daemon.endpoint, job_id="probe") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        since, probing = _records(daemon), pool.submit(probe, client)
        while len(seen_at) < count and time.monotonic() < since[0] + seconds + 60:
            text, now = daemon.get("/metrics"), time.monotonic()
            seen_at += [now] * (int(sum(map(float, _PROBES.findall(text)))) - len(seen_at))
        probing.result()
        check("NaNs seen", len(seen_at), count)
        return _delays(daemon, [b - a for a, b in zip(sent_at, seen_at, strict=True)], since)
