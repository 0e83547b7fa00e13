"""Runs a function on a separate thread, while the job waits.

Autocast, grad mode, dispatch modes and `torch.func`'s levels are thread-local. So the function
neither sees nor changes the job's settings, even if it fails half-way.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from finitewatch.agent.pytorch.wrapping import uncompiled

_Result = TypeVar("_Result")
_threads: set[int] = set()


@uncompiled
def is_isolated() -> bool:
    return bool(_threads) and threading.get_ident() in _threads


class IsolatedThread:
    """Keeps a spare thread ready, since no thread can be started while Python exits."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Any] | None = self._start()

    def run(self, task: Callable[[], _Result], seconds: float) -> _Result:
        future: Future[_Result] = Future()
        tasks, self._tasks = self._tasks, None
        with contextlib.suppress(RuntimeError):
            self._tasks = self._start()
        (tasks or self._start()).put((task, future))
        return future.result(seconds)

    @staticmethod
    def _start() -> "queue.SimpleQueue[Any]":
        tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[tasks], name="finitewatch-rerun", daemon=True).start()
        return tasks


def _serve(tasks: "queue.SimpleQueue[Any]") -> None:
    task, future = tasks.get()
    _threads.add(threading.get_ident())
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)
    finally:
        _threads.discard(threading.get_ident())
