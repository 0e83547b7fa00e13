"""The sending side of the protocol: numbers messages, and resends each until it is answered.

The client's background thread and the file importer both send through a `Link`. Each decides for
itself what to send, and how many messages may be unanswered. A link is not thread-safe.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq

from finitewatch.agent.client.connection import Connection
from finitewatch.agent.client.pieces import Piece, join
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.limits import MAX_WINDOW
from finitewatch.protocol.messages import Envelope, MessageType, Reply
from finitewatch.protocol.record_types import RecordType


@dataclass(slots=True)
class InFlight:
    type: MessageType | RecordType
    pieces: Sequence[Piece]
    exit_code: int | None
    error: str | None
    resend_seconds: float
    due_at: float = -math.inf
    # The envelope's `dropped` in the first transmission. A reply may answer any transmission, so
    # it confirms only this count.
    first_dropped: int | None = None


class Link:
    def __init__(
        self,
        connection: Connection,
        source: bytes,
        sender_id: str,
        resend_seconds: tuple[float, float],
        count_dropped: Callable[[], int] = lambda: 0,
    ) -> None:
        """The wait before a resend doubles from the first of `resend_seconds` up to the second."""
        self.connection, self._socket = connection, connection.socket
        self._source, self._sender_id, self._count_dropped = source, sender_id, count_dropped
        self._min_resend_seconds, self._max_resend_seconds = resend_seconds
        self.in_flight: dict[int, InFlight] = {}  # by seq, oldest first
        self.sent_at = time.monotonic()
        self._next_seq = 0
        self._is_socket_full = False
        self.poller = zmq.Poller()
        self.poller.register(connection.monitor, zmq.POLLIN)

    @property
    def is_writable(self) -> bool:
        """Whether a new message would leave at once, and fit in the daemon's window of seqs."""
        has_room = self._next_seq - self._floor < MAX_WINDOW - 1
        return self.connection.is_up and not self._is_socket_full and has_room

    def send(
        self,
        kind: MessageType | RecordType,
        pieces: Sequence[Piece] = (),
        exit_code: int | None = None,
        error: str | None = None,
    ) -> None:
        """Never blocks. If the message cannot leave at once, a later `exchange` transmits it."""
        seq, self._next_seq = self._next_seq, self._next_seq + 1
        self.in_flight[seq] = InFlight(kind, pieces, exit_code, error, self._min_resend_seconds)
        if self.connection.is_up:
            self._transmit(seq, self.in_flight[seq])

    def wait(self, seconds: float) -> None:
        """Returns early if `exchange` has work to do."""
        events = zmq.POLLIN | (zmq.POLLOUT if self._is_socket_full else 0)
        self.poller.register(self._socket, events)
        self.poller.poll(math.ceil(max(0.0, seconds) * 1000))

    def exchange(self) -> list[tuple[InFlight, Reply]]:
        """Transmits the messages that are due, and returns the newly answered. Never blocks."""
        if self.connection.poll_monitor():
            for message in self.in_flight.values():
                message.due_at, message.resend_seconds = -math.inf, self._min_resend_seconds
        answered = self._read_replies()
        self._is_socket_full, now = False, time.monotonic()
        for seq, message in self.in_flight.items() if self.connection.is_up else ():
            if message.due_at <= now and not self._is_socket_full:
                self._transmit(seq, message)
        return answered

    @property
    def _floor(self) -> int:
        return next(iter(self.in_flight), self._next_seq)

    def _transmit(self, seq: int, message: InFlight) -> None:
        self._is_socket_full = not self._socket.poll(0, zmq.POLLOUT)
        if self._is_socket_full:
            return
        rows, dropped = sum(piece.rows for piece in message.pieces), self._count_dropped()
        envelope = Envelope(
            *(message.type, self._sender_id, seq, self._floor, rows, dropped),
            *(message.exit_code, message.error),
        )
        batch = [join(message.pieces)] if message.pieces else []
        try:
            self._socket.send_multipart([envelope.encode(), self._source, *batch], zmq.NOBLOCK)
        except zmq.Again:
            self._is_socket_full = True
            return
        self.sent_at = time.monotonic()
        message.due_at = self.sent_at + message.resend_seconds
        message.resend_seconds = min(2 * message.resend_seconds, self._max_resend_seconds)
        if message.first_dropped is None:
            message.first_dropped = dropped

    def _read_replies(self) -> list[tuple[InFlight, Reply]]:
        answered = []
        while self._socket.poll(0):
            try:
                reply = Reply.decode(self._socket.recv_multipart(zmq.NOBLOCK)[0])
            except (FieldError, zmq.Again):
                continue
            if reply.seq is not None and (message := self.in_flight.pop(reply.seq, None)):
                answered.append((message, reply))
        return answered
