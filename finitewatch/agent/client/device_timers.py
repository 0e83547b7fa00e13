"""Times launches on a GPU stream with events, and never waits for the device.

Events are polled from the job's own calls, not from the background thread: a query from another
thread would invalidate a CUDA graph that the job is capturing.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol

_MAX_RUNNING = 4096


class _LaunchSink(Protocol):
    def add(self, kernel: str, duration_ns: int, time_source: str, columns: Any, /) -> None: ...


class _Events(Protocol):
    def is_capturing(self) -> bool: ...

    def record(self) -> Any: ...

    def elapsed_ms(self, start: Any, end: Any) -> float | None:
        """None while the device has not reached `end`."""


@dataclass(frozen=True, slots=True)
class _TorchEvents:
    cuda: Any
    stream: Any

    def is_capturing(self) -> bool:
        if self.cuda.is_current_stream_capturing():
            return True
        if self.stream == self.cuda.current_stream():
            return False
        with self.cuda.stream(self.stream):
            return bool(self.cuda.is_current_stream_capturing())

    def record(self) -> Any:
        return self.stream.record_event(self.cuda.Event(enable_timing=True))

    def elapsed_ms(self, start: Any, end: Any) -> float | None:
        return float(start.elapsed_time(end)) if end.query() else None


@dataclass(frozen=True, slots=True)
class _CupyEvents:
    cuda: Any
    stream: Any

    def is_capturing(self) -> bool:
        return bool(self.cuda.get_current_stream().is_capturing() or self.stream.is_capturing())

    def record(self) -> Any:
        return self.stream.record(self.cuda.Event())

    def elapsed_ms(self, start: Any, end: Any) -> float | None:
        return float(self.cuda.get_elapsed_time(start, end)) if end.done else None


@dataclass(frozen=True, slots=True)
class _OpenclEvents:
    cl: Any
    queue: Any

    def is_capturing(self) -> bool:
        return False

    def record(self) -> Any:
        try:
            marker = self.cl.enqueue_barrier(self.queue)
            self.queue.flush()
        except self.cl.Error as error:
            raise RuntimeError(error) from None
        return marker

    def elapsed_ms(self, start: Any, end: Any) -> float | None:
        try:
            if end.command_execution_status > self.cl.command_execution_status.COMPLETE:
                return None
            began = end.profile.start if start is end else start.profile.end
            return float(end.profile.end - began) / 1e6
        except self.cl.Error as error:
            raise RuntimeError(error) from None


def _events_of(stream: Any) -> _Events:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(stream, torch.cuda.Stream):
        return _TorchEvents(torch.cuda, stream)
    if cupy is not None and isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return _CupyEvents(cupy.cuda, stream)
    if (cl := sys.modules.get("pyopencl")) is not None and isinstance(stream, cl.CommandQueue):
        if not stream.properties & cl.command_queue_properties.PROFILING_ENABLE:
            raise ValueError(
                "the queue keeps no times; make it with "
                "properties=pyopencl.command_queue_properties.PROFILING_ENABLE"
            )
        return _OpenclEvents(cl, stream)
    raise TypeError(
        "stream must be a torch.cuda.Stream, a cupy.cuda.Stream or a pyopencl.CommandQueue, "
        f"not {type(stream).__name__}"
    )


class DeviceTimers:
    """The timed launches that the device has not finished. Device errors are left to the job."""

    def __init__(self, launches: _LaunchSink, drop: Callable[[int, str], None]) -> None:
        self._launches = launches
        self._running: deque[DeviceTimer] = deque()
        self._collecting = threading.Lock()
        self.drop = drop

    def __len__(self) -> int:
        return len(self._running)

    def add(self, timer: "DeviceTimer") -> None:
        if len(self._running) < _MAX_RUNNING:
            self._running.append(timer)
        else:
            self.drop(1, f"{_MAX_RUNNING} timed launches are already waiting for the GPU")
        self._collect()

    def add_event(self, kernel: str, event: Any, columns: dict[str, Any]) -> None:
        cl = sys.modules.get("pyopencl")
        if cl is None or not isinstance(event, cl.Event):
            raise TypeError(f"event must be a pyopencl.Event, not {type(event).__name__}")
        timer = DeviceTimer(self, event.command_queue, kernel, columns)
        timer.start = timer.end = event
        self.add(timer)

    def wait(self, deadline: float) -> bool:
        try:
            while self._running and not self._running[0].events.is_capturing():
                self._collect()
                if self._running and time.monotonic() >= deadline:
                    break
                time.sleep(0.001 if self._running else 0)
        except (RuntimeError, IndexError):  # a failed device, or another thread emptied the queue
            self._collect()
        return not self._running

    def abandon(self) -> None:
        self.drop(len(self._running), "the GPU had not finished them when the client closed")
        self._running.clear()

    def _collect(self) -> None:
        if not self._collecting.acquire(blocking=False):
            return
        try:
            while self._running and self._finish(self._running[0]):
                self._running.popleft()
        finally:
            self._collecting.release()

    def _finish(self, timer: "DeviceTimer") -> bool:
        try:
            milliseconds = timer.events.elapsed_ms(timer.start, timer.end)
        except RuntimeError as error:
            self.drop(1, f"the GPU could not time a launch: {error}")
            return True
        if milliseconds is not None:
            self._launches.add(timer.kernel, round(milliseconds * 1e6), "device", timer.columns)
        return milliseconds is not None


class DeviceTimer:
    def __init__(
        self, timers: DeviceTimers, stream: Any, kernel: str, columns: dict[str, Any]
    ) -> None:
        self._timers = timers
        self.events = _events_of(stream)
        self.kernel = kernel
        self.columns = columns
        self.start: Any = None
        self.end: Any = None

    def __enter__(self) -> None:
        self.start = self._record()

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        if kind is None and self.start is not None:
            self.end = self._record()
            if self.end is not None:
                self._timers.add(self)

    def _record(self) -> Any:
        """Returns None during a graph capture, when no kernel runs and there is nothing to time."""
        try:
            return None if self.events.is_capturing() else self.events.record()
        except RuntimeError as error:
            self._timers.drop(1, f"the GPU could not time a launch: {error}")
            return None
