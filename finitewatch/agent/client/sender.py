"""One process's queue and background thread. A forked child gets a new one."""

import contextlib
import logging
import math
import socket
import threading
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import zmq

from finitewatch.agent.client import tensor_rows
from finitewatch.agent.client.connection import Connection
from finitewatch.agent.client.device_timers import DeviceTimers
from finitewatch.agent.client.launches import Launches
from finitewatch.agent.client.link import Link
from finitewatch.agent.client.observations import Observations
from finitewatch.agent.client.outbox import LINGER_SECONDS, Outbox, Stats
from finitewatch.agent.client.pieces import make_piece
from finitewatch.agent.client.tables import to_table
from finitewatch.protocol.keys import KeyFileError, read_client_keys
from finitewatch.protocol.limits import HEARTBEAT_SECONDS
from finitewatch.protocol.messages import MessageType
from finitewatch.protocol.record_types import KERNELS, TENSORS, RecordType

_log = logging.getLogger("finitewatch")

# The most unanswered messages. The window is small so that an urgent piece waits behind few others.
_WINDOW, _URGENT_WINDOW = 8, 16
_RESEND_SECONDS = (3.0, 60.0)
_SOCKET_LINGER_SECONDS = 0.1
_GRACE_SECONDS = 0.2  # how long `close` waits for the thread beyond `close_timeout`


@dataclass(frozen=True, slots=True)
class Options:
    endpoint: str
    source: bytes
    block: bool
    buffer_bytes: int
    close_timeout: float
    key_files: tuple[str | Path | None, str | Path | None]
    # Whether the thread wakes ten times a second to look for timed launches, which are added
    # without waking it. Each waking takes the GIL, and a core, from the job.
    polls: bool


class Sender:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._outbox = Outbox(options.buffer_bytes, self._wake)
        self.launches = Launches(self._make_room, self._hurry_launches)
        self.device_timers = DeviceTimers(self.launches, self._outbox.drop)
        self.tensor_rows = tensor_rows.TensorRows(self._make_room, self._hurry_tensor_rows)
        self.observations = Observations(self.tensor_rows, self._outbox.drop)
        self.exit_code: int | None = None
        self.error: str | None = None
        self._has_finished = False
        self._denial: str | None = None
        self._launches_due_at = self._tensor_rows_due_at = 0.0
        self._closing_since: float | None = None
        self._refused_at_last_flush = 0
        self._thread = threading.Thread(target=self._run, name="finitewatch", daemon=True)
        self._woken = True  # so that `_wake` does nothing until the thread is running
        # Arrow imports pandas, under a lock, at its first conversion. If that happened on the
        # background thread, a child forked meanwhile would inherit the held lock and hang.
        make_piece(to_table({"kernel": [""], "warm": [0.0]}))
        try:
            self._wake_writer, self._wake_reader = socket.socketpair()
            self._wake_writer.setblocking(False)
            self._wake_reader.setblocking(False)
            self._thread.start()
        except (OSError, RuntimeError) as error:
            self._has_finished = True
            self._give_up(error)

    def send(self, table: pa.Table, kind: RecordType = KERNELS) -> bool:
        is_complete = self._outbox.put(table, kind, wait=self._options.block)
        if not self._options.polls:
            self._wake()
        return is_complete

    def count_dropped(self, records: int, why: str) -> None:
        self._outbox.drop(records, why)
        self._wake()

    def stats(self) -> Stats:
        if self._outbox.is_closed:
            self._queue_waiting(force=False)  # counts the waiting records as dropped
        with self._outbox.changed:
            kernels = len(self.launches) + len(self.device_timers)
            stats = self._outbox.stats(kernels + len(self.tensor_rows) + len(self.observations))
        return replace(stats, denial=self._denial)

    def flush(self, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        is_collected = self.device_timers.wait(deadline) & self.observations.wait(deadline)
        self._queue_waiting(force=True)
        left = None if deadline == math.inf else max(0.0, deadline - time.monotonic())
        if not (self._outbox.wait_settled(left) and is_collected):
            return False
        before, self._refused_at_last_flush = self._refused_at_last_flush, self.stats().refused
        return before == self._refused_at_last_flush

    def begin_close(self) -> None:
        if self._closing_since is not None:
            return
        started = time.monotonic()
        for on_device in (self.device_timers, self.observations):
            on_device.wait(started + self._options.close_timeout / 2)
            on_device.abandon()
        self._queue_waiting(force=True)
        self._closing_since = started
        self._outbox.hurry()

    def finish_close(self) -> None:
        # `Thread.join` could deadlock: the caller may be a signal handler that interrupted code
        # holding the lock. Waiting on the condition releases the lock.
        with self._outbox.changed:
            while not self._has_finished and (left := self._time_left() + _GRACE_SECONDS) > 0:
                self._outbox.changed.wait(left)
        self._outbox.close()
        stats = self.stats()
        if stats.dropped or stats.pending:
            _log.warning(
                "finitewatch: %s acknowledged %d records; %d were dropped and %d are unconfirmed",
                self._options.endpoint,
                stats.acknowledged,
                stats.dropped,
                stats.pending,
            )

    def _time_left(self) -> float:
        if self._closing_since is None:
            return math.inf
        since = self._closing_since
        if self._options.block:  # a blocking client restarts its timeout at each answer
            since = max(since, self._outbox.answered_at)
        return since + self._options.close_timeout - time.monotonic()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with contextlib.suppress(OSError):
                self._wake_writer.send(b"!", getattr(socket, "MSG_NOSIGNAL", 0))

    def _hurry_launches(self) -> None:
        self._launches_due_at = 0.0
        self._wake()

    def _hurry_tensor_rows(self, due_at: float) -> None:
        self._tensor_rows_due_at = min(self._tensor_rows_due_at, due_at)
        self._wake()

    def _make_room(self) -> None:
        """Runs in the job's thread when records come faster than the background thread queues."""
        while self._options.block and self._outbox.is_half_full and not self._outbox.is_closed:
            self._outbox.hurry()
            time.sleep(0.005)
        self._queue_waiting(force=self._options.block)

    def _queue_waiting(self, *, force: bool, tensors: bool = True) -> None:
        # `force` exceeds the budget by at most one list of launches, and only once per flush.
        force = force and (self._options.block or not self._outbox.is_half_full)
        with self._outbox.changed:
            for table in self.launches.take_tables():
                self._outbox.put(table, force=force)
            for table in self.tensor_rows.take_tables() if tensors else ():
                self._outbox.put(table, TENSORS, force=force)

    def _run(self) -> None:
        try:
            link = self._connect()
            try:
                self._deliver(link)
                self._say_goodbye(link)
            finally:
                link.connection.close(_SOCKET_LINGER_SECONDS)
        except Exception as error:
            self._give_up(error)
        finally:
            self._woken = True
            self._wake_writer.close()
            self._wake_reader.close()
            with self._outbox.changed:
                self._has_finished = True
                self._outbox.changed.notify_all()

    def _connect(self) -> Link:
        options, outbox = self._options, self._outbox
        keys = read_client_keys(*options.key_files)
        connection = Connection(options.endpoint, keys, _URGENT_WINDOW)
        link = Link(
            connection, options.source, uuid.uuid4().hex, _RESEND_SECONDS, lambda: outbox.dropped
        )
        link.poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        link.send(MessageType.HELLO)
        return link

    def _exchange(self, link: Link) -> None:
        outbox = self._outbox
        for message, reply in link.exchange():
            outbox.settle(message.pieces, reply, message.first_dropped or 0)
        while link.is_writable and len(link.in_flight) < _URGENT_WINDOW:
            if not (pieces := outbox.take(urgent_only=len(link.in_flight) >= _WINDOW)):
                break
            link.send(pieces[0].type, pieces)
        if link.is_writable and not link.in_flight:
            has_new_drops = outbox.dropped > outbox.reported_dropped
            if has_new_drops or time.monotonic() - link.sent_at >= HEARTBEAT_SECONDS:
                link.send(MessageType.HEARTBEAT)

    def _deliver(self, link: Link) -> None:
        while True:
            self._clear_wake()
            now = time.monotonic()
            must_wait = self._options.block and self._outbox.is_half_full
            tensors = now >= self._tensor_rows_due_at
            if (tensors or now >= self._launches_due_at) and not must_wait:
                self._launches_due_at = now + LINGER_SECONDS
                if tensors:
                    self._tensor_rows_due_at = now + tensor_rows.LINGER_SECONDS
                self._queue_waiting(force=self._options.block, tensors=tensors)
            self._exchange(link)
            if link.connection.denial not in (self._denial, None):
                _log.warning("finitewatch: %s", link.connection.denial)
            self._denial = link.connection.denial
            if self._closing_since is not None and (
                self._outbox.is_empty or self._time_left() <= 0
            ):
                return
            is_idle = not self._options.polls and self._outbox.is_empty
            pause = self._tensor_rows_due_at - now if is_idle else LINGER_SECONDS
            link.wait(min(pause, self._time_left()))

    def _say_goodbye(self, link: Link) -> None:
        self._outbox.close()
        link.send(MessageType.GOODBYE, exit_code=self.exit_code, error=self.error)
        while link.in_flight and self._time_left() > 0:
            self._clear_wake()
            link.wait(min(LINGER_SECONDS, self._time_left()))
            self._exchange(link)

    def _clear_wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_reader.recv(4096)
        self._woken = False

    def _give_up(self, error: Exception) -> None:
        """Logs the error and drops all records, so that the job itself does not fail."""
        if isinstance(error, KeyFileError):
            self._denial = str(error)
        _log.error(
            "finitewatch cannot send to %s: %s", self._options.endpoint, self._denial or repr(error)
        )
        self._outbox.close()
