"""Sends a capture's batches one at a time, each until the daemon has answered it.

A client chooses its own sender id and batches. Here both are the caller's, so a delivery that is
made again, by a later process too, counts once.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import zmq

from finitewatch.agent.client.connection import Connection
from finitewatch.files.importer.spool import Spooled
from finitewatch.files.readers.files import Progress
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.keys import KEY_FILE, SERVER_KEY_FILE, KeyFileError, read_client_keys
from finitewatch.protocol.messages import Envelope, MessageType, Reply
from finitewatch.protocol.record_types import KERNELS, RecordType
from finitewatch.protocol.refusals import Reason

_POLL_MS = 100
_FIRST_RESEND_SECONDS, _LAST_RESEND_SECONDS = 2.0, 15.0
_GOODBYE_SECONDS = 2.0


class UnansweredError(Exception):
    """The caller's patience ran out."""


class DeniedError(Exception):
    """The daemon does not let this sender in."""


class RefusalError(Exception):
    """The daemon will never take this batch."""


class Delivery:
    def __init__(self, endpoint: str, spooled: Spooled, sender: str) -> None:
        self.acknowledged = 0
        self._spooled, self._sender, self._seq = spooled, sender, 0
        try:
            keys = read_client_keys(os.environ.get(KEY_FILE), os.environ.get(SERVER_KEY_FILE))
            self._connection = Connection(endpoint, keys, queued=1)
        except (zmq.ZMQError, KeyFileError) as error:
            raise FieldError(f"cannot connect to {endpoint}: {error}") from None
        self._socket = self._connection.socket

    def send(self, goes_on: Callable[[float], bool], progress: Progress | None = None) -> None:
        """`goes_on` is asked, with the seconds since the last answer, whether to keep waiting."""
        self._exchange(MessageType.HELLO, goes_on)
        for batch, rows in self._spooled:
            self._exchange(KERNELS, goes_on, rows, batch)
            self.acknowledged += rows
            if progress:
                progress(len(batch))

    def say_goodbye(self) -> None:
        """The daemon forgets what it has seen of a sender an hour after this."""
        with suppress(UnansweredError, DeniedError, RefusalError):
            self._exchange(MessageType.GOODBYE, lambda waited: waited < _GOODBYE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close(0)

    def _exchange(
        self,
        kind: MessageType | RecordType,
        goes_on: Callable[[float], bool],
        rows: int = 0,
        *batch: bytes,
    ) -> None:
        envelope = Envelope(kind, self._sender, self._seq, self._seq, rows)
        frames = [envelope.encode(), self._spooled.source.encode(), *batch]
        due_at = began_at = time.monotonic()
        patience = _FIRST_RESEND_SECONDS
        while (reply := self._reply()) is None:
            if self._connection.look():
                due_at = began_at
            if self._connection.denial:
                raise DeniedError(self._connection.denial)
            if not goes_on(time.monotonic() - began_at):
                raise UnansweredError
            if time.monotonic() < due_at:
                self._socket.poll(_POLL_MS)
            elif self._socket.poll(_POLL_MS, zmq.POLLOUT):
                with suppress(zmq.Again):
                    self._socket.send_multipart(frames, zmq.NOBLOCK)
                    due_at = time.monotonic() + patience
                    patience = min(2 * patience, _LAST_RESEND_SECONDS)
        self._seq += 1
        if reply.reason == Reason.TOO_MANY_JOBS:
            raise DeniedError(reply.detail)
        if reply.reason is not None:
            raise RefusalError(reply.detail)

    def _reply(self) -> Reply | None:
        while self._socket.poll(0):
            with suppress(FieldError):
                reply = Reply.decode(self._socket.recv_multipart()[0])
                if reply.seq == self._seq:
                    return reply
        return None
