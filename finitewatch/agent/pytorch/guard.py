"""Isolates the watcher from the job. An error in the watcher turns watching off."""

import logging
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._C import DisableTorchFunction, _DisableFuncTorch, _DisableTorchDispatch
from torch._C._dynamo.eval_frame import set_eval_frame

from finitewatch.agent.exits import is_from_signal_handler
from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.pytorch.isolated import is_isolated
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.wrapping import uncompiled
from finitewatch.agent.steps import blind_spots

_log = logging.getLogger("finitewatch")

_LAST_CALL_SECONDS = 2.0
_DEVICE_ERRORS = ("device-side assert", "illegal memory access")


class Guard:
    def __init__(
        self, reporter: Reporter, profiler: ProfilerScheduler, abandon: Callable[[], None]
    ) -> None:
        self._reporter = reporter
        self._profiler = profiler
        self._abandon = abandon
        self._lock = threading.RLock()  # each device has a thread for its backward pass
        self.is_busy = self.is_off = False
        self.is_recording_graph = False
        self.before_each: Callable[[Callable[..., Any]], None] = lambda _method: None

    @uncompiled
    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls `method` with the compiler, the profiler and the job's modes turned off.

        Returns None without calling it if watching is off, if the call is nested or inside a rerun,
        or if the job is tracing or capturing.
        """
        if self.is_off or is_isolated():
            return None
        compiler = set_eval_frame(None)
        try:
            with self._lock:
                if self.is_busy or self.is_off or self._is_job_tracing():
                    return None
                was_recording = self._profiler.is_open
                try:
                    self.is_busy = True
                    if was_recording:  # keep the watcher's operators out of the profile
                        torch.autograd._enable_record_function(False)
                    with DisableTorchFunction(), _DisableTorchDispatch(), _DisableFuncTorch():
                        self.before_each(method)
                        return method(*args)
                finally:
                    if was_recording or self._profiler.is_open:
                        torch.autograd._enable_record_function(True)
                    self.is_busy = False
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._turn_off(error)
            return None
        finally:
            set_eval_frame(compiler)

    def hook(self, method: Callable[..., None]) -> Callable[..., None]:
        @uncompiled
        def guarded(*args: Any) -> None:
            if not torch.compiler.is_compiling():
                self.call(method, *args)

        return guarded

    def call_last(self, method: Callable[[], None]) -> None:
        """Makes the final call, from any thread or from a signal handler inside another call."""
        if self._lock.acquire(timeout=_LAST_CALL_SECONDS):
            try:
                self.is_busy = False
                self.call(method)
            finally:
                self.is_off = True
                self._lock.release()

    def _is_job_tracing(self) -> bool:
        """The watcher's launches would join a JIT trace, or break an unwatched graph capture."""
        if torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing():
            return not self.is_recording_graph
        return torch._C._get_tracing_state() is not None

    def _turn_off(self, error: Exception) -> None:
        self.is_off = True
        _log.debug("finitewatch failed", exc_info=error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        note = f"watching is off after an error at {where}: {error!r:.300}"
        if torch.cuda._initialized and any(mark in str(error) for mark in _DEVICE_ERRORS):
            note = blind_spots.DEVICE_FAILED
        steps: tuple[Callable[[], None], ...] = (
            lambda: self._profiler.close(for_good=True),
            self._abandon,
            lambda: self._reporter.blind_spot(note, on_every_rank=True),
        )
        for step in steps:
            try:
                step()
            except Exception:
                _log.debug("finitewatch could not clean up", exc_info=True)
