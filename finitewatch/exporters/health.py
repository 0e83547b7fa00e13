"""The series of the daemon's own working: journal, commits, history, access and reloads."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from finitewatch.collector.backlog import Backlog
from finitewatch.exporters.board import Board
from finitewatch.exporters.families import counter, gauge
from finitewatch.history.store import Store
from finitewatch.history.tables import Table


class Health:
    """Counts that start again with the process. Each has one thread that writes it."""

    def __init__(self, store: Store, backlog: Backlog) -> None:
        self.store, self._backlog = store, backlog
        self.denials = Counter(dict.fromkeys(("key", "handshake", "token"), 0))
        self.reloads = Counter(dict.fromkeys(("applied", "failed"), 0))
        self.last_reload_worked = True
        self.suppressed_lines: Callable[[], int] = int

    def series(self, board: Board) -> Iterator[Metric]:
        journal, backlog, manifest = board.journal, self._backlog, self.store.manifest
        lag = max(0, journal.end - board.position)
        for name, text, value in (
            ("ready", "1 while the daemon takes records.", int(board.why_not_ready is None)),
            ("journal_bytes", "Size of the journal on disk.", journal.size_bytes),
            ("journal_lag_bytes", "Journal not yet processed.", lag),
            ("journal_torn_bytes", "Unfinished entry cut off at start.", journal.torn_bytes),
            ("disk_free_bytes", "Room on the data folder's file system.", journal.free_bytes),
            (
                "waiting_bytes",
                "Messages that wait, unanswered, for their turn.",
                backlog.waiting_bytes,
            ),
            (
                "processed_timestamp_seconds",
                "Arrival of the last entry processed.",
                board.snapshot.at_ns / 1e9,
            ),
            (
                "commit_timestamp_seconds",
                "Arrival of the last entry committed.",
                board.committed_ns / 1e9,
            ),
            (
                "config_last_reload_successful",
                "0 if the last reload failed.",
                int(self.last_reload_worked),
            ),
        ):
            yield gauge(name, text, [], [[value]])
        for name, text, label, counts in (
            ("write_failures", "Files that could not be written.", "file", board.write_failures),
            ("denied_requests", "Strangers that were kept out.", "reason", self.denials),
            ("config_reloads", "Reloads on SIGHUP.", "outcome", self.reloads),
        ):
            yield counter(name, text, [label], list(counts.items()))
        yield counter(
            "deferred_messages",
            "Messages left unanswered for lack of room.",
            [],
            [[backlog.turned_away]],
        )
        yield counter(
            "suppressed_log_lines", "Lines over the log's rate.", [], [[self.suppressed_lines()]]
        )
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
