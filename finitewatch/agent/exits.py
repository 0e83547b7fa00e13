"""Sends the last records when the process ends, by return, exception, `os._exit` or SIGTERM.

A job's own SIGTERM handler is left alone. It may end the job in any of those ways, including by
restoring the default handler and sending itself the signal again.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from finitewatch.agent.client.errors import uncaught_error
from finitewatch.agent.kernels.stream import control as stream

_GRACE_SECONDS = 1.0  # for the main thread to come back to Python and run the handler
_FINISH_SECONDS = 6.0  # for another thread to send the records
_TERMINATED = 128 + signal.SIGTERM
_get_handler, _set_handler = signal.getsignal, signal.signal


class ExitHandler:
    """Calls `finish` at exit, on any thread, with the exit code if that is known."""

    def __init__(self, finish: Callable[[int | None], None]) -> None:
        self._finish_watching = finish
        self._pid = os.getpid()
        self._pipe: tuple[int, int] | None = None
        self._handler = self._on_sigterm
        atexit.register(self._at_exit)
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            # A forked worker leaves without atexit. The client's own finalizer has priority 0.
            util.Finalize(None, self._at_exit, exitpriority=1)
        self._wrap_exit()
        self._wrap_signal_functions()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and _get_handler(signal.SIGTERM) is signal.SIG_DFL:
            self._catch_sigterm()

    def after_fork(self) -> None:
        with contextlib.suppress(ValueError):
            if _get_handler(signal.SIGTERM) is self._handler:
                _set_handler(signal.SIGTERM, signal.SIG_DFL)
        if self._pipe is not None:
            with contextlib.suppress(ValueError):
                if (previous := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                    signal.set_wakeup_fd(previous)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None

    def _finish(self, exit_code: int | None) -> None:
        try:
            self._finish_watching(exit_code)
        finally:
            stream.finish()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._finish(None if uncaught_error() is None else 1)

    def _catch_sigterm(self) -> None:
        """Also starts a thread, since no handler runs while the main thread hangs in C++."""
        if self._pipe is None:
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            threading.Thread(
                target=self._backup_thread,
                args=self._pipe[:1],
                name="finitewatch-exit",
                daemon=True,
            ).start()
        previous = signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        if previous in (-1, self._pipe[1]):
            _set_handler(signal.SIGTERM, self._handler)
        else:
            signal.set_wakeup_fd(previous)  # an event loop has it, and handles the signals

    def _wrap_exit(self) -> None:
        exit_at_once = os._exit

        @functools.wraps(exit_at_once)
        def finish_and_exit(status: int) -> None:
            try:
                if os.getpid() == self._pid:
                    _with_time_limit(lambda: self._finish(None))
            finally:
                exit_at_once(status)

        setattr(os, "_exit", finish_and_exit)  # noqa: B010

    def _wrap_signal_functions(self) -> None:
        """Makes this handler stand for SIGTERM's default, in both directions.

        Many jobs install their own handler only if they find the default, and restore it later.
        """
        get_handler, set_handler = signal.getsignal, signal.signal

        def as_seen(handler: Any) -> Any:
            return signal.SIG_DFL if handler is self._handler else handler

        @functools.wraps(get_handler)
        def getsignal(signalnum: int) -> Any:
            return as_seen(get_handler(signalnum))

        @functools.wraps(set_handler)
        def set_signal(signalnum: int, handler: Any) -> Any:
            before = as_seen(set_handler(signalnum, handler))
            is_default = signalnum == signal.SIGTERM and handler is signal.SIG_DFL
            if is_default and os.getpid() == self._pid:
                with contextlib.suppress(OSError, RuntimeError):
                    self._catch_sigterm()
            return before

        signal.getsignal, signal.signal = getsignal, set_signal

    def _on_sigterm(self, *_: object) -> None:
        # A handler that the job installed later may chain to this one, and must decide on the exit.
        if _get_handler(signal.SIGTERM) is self._handler:
            try:
                self._finish(_TERMINATED)
            finally:
                _die()

    def _backup_thread(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            while numbers := os.read(descriptor, 64):
                if signal.SIGTERM in numbers and _get_handler(signal.SIGTERM) is self._handler:
                    time.sleep(_GRACE_SECONDS)
                    _with_time_limit(self._on_sigterm)
                    _die()


def _with_time_limit(function: Callable[[], None]) -> None:
    """Sending the last records may wait for a GPU that hangs, and the process must still end."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(_FINISH_SECONDS)


def _die() -> None:
    """Dies of SIGTERM. Uses libc, since Python lets only the main thread reset a handler."""
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)


def is_from_signal_handler(error: Exception) -> bool:
    """Whether one of the job's signal handlers raised the error, which must then reach the job."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = [getattr(each, "func", each) for each in handlers if callable(each)]
    codes = {
        getattr(f, "__code__", None) for each in functions for f in (each, type(each).__call__)
    }
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
