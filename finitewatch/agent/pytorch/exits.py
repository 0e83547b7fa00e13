"""Sends the last records when the process ends, by return, exception or SIGTERM."""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_GRACE_SECONDS = 1.0  # for the main thread to come back to Python and run the handler
_FINISH_SECONDS = 6.0  # for the backup thread to send the records
_TERMINATED = 128 + signal.SIGTERM
_get_handler, _set_handler = signal.getsignal, signal.signal


class ExitHandler:
    """Calls `finish` at exit, on any thread, with the exit code if that is known."""

    def __init__(self, finish: Callable[[int | None], None]) -> None:
        self._finish = finish
        self._pid = os.getpid()
        self._pipe: tuple[int, int] | None = None
        self._handler = self._on_sigterm
        atexit.register(self._at_exit)
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            # A forked worker leaves without atexit. The client's own finalizer has priority 0.
            util.Finalize(None, self._at_exit, exitpriority=1)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and _get_handler(signal.SIGTERM) is signal.SIG_DFL:
            self._catch_sigterm()

    def after_fork(self) -> None:
        if self._pipe is not None:
            with contextlib.suppress(ValueError):
                if (previous := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                    signal.set_wakeup_fd(previous)
                if _get_handler(signal.SIGTERM) is self._handler:
                    _set_handler(signal.SIGTERM, signal.SIG_DFL)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            error = getattr(sys, "last_value", None)
            has_raised = isinstance(error, Exception) and not hasattr(sys, "ps1")
            self._finish(1 if has_raised else None)

    def _catch_sigterm(self) -> None:
        """Also starts a thread, since no handler runs while the main thread hangs in C++."""
        read, write = os.pipe()
        os.set_blocking(write, False)
        if (previous := signal.set_wakeup_fd(write, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(previous)  # an event loop has it, and handles the signals
            os.close(read)
            os.close(write)
            return
        self._pipe = read, write
        threading.Thread(
            target=self._backup_thread, args=[read], name="finitewatch-exit", daemon=True
        ).start()
        _set_handler(signal.SIGTERM, self._handler)
        # Many jobs install their own handler only if they find none, so hide this handler.
        for name in ("getsignal", "signal"):
            setattr(signal, name, self._hidden_from(getattr(signal, name)))

    def _hidden_from(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def hiding(*args: object, **kwargs: object) -> object:
            handler = function(*args, **kwargs)
            return signal.SIG_DFL if handler is self._handler else handler

        return hiding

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
                    finisher = threading.Thread(target=self._on_sigterm, daemon=True)
                    finisher.start()
                    finisher.join(_FINISH_SECONDS)
                    _die()


def _die() -> None:
    """Dies of SIGTERM. Uses libc, since Python lets only the main thread reset a handler."""
    ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
    os.kill(os.getpid(), signal.SIGTERM)
