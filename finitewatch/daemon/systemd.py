"""Tells systemd when the daemon is ready, and that it is alive. See sd_notify(3)."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_log = logging.getLogger(__name__)

_PINGS_PER_TIMEOUT = 4
# During a replay this is sent with each ping, so it must be well above a quarter of WatchdogSec.
_EXTEND = f"EXTEND_TIMEOUT_USEC={120 * 10**6}"
_EXTEND_EVERY_SECONDS, _MAX_EXTENSIONS = 1.0, 3600


class Notifier:
    """Does nothing without NOTIFY_SOCKET."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        microseconds = environ.get("WATCHDOG_USEC", "")
        is_ours = environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._timeout = int(microseconds) / 1e6 if microseconds.isdigit() and is_ours else 0.0
        self._status: str | None = None
        self._is_ready = False
        self._pinged_at = 0.0

    def report(self, *, is_replaying: bool, fault: str | None, alive_at: float) -> None:
        """`alive_at` is the last time by which all threads had made progress."""
        now = time.monotonic()
        if not (self._is_ready or is_replaying):
            self._is_ready = True
            self._send("READY=1")
        if (status := fault or "ready") != self._status:
            self._status = status
            self._send(f"STATUS={' '.join(status.split())}")
        # Ping only after progress, so that systemd's watchdog fires when any thread hangs.
        interval = self._timeout / _PINGS_PER_TIMEOUT or 1.0
        if now - self._pinged_at >= interval and alive_at > self._pinged_at:
            self._pinged_at = now
            if self._timeout:
                self._send("WATCHDOG=1")
            if is_replaying:
                self._send(_EXTEND)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Extends systemd's timeout while a large checkpoint is read or old journals are finished.

        Without a limit, a data folder that never answers would keep the service starting for good.
        """
        is_done = threading.Event()

        def extend() -> None:
            for _ in range(_MAX_EXTENSIONS):
                self._send(_EXTEND)
                if is_done.wait(_EXTEND_EVERY_SECONDS):
                    return

        (thread := threading.Thread(target=extend, name="starting", daemon=True)).start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def reloading(self) -> None:
        self._is_ready = False
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, message: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
                datagrams.sendto(
                    message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address
                )
        except OSError as error:
            _log.warning("cannot reach systemd at NOTIFY_SOCKET: %s", error.strerror)
