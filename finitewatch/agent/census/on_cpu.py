"""The census of host memory, a cache-sized block at a time."""

import math
import sys
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.formats import COMPLEX_PARTS, FORMATS, Format

BLOCK_BYTES = 512 << 10

_largest = np.maximum.reduce


def blocks(array: NDArray[Any], order: Literal["C", "K"] = "K") -> Iterator[NDArray[Any]]:
    """Flat, contiguous blocks in native byte order. A block may reuse the last block's memory."""
    size = max(1, BLOCK_BYTES // array.itemsize)
    is_dense = array.flags.c_contiguous or (order == "K" and array.flags.f_contiguous)
    if is_dense and array.dtype.isnative:
        flat = array.ravel(order)
        for start in range(0, flat.size, size):
            yield flat[start : start + size]
    else:
        yield from buffered(array, "readonly", order)


def buffered(array: NDArray[Any], access: str, order: str = "K") -> Any:
    """NumPy's iterator over flat, contiguous copies of an array's blocks."""
    nditer: Any = np.nditer
    return nditer(
        array,
        ["external_loop", "buffered", "zerosize_ok"],
        [[access, "contig"]],
        [array.dtype.newbyteorder("=")],
        order=order,
        buffersize=max(1, BLOCK_BYTES // array.itemsize),
    )


def count_array(array: NDArray[Any], dtype: str) -> Counts:
    """Reads the bits of `array` as `dtype`, which must have the same width."""
    total = Counts()
    for block in blocks(array):
        if dtype in FORMATS:
            total = total.plus(_count_bits(block.view(FORMATS[dtype].unsigned), FORMATS[dtype]))
        else:
            total = total.plus(_count_values(values_of(block, dtype)))
    return total


def values_of(block: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The same numbers in a type that NumPy can compute with."""
    if dtype == "bfloat16":
        return (block.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype in FORMATS:
        return (
            FORMATS[dtype].table[block.view(np.uint8)] if block.itemsize == 1 else block.view(dtype)
        )
    if dtype in COMPLEX_PARTS:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return block.view(COMPLEX_PARTS[dtype].name).astype(np.float64).view(np.complex128)
    return block


def largest_magnitude(bits: NDArray[Any], form: Format) -> int:
    """The bits of the largest magnitude, without the temporary array that masking would need.

    Read as unsigned integers, the maximum is the negative float of largest magnitude, if there
    is any. Read as signed integers, it is the largest positive float.
    """
    highest = int(_largest(bits))
    if highest <= form.magnitude_mask:
        return highest
    return max(highest & form.magnitude_mask, int(_largest(bits.view(form.signed))))


def _count_bits(bits: NDArray[Any], form: Format) -> Counts:
    if (
        form.specials != "fnuz"
        and (largest := largest_magnitude(bits, form)) <= form.largest_finite
    ):
        return Counts(abs_max=form.value(largest))
    if form.bits == 8:
        histogram, table = np.bincount(bits, minlength=256), form.table
        kinds = (np.isnan(table), table == math.inf, table == -math.inf)
        nan, posinf, neginf = (int(histogram[kind].sum()) for kind in kinds)
        finite = np.abs(table[np.isfinite(table) & (histogram > 0)])
        return Counts(nan, posinf, neginf, float(finite.max(initial=0)))
    as_bits = form.unsigned.type
    magnitudes = bits & as_bits(form.magnitude_mask)
    is_finite = magnitudes <= as_bits(form.largest_finite)
    infinity = form.largest_finite + 1
    posinf = int(np.count_nonzero(bits == as_bits(infinity)))
    neginf = int(np.count_nonzero(bits == as_bits(infinity + form.magnitude_mask + 1)))
    magnitudes *= is_finite
    nan = bits.size - int(np.count_nonzero(is_finite)) - posinf - neginf
    return Counts(nan, posinf, neginf, form.value(int(_largest(magnitudes))))


def _count_values(values: NDArray[Any]) -> Counts:
    """A complex element counts once: as NaN if a part is, else as +Inf if a part is."""
    if values.dtype.kind in "biu":
        return Counts(abs_max=float(max(abs(int(values.min())), abs(int(values.max())))))
    is_nan, is_finite = np.isnan(values), np.isfinite(values)
    is_posinf = ~is_nan & ((values.real == math.inf) | (values.imag == math.inf))
    nan, posinf = int(np.count_nonzero(is_nan)), int(np.count_nonzero(is_posinf))
    neginf = values.size - int(np.count_nonzero(is_finite)) - nan - posinf
    with np.errstate(over="ignore"):
        abs_max = float(np.abs(values[is_finite]).max(initial=0))
    return Counts(nan, posinf, neginf, min(abs_max, sys.float_info.max))


def first_invalid(array: NDArray[Any], dtype: str, most: int) -> list[tuple[int, complex]]:
    """Flat positions in row-major order, with their values."""
    found: list[tuple[int, complex]] = []
    start = 0
    for block in blocks(array, "C"):
        values = values_of(block, dtype)
        places = np.flatnonzero(~np.isfinite(values))[: most - len(found)]
        as_number = complex if values.dtype.kind == "c" else float
        found += [(start + int(place), as_number(values[place])) for place in places]
        if len(found) >= most:
            break
        start += block.size
    return found
