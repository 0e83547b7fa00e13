"""Reads a frame's local variables without changing what the job's own `locals()` holds.

Before Python 3.13, a function's frame has one dict for its variables. `locals()` returns that dict,
and each read of `f_locals` rewrites it. A job that keeps `settings = locals()` would see its
settings change, and the dict would keep the job's tensors alive. So the dict is put back as it was.
"""

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_GLOBALS_WORD = {(3, 11): 1, (3, 12): 3}  # in CPython's `_PyInterpreterFrame`


def variables_of(frame: FrameType) -> dict[str, Any]:
    """`frame` must be on this thread's stack."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if (before := _copy_of_dict(frame)) is None:
        return {}
    variables = frame.f_locals
    found = dict(variables)
    if sys.gettrace() is None:  # a debugger writes the dict back into the frame
        for name in found.keys() - before.keys():
            del variables[name]
        variables.update(before)
    return found


def _copy_of_dict(frame: FrameType) -> dict[str, Any] | None:
    """Copies the frame's dict without rewriting it, which no Python API can do.

    A frame object holds `f_back` and then a pointer to the interpreter's frame. That holds the
    globals, the builtins and the dict side by side. Returns None if they are not found there.
    """
    inner = ctypes.c_void_p.from_address(id(frame) + object.__basicsize__ + _WORD).value or 0
    start = inner + _GLOBALS_WORD[sys.version_info[:2]] * _WORD
    its_globals, its_builtins, its_dict = (ctypes.c_void_p * 3).from_address(start)
    if (its_globals, its_builtins) != (id(frame.f_globals), id(frame.f_builtins)):
        return None
    return dict(ctypes.cast(its_dict, ctypes.py_object).value) if its_dict else {}
