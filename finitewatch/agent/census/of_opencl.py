"""The census of a PyOpenCL array, counted on its device. It waits for the array's queue."""

from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.formats import FORMATS, Format
from finitewatch.agent.census.on_cpu import count_array

_ITEMS = 16_384
_RUN = 64  # adjacent elements per work item: a cache line or more, which suits CPUs too
_TYPES = {16: "ushort", 32: "uint", 64: "ulong"}
_SOURCE = """
__kernel void finitewatch_census(__global const BITS *data, ulong start, ulong elements,
                                 __global ulong *partial) {
    ulong nans = 0, posinf = 0, neginf = 0, item = get_global_id(0);
    BITS largest = 0;
    for (ulong run = item * RUN; run < elements; run += get_global_size(0) * RUN)
        for (ulong i = run; i < min(run + RUN, elements); i++) {
            BITS bits = data[start + i], magnitude = bits & MASK;
            nans += magnitude > INFINITE;
            posinf += bits == INFINITE;
            neginf += magnitude == INFINITE && bits != INFINITE;
            if (magnitude < INFINITE && magnitude > largest) largest = magnitude;
        }
    vstore4((ulong4)(nans, posinf, neginf, (ulong)largest), item, partial);
}
"""


@lru_cache(maxsize=16)
def _program(context: Any, form: Format) -> Any:
    defines = {
        "BITS": _TYPES[form.bits],
        "MASK": f"{form.magnitude_mask}UL",
        "INFINITE": f"{form.largest_finite + 1}UL",
        "RUN": f"{_RUN}UL",
    }
    options = [f"-D{name}={value}" for name, value in defines.items()]
    return import_module("pyopencl").Program(context, _SOURCE).build(options)


def count_device_array(array: Any) -> Counts:
    form = FORMATS.get(array.dtype.name)
    if not array.size:
        return Counts()
    if array.queue is None:
        raise ValueError("the array has no queue; pass array.with_queue(queue)")
    if form is None or form.bits not in _TYPES or not array.flags.forc:
        return count_array(to_host(array), array.dtype.name)
    cl: Any = import_module("pyopencl")
    partial = np.empty((min(_ITEMS, -(-array.size // _RUN)), 4), np.uint64)
    buffer = cl.Buffer(array.context, cl.mem_flags.WRITE_ONLY, partial.nbytes)
    done = cl.Kernel(_program(array.context, form), "finitewatch_census")(
        *(array.queue, (len(partial),), None, array.base_data),
        *(np.uint64(array.offset // array.dtype.itemsize), np.uint64(array.size), buffer),
        wait_for=array.events,
    )
    cl.enqueue_copy(array.queue, partial, buffer, wait_for=[done])
    nan, posinf, neginf = (int(total) for total in partial[:, :3].sum(axis=0))
    return Counts(nan, posinf, neginf, form.value(int(partial[:, 3].max())))


def to_host(array: Any) -> NDArray[Any]:
    """PyOpenCL's own `get` takes contiguous arrays only."""
    if array.flags.forc:
        return np.asarray(array.get())
    raw = np.empty(array.base_data.size, np.uint8)
    import_module("pyopencl").enqueue_copy(array.queue, raw, array.base_data, wait_for=array.events)
    return np.ndarray(array.shape, array.dtype, raw.data, array.offset, array.strides)
