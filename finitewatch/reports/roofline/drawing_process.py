"""Draws pictures in a child process, so that a plot never holds the daemon's GIL.

The child's stdin is a two-way connection, and the child ends when that closes, so it cannot outlive
the daemon. It is no `multiprocessing.Process`, which would import the daemon's main module again.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png"}
_TIMEOUT_SECONDS = 60


class DrawingError(Exception):
    pass


class DrawingProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def draw(self, report: Mapping[str, Any] | bytes, image_format: str) -> bytes:
        """`report` may be encoded already, as JSON."""
        encoded = report if isinstance(report, bytes) else json.dumps(report).encode()
        with self._lock:
            try:
                return self._request(encoded, image_format)
            except OSError as error:
                self._end_child()
                raise DrawingError(f"the picture could not be drawn: {error}") from None

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child[0].kill()  # makes a running `draw` release the lock
        with self._lock:
            self._end_child()

    def _request(self, report: bytes, image_format: str) -> bytes:
        if self._closed:
            raise OSError("the daemon is stopping")
        if self._child is None or self._child[0].poll() is not None:
            self._end_child()
            self._child = _start_child()
        process, connection = self._child
        # A timeout on receiving would not be enough: sending to a hung child can block too.
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            connection.send((image_format, report))
            return connection.recv_bytes()
        except (EOFError, OSError):
            raise OSError("the drawing process ended") from None
        finally:
            watchdog.cancel()

    def _end_child(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            process.kill()
            process.wait()
            connection.close()


def _start_child() -> tuple[subprocess.Popen[bytes], Connection]:
    parent_end, child_end = Pipe()
    command = [sys.executable, "-P", "-m", __name__]
    with child_end:
        # A new session keeps Ctrl-C from the child, since the daemon draws while it shuts down.
        process = subprocess.Popen(command, stdin=child_end.fileno(), start_new_session=True)
    return process, parent_end


def _serve() -> None:
    os.nice(10)
    from finitewatch.reports.roofline.picture import draw

    # Stdin itself stays open to the end, so the parent does not kill the child mid-traceback.
    with Connection(os.dup(0)) as connection, suppress(EOFError, ConnectionError):
        while True:
            image_format, report = connection.recv()
            connection.send_bytes(draw(json.loads(report), image_format))


if __name__ == "__main__":
    _serve()
