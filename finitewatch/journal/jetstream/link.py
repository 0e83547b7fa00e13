"""A NATS connection that runs on its own event loop, with a blocking interface for threads."""

import asyncio
import logging
import ssl
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import nats.errors
from nats.aio.client import Client

from finitewatch.journal.entry import JournalError

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

ANSWER_SECONDS = 2.0
FAILURES = (nats.errors.Error, TimeoutError, OSError)
_CONNECT_SECONDS = 10.0
_CANCEL_SECONDS = 0.1
_PING_SECONDS = 3  # the client leaves a hung server after three of these intervals


class LinkError(JournalError):
    """NATS did not answer, or refused. The request may still have taken effect."""


class LeaseLostError(Exception):
    """Another worker may hold the partition, so this one must not touch its files any more."""


def cause_of(error: BaseException) -> str:
    return str(getattr(error, "description", None) or error or "no answer").removeprefix("nats: ")


async def _within(work: Coroutine[Any, Any, _T], seconds: float) -> _T:
    """`asyncio.wait_for` cancels only once. nats-py can miss that, and then retries for ever."""
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=seconds)
    while task.cancel():
        await asyncio.wait([task], timeout=_CANCEL_SECONDS)
    if task.cancelled():
        raise TimeoutError
    return task.result()


class _Client(Client):
    async def _attempt_reconnect(self) -> None:
        """nats-py first waits for the old connection to drain, which a hung server never does."""
        if writer := getattr(self._transport, "_io_writer", None):
            with suppress(AttributeError):  # asyncio's TLS transport, if it has been closed twice
                writer.transport.abort()
        await super()._attempt_reconnect()


class Link:
    def __init__(
        self,
        servers: Sequence[str],
        *,
        tls: ssl.SSLContext | None = None,
        user: str | None = None,
        password: Callable[[], str] | None = None,
        credentials_file: Path | None = None,
    ) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="nats", daemon=True)
        self._thread.start()
        self.client, self._last_error = _Client(), ""
        self.jetstream = self.client.jetstream(timeout=ANSWER_SECONDS)
        connecting = self.client.connect(
            list(servers),
            name="finitewatch",
            tls=tls,
            user=user,
            password=password if user else None,
            user_credentials=credentials_file and str(credentials_file),
            max_reconnect_attempts=-1,
            reconnect_time_wait=1,
            ping_interval=_PING_SECONDS,
            error_cb=self._on_error,
            reconnected_cb=self._on_reconnect,
        )
        try:
            self.call(connecting, _CONNECT_SECONDS)
        except LinkError as error:
            self.close()
            cause = self._last_error or error
            raise LinkError(f"cannot connect to NATS at {', '.join(servers)}: {cause}") from None

    @property
    def has_old_server(self) -> bool:
        """Whether it may have the bugs in swaps and purges that docs/reference/cluster.md lists."""
        version = self.client.connected_server_version
        return (version.major, version.minor, version.patch) < (2, 9, 21)

    def call(self, work: Coroutine[Any, Any, _T], seconds: float = 5 * ANSWER_SECONDS) -> _T:
        future = asyncio.run_coroutine_threadsafe(_within(work, seconds), self._loop)
        try:
            return future.result()
        except FAILURES as error:
            raise LinkError(cause_of(error) or "no answer") from error

    def raise_when_closed(self, stop: threading.Event) -> None:
        """Raises once the client has stopped reconnecting, as it does after a revoked login."""
        while not stop.wait(0.5):
            if self.client.is_closed:
                raise LinkError(f"NATS has closed the connection: {self.client.last_error}")

    def close(self) -> None:
        async def finish() -> None:
            with suppress(*FAILURES):
                await _within(self.client.close(), ANSWER_SECONDS)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _on_error(self, error: Exception) -> None:
        if self._last_error and isinstance(error, BrokenPipeError | ConnectionResetError):
            return  # this follows a refusal, whose message is more useful
        before, self._last_error = self._last_error, cause_of(error) or type(error).__name__
        if before != self._last_error:
            _log.warning("NATS: %s", self._last_error)

    async def _on_reconnect(self) -> None:
        self._last_error = ""
        _log.info("connected to NATS again")
