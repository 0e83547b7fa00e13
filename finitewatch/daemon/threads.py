"""Threads that run until they are stopped. A thread that ends earlier has failed."""

import logging
import threading
import time
from collections.abc import Callable

_log = logging.getLogger(__name__)


class ThreadGroup:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called with the thread's name, from inside the `except` block."""
        self._on_failure = on_failure
        self._threads: list[tuple[threading.Thread, Callable[[], None]]] = []
        self._is_stopping = False

    def add(self, name: str, work: Callable[[], None], stop: Callable[[], None]) -> None:
        """Threads stop in the order of adding, so add a producer before its consumer."""

        def guarded() -> None:
            try:
                work()
                if not self._is_stopping:
                    raise RuntimeError("it ended unasked")
            except BaseException:
                self._on_failure(name)

        self._threads.append((threading.Thread(target=guarded, name=name, daemon=True), stop))

    def add_loop(self, name: str, work: Callable[[threading.Event], None]) -> None:
        stop = threading.Event()
        self.add(name, lambda: work(stop), stop.set)

    def start(self) -> None:
        for thread, _ in self._threads:
            thread.start()

    def stop(self, seconds: float) -> bool:
        """Stops the threads one by one. Returns whether all of them ended within `seconds`."""
        self._is_stopping, deadline = True, time.monotonic() + seconds
        for thread, stop in self._threads:
            stop()
            thread.join(max(0.0, deadline - time.monotonic()))
        if stuck := [thread.name for thread, _ in self._threads if thread.is_alive()]:
            _log.error("still busy at the shutdown deadline: %s", ", ".join(stuck))
        return not stuck
