"""The series about the daemon itself: journal, commits, history, access and reloads."""

from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version

from prometheus_client.registry import Collector

from finitewatch.collector.backlog import Backlog
from finitewatch.collector.connections import Connections
from finitewatch.exporters.prometheus.families import Family, counter, gauge
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.history.manifest import Manifest
from finitewatch.history.tables import Table
from finitewatch.protocol.limits import DEFAULT_HTTP

_DENIALS = ("key", "handshake", "token", "connections", "endless_message", "idle_http")


class Health(Collector):
    """Counters that reset when the process restarts. Only one thread writes each of them."""

    def __init__(self) -> None:
        self.backlogs: list[Backlog] = []
        self.connections: Connections | None = None
        self.workers: int | None = None  # of a daemon with local journals
        self.denials = Counter(dict.fromkeys(_DENIALS, 0))
        self.reloads = Counter(dict.fromkeys(("applied", "failed"), 0))
        self.last_reload_worked = True
        self.suppressed_lines: Callable[[], int] = int
        self.page_url: Callable[[], str] = lambda: f"http://{DEFAULT_HTTP}"
        self._version = version("finitewatch")

    def collect(self) -> Iterator[Family]:
        yield gauge("build_info", "The daemon's version.", ["version"], [[self._version, 1]])
        yield gauge("page_info", "Where people reach the page.", ["url"], [[self.page_url(), 1]])
        worked = [[int(self.last_reload_worked)]]
        yield gauge("config_last_reload_successful", "0 if the last reload failed.", [], worked)
        for name, text, label, counts in (
            (
                "denied_requests",
                "Clients that were kept out or disconnected.",
                "reason",
                self.denials,
            ),
            ("config_reloads", "Reloads on SIGHUP.", "outcome", self.reloads),
        ):
            yield counter(name, text, [label], list(counts.items()))
        suppressed = [[self.suppressed_lines()]]
        yield counter("suppressed_log_lines", "Lines over the log's rate.", [], suppressed)
        if self.workers:
            yield gauge("workers", "Processes that run the stages.", [], [[self.workers]])
        if connections := self.connections:
            yield gauge("connections", "Senders that are connected.", [], [[connections.count]])
            capacity = [[connections.capacity]]
            yield gauge("max_connections", "What the limit on open files allows.", [], capacity)
        if self.backlogs:
            waiting = [[sum(each.waiting_bytes for each in self.backlogs)]]
            deferred = [[sum(each.deferred for each in self.backlogs)]]
            yield gauge("waiting_bytes", "Messages that wait for their turn.", [], waiting)
            yield counter("deferred_messages", "Messages that found no room.", [], deferred)


def readiness(why_not: str | None) -> Family:
    return gauge("ready", "1 while the daemon takes records.", [], [[int(why_not is None)]])


def storage_series(snapshots: SnapshotHolder, manifest: Manifest) -> Iterator[Family]:
    journal = snapshots.journal
    lag = max(0, journal.bytes_between(snapshots.position, journal.end))
    processed, committed = snapshots.preview.at_ns / 1e9, snapshots.committed_ns / 1e9
    yield readiness(snapshots.why_not_ready)
    for name, text, value in (
        ("journal_bytes", "Size of the journal on disk.", journal.size_bytes),
        ("journal_lag_bytes", "Journal not yet processed.", lag),
        ("journal_torn_bytes", "Unfinished entry cut off at start.", journal.torn_bytes),
        ("disk_free_bytes", "Room on the data folder's file system.", journal.free_bytes),
        ("processed_timestamp_seconds", "Arrival of the last entry processed.", processed),
        ("commit_timestamp_seconds", "Arrival of the last entry committed.", committed),
    ):
        yield gauge(name, text, [], [[value]])
    failures = list(snapshots.write_failures.items())
    yield counter("write_failures", "Files that could not be written.", ["file"], failures)
    by_table = {table.value: [f for f in manifest.files if f.table is table] for table in Table}
    for what, measure in (
        ("files", lambda _: 1),
        ("rows", lambda f: f.rows),
        ("bytes", lambda f: f.bytes),
    ):
        totals = [(table, sum(map(measure, files))) for table, files in by_table.items()]
        yield gauge(f"history_{what}", f"Committed {what} of history.", ["table"], totals)
    yield counter(
        "history_expired_rows",
        "Rows that retention has removed.",
        ["table"],
        [(table, manifest.expired_rows.get(table, 0)) for table in by_table],
    )
