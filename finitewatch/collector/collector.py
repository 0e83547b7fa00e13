"""Moves messages from the socket to the journal, and answers each only after the sync."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

import zmq

from finitewatch.collector.admission import Admission, admit
from finitewatch.collector.backlog import Backlog, Message
from finitewatch.collector.listener import Listener
from finitewatch.journal.entry import (
    Entry,
    EntryKind,
    JournalError,
    JournalWriter,
    PartlyWrittenError,
)
from finitewatch.protocol.batch_checks import BatchChecker
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.limits import MAX_BATCH_BYTES, MAX_JSON_BYTES
from finitewatch.protocol.source import decode_source

_log = logging.getLogger(__name__)

_TICK_NS = 1_000_000_000
_POLL_MS, _BUSY_POLL_MS = 100, 10
_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.005  # the least time between syncs, so that a slow stream shares them too
# One sync serves all the messages that were waiting, up to these limits.
_GROUP_MESSAGES = 1024
_GROUP_BYTES = 16 << 20
_REFUSAL_LOG_NS = 60_000_000_000


class Stages(Protocol):
    """The collector's view of the stages that read the journal."""

    @property
    def position(self) -> int: ...

    def has_room_for(self, job_id: str) -> bool: ...


class Collector:
    def __init__(
        self,
        listener: Listener,
        backlog: Backlog,
        journal: JournalWriter,
        stages: Stages,
        clock_ns: Callable[[], int],
    ) -> None:
        self._listener, self._backlog, self._journal, self._stages = (
            listener,
            backlog,
            journal,
            stages,
        )
        self._clock_ns = clock_ns
        self._checker = BatchChecker()
        self._logged_ns: dict[str, int] = {}
        self.alive_at = time.monotonic()

    def run(self, stop: threading.Event) -> None:
        written_ns, group = 0, list[tuple[bytes, Admission]]()
        while not stop.is_set():
            waiting_ms = 0 if group else _BUSY_POLL_MS
            self._receive(waiting_ms if self._backlog.waiting_bytes else _POLL_MS)
            group, now_ns = self._admit(), self._clock_ns()
            entries = [admission.entry for _, admission in group]
            if not entries and abs(now_ns - written_ns) < _TICK_NS:
                continue
            try:
                if not self._append(entries or [Entry(EntryKind.TICK, now_ns)], stop):
                    return
            except PartlyWrittenError as error:  # their senders will resend them
                group = [each for index, each in enumerate(group) if index not in error.failed]
            written_ns = now_ns
            self._backlog.written(self._journal.end, time.monotonic())
            for peer, admission in group:
                self._listener.reply(peer, admission.reply.encode())
                self._log_refusal(admission)
            if not self._backlog.waiting_bytes:
                time.sleep(max(0.0, self.alive_at + _GATHER_SECONDS - time.monotonic()))

    def _receive(self, milliseconds: int) -> None:
        self.alive_at, size = time.monotonic(), 0
        self._listener.wait(milliseconds)
        for _ in range(_GROUP_MESSAGES):
            if size >= _GROUP_BYTES or (received := self._listener.receive()) is None:
                return
            peer, frames = received
            size += sum(map(len, frames))
            if frames:
                message = _message(peer, frames)
                self._backlog.offer(_job_of(message), message)

    def _admit(self) -> list[tuple[bytes, Admission]]:
        group, size, stages = [], 0, self._stages
        for message in self._backlog.take(stages.position, self._journal.end, time.monotonic()):
            admission = admit(
                message.frames,
                self._clock_ns(),
                self._checker,
                message.oversize,
                stages.has_room_for,
            )
            group.append((message.peer, admission))
            size += sum(map(len, message.frames))
            if len(group) >= _GROUP_MESSAGES or size >= _GROUP_BYTES:
                break
        return group

    def _append(self, entries: list[Entry], stop: threading.Event) -> bool:
        """Retries until stopped. Nothing is acknowledged meanwhile, so senders keep batches."""
        failed = False
        while not (failed and stop.is_set()):
            try:
                self._journal.append(entries)
            except PartlyWrittenError:
                raise
            except JournalError as error:
                if not failed:
                    _log.error("%s; acknowledging nothing until that clears", error)
                failed, retry_at = True, time.monotonic() + _RETRY_SECONDS
                while time.monotonic() < retry_at and not stop.is_set():
                    self._receive(_POLL_MS)  # or ZeroMQ's queues would grow for each connection
            else:
                if failed:
                    _log.info("the journal takes entries again")
                return True
        return False

    def _log_refusal(self, admission: Admission) -> None:
        reason, at_ns = admission.reply.reason, admission.entry.at_ns
        if reason is None or abs(at_ns - self._logged_ns.get(reason, 0)) < _REFUSAL_LOG_NS:
            return
        self._logged_ns[reason] = at_ns
        sender = f"job {admission.source.job_id!r}" if admission.source else "an unknown sender"
        _log.warning("refused a message from %s (%s): %s", sender, reason, admission.reply.detail)


def _message(peer: bytes, frames: list[zmq.Frame]) -> Message:
    """Copies a JSON frame up to one byte past its limit, and a batch only if within its limit."""
    kept = [bytes(frame.buffer[: MAX_JSON_BYTES + 1]) for frame in frames[:2]]
    if len(frames) == 3 and len(frames[2]) <= MAX_BATCH_BYTES:
        return Message(peer, [*kept, frames[2].bytes])
    return Message(peer, kept + [b""] * len(frames[2:]), len(frames[2]) if frames[2:] else 0)


def _job_of(message: Message) -> str:
    try:
        return decode_source(message.frames[1]).job_id
    except (FieldError, IndexError):
        return ""  # no job has an empty id
