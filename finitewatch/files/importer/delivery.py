"""Sends a capture's batches to the daemon, one at a time.

The caller chooses the sender id, and a capture always gives the same batches. A repeated delivery
therefore has the same sequence numbers, even from a later process, and the daemon counts it once.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import zmq

from finitewatch.agent.client.connection import Connection
from finitewatch.agent.client.link import Link
from finitewatch.agent.client.pieces import Piece
from finitewatch.files.importer.spool import Spooled
from finitewatch.files.readers.files import Progress
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.keys import KEY_FILE, SERVER_KEY_FILE, KeyFileError, read_client_keys
from finitewatch.protocol.messages import MessageType
from finitewatch.protocol.record_types import KERNELS, RecordType
from finitewatch.protocol.refusals import Reason

# Takes the seconds for which a message has had no answer. Returns whether to wait longer.
KeepWaiting = Callable[[float], bool]

_POLL_SECONDS = 0.1
_RESEND_SECONDS = (2.0, 15.0)
_GOODBYE_SECONDS = 2.0


class UnansweredError(Exception):
    """The caller stopped waiting for the daemon's answer."""


class DeniedError(Exception):
    """The daemon does not let this sender in."""


class RefusalError(Exception):
    """The daemon will never take this batch."""


class Delivery:
    def __init__(self, endpoint: str, spooled: Spooled, sender_id: str) -> None:
        self.acknowledged = 0
        self._spooled = spooled
        try:
            keys = read_client_keys(os.environ.get(KEY_FILE), os.environ.get(SERVER_KEY_FILE))
            connection = Connection(endpoint, keys, queued=1)
        except (zmq.ZMQError, KeyFileError) as error:
            raise FieldError(f"cannot connect to {endpoint}: {error}") from None
        self._link = Link(connection, spooled.source.encode(), sender_id, _RESEND_SECONDS)

    def send(self, keep_waiting: KeepWaiting, progress: Progress | None = None) -> None:
        self._send_and_wait(MessageType.HELLO, keep_waiting)
        for batch, rows in self._spooled:
            self._send_and_wait(KERNELS, keep_waiting, Piece(batch, rows, KERNELS))
            self.acknowledged += rows
            if progress:
                progress(len(batch))

    def say_goodbye(self) -> None:
        """The daemon forgets a sender's sequence numbers an hour after its goodbye."""
        with suppress(UnansweredError, DeniedError, RefusalError):
            self._send_and_wait(MessageType.GOODBYE, lambda waited: waited < _GOODBYE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._link.connection.close(0)

    def _send_and_wait(
        self, kind: MessageType | RecordType, keep_waiting: KeepWaiting, *pieces: Piece
    ) -> None:
        link, started_at = self._link, time.monotonic()
        link.send(kind, pieces)
        while link.in_flight:
            if link.connection.denial:
                raise DeniedError(link.connection.denial)
            if not keep_waiting(time.monotonic() - started_at):
                raise UnansweredError
            link.wait(_POLL_SECONDS)
            for _, reply in link.exchange():
                if reply.reason == Reason.TOO_MANY_JOBS:
                    raise DeniedError(reply.detail)
                if reply.reason is not None:
                    raise RefusalError(reply.detail)
