"""Draws pictures in a process of its own, so that a plot never holds the daemon's GIL.

A request is one line of JSON. The answer is the picture's length on a line, then the picture. The
process ends when its input closes, so it cannot outlive the daemon.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png"}
_TIMEOUT_SECONDS = 60


class DrawingError(Exception):
    pass


class DrawingProcess:
    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def paint(self, report: Mapping[str, Any] | bytes, image_format: str) -> bytes:
        """`report` may be encoded already, as JSON."""
        encoded = report if isinstance(report, bytes) else json.dumps(report).encode()
        request = b'["%b",%b]\n' % (image_format.encode(), encoded.replace(b"\n", b" "))
        with self._busy:
            try:
                return self._ask(request)
            except (OSError, ValueError) as error:
                self._end_process()
                raise DrawingError(f"the picture could not be drawn: {error}") from None

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        with self._busy:
            self._end_process()

    def _ask(self, request: bytes) -> bytes:
        if self._closed:
            raise ValueError("the daemon is stopping")
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the daemon, which still wants last pictures
            )
        process = self._process
        assert process.stdin and process.stdout
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            length = int(process.stdout.readline() or -1)
            if length < 0 or len(picture := process.stdout.read(length)) < length:
                raise ValueError("the drawing process ended")
            return picture
        finally:
            watchdog.cancel()

    def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def _serve() -> None:
    os.nice(10)
    from finitewatch.reports.roofline.picture import draw

    for line in sys.stdin.buffer:
        image_format, report = json.loads(line)
        picture = draw(report, image_format)
        sys.stdout.buffer.write(b"%d\n%b" % (len(picture), picture))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
