"""`finitewatch.nan_to_num`."""

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census.census import census
from finitewatch.agent.census.formats import FORMATS, Format
from finitewatch.agent.census.kinds import as_numbers, is_jax, is_opencl, is_torch
from finitewatch.agent.census.on_cpu import BLOCK_BYTES, buffered, largest_magnitude

_Fills = tuple[float, float | None, float | None]


def nan_to_num(
    array: Any,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    inplace: bool = False,
    *,
    return_census: bool = False,
) -> Any:
    """Replace NaN, +Inf and -Inf, as `torch.nan_to_num` does, in an array or a tensor.

    An infinity becomes the largest finite value of its sign unless you give another, and
    `posinf=math.inf` keeps it. With `return_census`, the result is a pair whose second half is
    the census from before.
    """
    if is_opencl(array):
        raise TypeError("nan_to_num takes NumPy, PyTorch and JAX arrays, not PyOpenCL arrays")
    before = census(array) if return_census else None
    fills = (0.0 if nan is None else float(nan), posinf, neginf)
    if is_torch(array):
        from finitewatch.agent.census.of_torch import replace_in_tensor

        result: Any = replace_in_tensor(array, *fills, inplace)
    elif is_jax(array) and not inplace:
        result = sys.modules["jax.numpy"].nan_to_num(
            array, nan=fills[0], posinf=posinf, neginf=neginf
        )
    elif inplace and not (isinstance(array, np.ndarray) and array.flags.writeable):
        raise ValueError("inplace=True needs a writeable array")
    else:
        source = as_numbers(array)
        result = array if inplace else np.empty_like(source)
        _replace(source, source if inplace else result, fills)
    return (result, before) if return_census else result


def _replace(source: NDArray[Any], target: NDArray[Any], fills: _Fills) -> None:
    form = _format_of(source.dtype)
    is_dense = source.flags.forc and source.strides == target.strides
    if form and is_dense and source.dtype.isnative:
        new = target.ravel("K").view(form.unsigned)
        old = new if source is target else source.ravel("K").view(form.unsigned)
        step = BLOCK_BYTES // old.itemsize
        for start in range(0, old.size, step):
            block = new[start : start + step]
            if source is not target:
                block[:] = old[start : start + step]  # leaves the block in the CPU's cache
            _replace_bits(block, form, source.dtype, fills)
        return
    if source is not target:
        target[...] = source
    if target.dtype.kind in "biu":
        return
    native = target.dtype.newbyteorder("=")
    with buffered(target, "readwrite") as parts:
        for part in parts:
            if form:
                _replace_bits(part.view(form.unsigned), form, native, fills)
            else:  # long double
                np.nan_to_num(part, copy=False, nan=fills[0], posinf=fills[1], neginf=fills[2])


@lru_cache(maxsize=64)
def _format_of(dtype: np.dtype[Any]) -> Format | None:
    """A complex number's parts are replaced one by one."""
    return FORMATS.get(np.finfo(dtype).dtype.name if dtype.kind == "c" else dtype.name)


def _replace_bits(bits: NDArray[Any], form: Format, dtype: np.dtype[Any], fills: _Fills) -> None:
    if form.bits >= 32:  # NumPy's own test is vectorised for these
        flags = np.isfinite(bits.view(form.floating))
        if np.count_nonzero(flags) < flags.size:
            patterns = _patterns(form, dtype, repr(fills), fills)
            _fill(bits, np.logical_not(flags, flags), form, patterns)
        return
    if form.specials != "fnuz" and largest_magnitude(bits, form) <= form.largest_finite:
        return
    patterns = _patterns(form, dtype, repr(fills), fills)
    if form.bits == 8:
        kinds = [np.isnan(form.table), form.table == math.inf, form.table == -math.inf]
        bits[:] = np.select(kinds, list(patterns), np.arange(256, dtype=np.uint8))[bits]
        return
    as_bits = form.unsigned.type
    is_invalid = (bits & as_bits(form.magnitude_mask)) > as_bits(form.largest_finite)
    _fill(bits, is_invalid, form, patterns)


def _fill(
    bits: NDArray[Any], is_invalid: NDArray[Any], form: Format, patterns: NDArray[Any]
) -> None:
    places = is_invalid.nonzero()[0]
    found = bits.take(places)
    replaced = patterns.take((found == form.infinities[0]).view(np.uint8))
    np.putmask(replaced, found == form.infinities[1], patterns[2])
    bits[places] = replaced


@lru_cache(maxsize=64)
def _patterns(form: Format, dtype: np.dtype[Any], _key: str, fills: _Fills) -> NDArray[Any]:
    """The bits of the three fills. `_key` makes the cache tell 0.0 from -0.0, which are equal."""
    nan, posinf, neginf = fills
    values = [nan, form.max if posinf is None else posinf, -form.max if neginf is None else neginf]
    with np.errstate(over="ignore"):
        wide = np.array(values, np.float64 if form.bits == 64 else np.float32)  # as PyTorch rounds
        return wide.astype(form.name if dtype.kind == "c" else dtype).view(form.unsigned)
