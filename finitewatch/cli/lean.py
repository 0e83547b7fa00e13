"""Spares a command that reads files the costs that its libraries would add for nothing."""

import atexit
import gc
import os
import sys


class _NoPandas:
    """Wherever pandas is installed, Arrow imports it to ask whether a list is one of its own."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("finitewatch's readers do not use pandas", name=name)


def make_lean() -> None:
    """For the whole process, before NumPy is imported."""
    sys.meta_path.insert(0, _NoPandas())
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, one on each core
    gc.set_threshold(100_000)  # formulas are trees of many small objects, and hold no cycles
    atexit.register(gc.freeze)  # or the interpreter searches them all once more as it exits
