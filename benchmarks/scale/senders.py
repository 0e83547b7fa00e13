"""Many senders in one thread, each with its own TCP connection.

They speak the protocol with batches that are already encoded, to leave the cores to the daemon.
"""

import contextlib
import resource
import threading
import time
from collections.abc import Iterator, Sequence

import zmq

from benchmarks.scale.load import Batch, check, job_id
from finitewatch.protocol.messages import Envelope, MessageType, Reply
from finitewatch.protocol.record_types import KERNELS, RecordType
from finitewatch.protocol.source import Source

_WINDOW = 8  # the client's
_MOST_IN_FLIGHT = 1000  # of all senders
_RESEND_SECONDS = 10.0
_PATIENCE_SECONDS = 30.0


class Sender:
    def __init__(self, socket: zmq.Socket[bytes], source: Source, name: str) -> None:
        self._socket, self._source, self._name = socket, source.encode(), name
        self._seq = 0
        self.flights: dict[int, tuple[float, list[bytes]]] = {}

    def send(self, kind: MessageType | RecordType, body: bytes = b"", rows: int = 0) -> None:
        floor = min(self.flights, default=self._seq)
        envelope = Envelope(kind, self._name, self._seq, floor, rows)
        self._transmit(self._seq, [envelope.encode(), self._source, *([body] if body else [])])
        self._seq += 1

    def listen(self) -> None:
        """Takes the replies that have come, and resends what has waited too long."""
        while self.flights and self._socket.poll(0):
            reply = Reply.decode(self._socket.recv())
            check("a reply's refusal", reply.detail, None)
            assert reply.seq is not None
            self.flights.pop(reply.seq, None)
        for seq, (sent_at, frames) in list(self.flights.items()):
            if time.monotonic() - sent_at > _RESEND_SECONDS:
                self._transmit(seq, frames)

    def _transmit(self, seq: int, frames: list[bytes]) -> None:
        self.flights[seq] = time.monotonic(), frames
        self._socket.send_multipart(frames, copy=False)


@contextlib.contextmanager
def connected(endpoint: str, sources: Sequence[Source]) -> Iterator[list[Sender]]:
    context = zmq.Context()
    context.max_sockets = len(sources) + 16
    try:
        senders = []
        for index, source in enumerate(sources):
            socket = context.socket(zmq.DEALER)
            socket.connect(endpoint)
            senders.append(Sender(socket, source, f"{index:032x}"))
            senders[-1].send(MessageType.HELLO)
        drain(senders)
        yield senders
    finally:
        context.destroy(linger=0)


def allow_many_connections() -> None:
    """For this process and those that it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def standard_sources(count: int) -> list[Source]:
    return [Source(job_id(n), f"node-{n // 8:04}", rank=n // 8) for n in range(count)]


def drain(senders: Sequence[Sender]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for sender in senders:
        while sender.flights:
            check("answered in time", time.monotonic() < deadline, True)
            sender.listen()
            time.sleep(0.001 if sender.flights else 0)


def feed(
    senders: Sequence[Sender],
    batches: Sequence[Batch],
    count: int,
    records_per_second: float = float("inf"),
    stop: threading.Event | None = None,
) -> int:
    """Senders take turns. Returns how many batches were sent, all of them acknowledged."""
    window = max(1, min(_WINDOW, _MOST_IN_FLIGHT // len(senders)))
    started, sent = time.monotonic(), 0
    while sent < count and not (stop and stop.is_set()):
        sender, batch = senders[sent % len(senders)], batches[sent % len(batches)]
        if (early := started + sent * batch.rows / records_per_second - time.monotonic()) > 0:
            time.sleep(early)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        sender.listen()
        while len(sender.flights) >= window:
            check("answered in time", time.monotonic() < deadline, True)
            time.sleep(0.002)
            sender.listen()
        sender.send(KERNELS, batch.body, batch.rows)
        sent += 1
    drain(senders)
    return sent
