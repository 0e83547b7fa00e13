"""The ROUTER socket. No message is answered before the journal has synced it."""

import logging
import threading
from collections.abc import Callable

import zmq

from finitewatch.collector.admission import Admission, admit
from finitewatch.collector.batch_checks import BatchChecker
from finitewatch.journal.entry import Entry, EntryKind, JournalError, JournalWriter
from finitewatch.wire.limits import MAX_FRAME_BYTES

_log = logging.getLogger(__name__)

_TICK_NS = 1_000_000_000
_POLL_MS = 100
_RETRY_SECONDS = 0.5
# One sync serves all the messages that were waiting, up to these limits.
_GROUP_MESSAGES = 1024
_GROUP_BYTES = 16 << 20
_QUEUED_PER_SENDER = 16
_REFUSAL_LOG_NS = 60_000_000_000


class Collector:
    def __init__(self, endpoint: str, journal: JournalWriter, clock_ns: Callable[[], int]) -> None:
        self._journal = journal
        self._clock_ns = clock_ns
        self._checker = BatchChecker()
        self._logged_ns: dict[str, int] = {}
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.rcvhwm = _QUEUED_PER_SENDER
        self._socket.backlog = 4096
        self._socket.tcp_keepalive = 1  # or the connections of crashed nodes stay for ever
        self._socket.ipv6 = "[" in endpoint
        self._socket.linger = 500
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError:
            self.close()
            raise
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def run(self, stop: threading.Event) -> None:
        written_ns = 0
        while not stop.is_set():
            self._socket.poll(_POLL_MS)
            group = self._receive()
            now_ns = self._clock_ns()
            entries = [admission.entry for _, admission in group]
            if not entries and abs(now_ns - written_ns) < _TICK_NS:
                continue
            if not self._append(entries or [Entry(EntryKind.TICK, now_ns)], stop):
                return
            written_ns = now_ns
            for peer, admission in group:
                self._socket.send_multipart([peer, admission.reply.encode()])
                self._log_refusal(admission)

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def _receive(self) -> list[tuple[bytes, Admission]]:
        group: list[tuple[bytes, Admission]] = []
        size = 0
        while len(group) < _GROUP_MESSAGES and size < _GROUP_BYTES:
            try:
                peer, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            size += sum(map(len, frames))
            group.append((peer, admit(frames, self._clock_ns(), self._checker)))
        return group

    def _append(self, entries: list[Entry], stop: threading.Event) -> bool:
        """While this waits nothing is read or acknowledged, so senders keep their batches."""
        failed = False
        while True:
            try:
                self._journal.append(entries)
            except JournalError as error:
                if not failed:
                    _log.error("%s; acknowledging nothing until that clears", error)
                failed = True
                if stop.wait(_RETRY_SECONDS):
                    return False
            else:
                if failed:
                    _log.info("the journal takes entries again")
                return True

    def _log_refusal(self, admission: Admission) -> None:
        reason, at_ns = admission.reply.reason, admission.entry.at_ns
        if reason is None or abs(at_ns - self._logged_ns.get(reason, 0)) < _REFUSAL_LOG_NS:
            return
        self._logged_ns[reason] = at_ns
        sender = f"job {admission.source.job_id!r}" if admission.source else "an unknown sender"
        _log.warning("refused a message from %s (%s): %s", sender, reason, admission.reply.detail)
