"""`finitewatch.census`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census import of_opencl
from finitewatch.agent.census.counts import Census, Counts
from finitewatch.agent.census.kinds import as_numbers, is_opencl, is_torch
from finitewatch.agent.census.on_cpu import count_array, first_invalid, values_of

MAX_DUMPED = 4096


def census(array: Any, *, first: int = 0, dump: bool = False) -> Census:
    """Count the NaN, +Inf and -Inf of a NumPy, PyTorch, JAX or PyOpenCL array.

    `first` also lists the positions and values of that many invalid elements. `dump` makes `print`
    show every element, if there are at most 4096. On a GPU this waits for the result, which
    `Client.observe` does not.
    """
    if first < 0:
        raise ValueError(f"first must be 0 or more, not {first}")
    if is_torch(array):
        from finitewatch.agent.census import of_torch

        dtype = str(array.dtype).removeprefix("torch.")
        found = summarise(of_torch.count_tensor(array), dtype, *of_torch.shape_of(array))
        if first and found.invalid:
            found = replace(found, first=tuple(of_torch.first_in_tensor(array, first)))
        return _with_dump(found, lambda: of_torch.whole_values(array)) if dump else found
    if is_opencl(array) and not (first or dump):
        counts = of_opencl.count_device_array(array)
        return summarise(counts, array.dtype.name, array.shape, array.size)
    host = of_opencl.to_host(array) if is_opencl(array) else as_numbers(array)
    return census_of_bits(host, host.dtype.name, first=first, dump=dump)


def census_of_bits(
    array: NDArray[Any], dtype: str, *, first: int = 0, dump: bool = False
) -> Census:
    """`array` holds the bits of elements of `dtype`, which may be a type that NumPy lacks."""
    found = summarise(count_array(array, dtype), dtype, array.shape, array.size)
    if first and found.invalid:
        places = [
            (tuple(map(int, np.unravel_index(place, array.shape))), value)
            for place, value in first_invalid(array, dtype, first)
        ]
        found = replace(found, first=tuple(places))

    def whole() -> NDArray[Any]:
        native = array.astype(array.dtype.newbyteorder("="), order="C")
        return values_of(native.ravel(), dtype).reshape(array.shape)

    return _with_dump(found, whole) if dump else found


def summarise(counts: Counts, dtype: str, shape: tuple[int, ...], elements: int) -> Census:
    abs_max = counts.abs_max if counts.invalid < elements else None
    return Census(counts.nan, counts.posinf, counts.neginf, elements, abs_max, dtype, shape)


def _with_dump(found: Census, whole: Callable[[], NDArray[Any]]) -> Census:
    if found.elements > MAX_DUMPED:
        return replace(found, dump=f"(not dumped: it has more than {MAX_DUMPED} elements)")
    with np.printoptions(threshold=MAX_DUMPED, linewidth=120, nanstr="NaN", infstr="Inf"):
        return replace(found, dump=np.array2string(whole(), precision=5))
