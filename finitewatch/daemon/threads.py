"""Threads that run until they are told to stop. One that ends before that is a failure."""

import logging
import threading
import time
from collections.abc import Callable

_log = logging.getLogger(__name__)


class ThreadGroup:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the thread's name, while its exception is being handled."""
        self._on_failure = on_failure
        self._members: list[tuple[threading.Thread, Callable[[], None]]] = []
        self._is_stopping = False

    def add(self, name: str, work: Callable[[], None], stop: Callable[[], None]) -> None:
        """Each after the one that feeds it."""

        def guarded() -> None:
            try:
                work()
                if not self._is_stopping:
                    raise RuntimeError("it ended unasked")
            except BaseException:
                self._on_failure(name)

        self._members.append((threading.Thread(target=guarded, name=name, daemon=True), stop))

    def add_loop(self, name: str, work: Callable[[threading.Event], None]) -> None:
        stop = threading.Event()
        self.add(name, lambda: work(stop), stop.set)

    def start(self) -> None:
        for thread, _ in self._members:
            thread.start()

    def stop(self, seconds: float) -> bool:
        """In their order, within one deadline. Whether all of them have ended."""
        self._is_stopping, deadline = True, time.monotonic() + seconds
        for thread, stop in self._members:
            stop()
            thread.join(max(0.0, deadline - time.monotonic()))
        if stuck := [thread.name for thread, _ in self._members if thread.is_alive()]:
            _log.error("still busy at the shutdown deadline: %s", ", ".join(stuck))
        return not stuck
