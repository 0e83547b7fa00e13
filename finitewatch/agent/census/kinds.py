"""Tells the libraries' arrays apart, without importing PyTorch, JAX or PyOpenCL."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census.formats import FORMATS


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_opencl(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


def as_numbers(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" and array.dtype.name not in FORMATS:
        raise TypeError(
            f"expected an array of numbers, not {type(value).__name__} of {array.dtype}"
        )
    return array
