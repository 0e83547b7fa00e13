"""The sending side of the protocol: numbers messages, and resends each until it is answered.

Only the client's background thread touches this.
"""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import zmq

from finitewatch.agent.client.connection import Connection
from finitewatch.agent.client.outbox import Outbox
from finitewatch.agent.client.pieces import Piece, join
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.keys import ClientKeys
from finitewatch.protocol.limits import HEARTBEAT_SECONDS, MAX_WINDOW
from finitewatch.protocol.messages import Envelope, MessageType, Reply
from finitewatch.protocol.record_types import RecordType

# Few enough in flight that an urgent piece has little to wait behind.
_WINDOW = 8
_URGENT_WINDOW = 16
_FIRST_RESEND_SECONDS = 3.0
_LAST_RESEND_SECONDS = 60.0


@dataclass(slots=True)
class _Flight:
    type: MessageType | RecordType
    pieces: Sequence[Piece] = ()
    due_at: float = -math.inf
    patience: float = _FIRST_RESEND_SECONDS
    first_dropped: int | None = None  # the count of drops that every copy of it has reported


class Link:
    def __init__(
        self,
        endpoint: str,
        keys: ClientKeys | None,
        source: bytes,
        outbox: Outbox,
        wake_descriptor: int,
    ) -> None:
        self._source = source
        self._outbox = outbox
        self._sender = uuid.uuid4().hex
        self._flights = {0: _Flight(MessageType.HELLO)}  # by seq, oldest first
        self._next_seq = 1
        self.exit_code: int | None = None
        self._sent_at = time.monotonic()
        self._blocked = False
        self.connection = Connection(endpoint, keys, _URGENT_WINDOW)
        self._socket = self.connection.socket
        self._poller = zmq.Poller()
        self._poller.register(self.connection.monitor, zmq.POLLIN)
        self._poller.register(wake_descriptor, zmq.POLLIN)

    @property
    def is_idle(self) -> bool:
        return not self._flights

    def wait(self, seconds: float) -> None:
        self._poller.register(self._socket, zmq.POLLIN | (zmq.POLLOUT if self._blocked else 0))
        self._poller.poll(math.ceil(max(0.0, seconds) * 1000))

    def exchange(self) -> None:
        """Take in the replies, and send whatever is due. Never blocks."""
        if self.connection.look():
            for flight in self._flights.values():
                flight.due_at, flight.patience = -math.inf, _FIRST_RESEND_SECONDS
        self._read_replies()
        self._blocked = False
        if not self.connection.is_up:
            return
        now = time.monotonic()
        for seq, flight in self._flights.items():
            if flight.due_at <= now and not self._transmit(seq, flight):
                return
        while len(self._flights) < _URGENT_WINDOW and self._next_seq - self._floor < MAX_WINDOW - 1:
            pieces = self._outbox.take(urgent_only=len(self._flights) >= _WINDOW)
            if not pieces or not self.launch(pieces[0].type, pieces):
                break
        has_news = self._outbox.dropped > self._outbox.reported_dropped
        if self.is_idle and (has_news or now - self._sent_at >= HEARTBEAT_SECONDS):
            self.launch(MessageType.HEARTBEAT)

    def launch(self, kind: MessageType | RecordType, pieces: Sequence[Piece] = ()) -> bool:
        seq, self._next_seq = self._next_seq, self._next_seq + 1
        self._flights[seq] = _Flight(kind, pieces)
        return self.connection.is_up and self._transmit(seq, self._flights[seq])

    def close(self, linger_seconds: float) -> None:
        self.connection.close(linger_seconds)

    @property
    def _floor(self) -> int:
        return next(iter(self._flights), self._next_seq)

    def _transmit(self, seq: int, flight: _Flight) -> bool:
        self._blocked = not self._socket.poll(0, zmq.POLLOUT)
        if self._blocked:
            return False
        rows, dropped = sum(piece.rows for piece in flight.pieces), self._outbox.dropped
        exit_code = self.exit_code if flight.type is MessageType.GOODBYE else None
        envelope = Envelope(flight.type, self._sender, seq, self._floor, rows, dropped, exit_code)
        batch = [join(flight.pieces)] if flight.pieces else []
        try:
            self._socket.send_multipart([envelope.encode(), self._source, *batch], zmq.NOBLOCK)
        except zmq.Again:
            self._blocked = True
            return False
        self._sent_at = time.monotonic()
        flight.due_at = self._sent_at + flight.patience
        flight.patience = min(2 * flight.patience, _LAST_RESEND_SECONDS)
        if flight.first_dropped is None:
            flight.first_dropped = dropped
        return True

    def _read_replies(self) -> None:
        while self._socket.poll(0):
            try:
                reply = Reply.decode(self._socket.recv_multipart(zmq.NOBLOCK)[0])
            except (FieldError, zmq.Again):
                continue
            if reply.seq is not None and (flight := self._flights.pop(reply.seq, None)):
                self._outbox.settle(flight.pieces, reply, flight.first_dropped or 0)
