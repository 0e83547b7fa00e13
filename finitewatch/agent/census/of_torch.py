"""`census` and `nan_to_num` for PyTorch tensors."""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.formats import COMPLEX_PARTS, FORMATS
from finitewatch.agent.census.on_cpu import first_invalid, values_of
from finitewatch.agent.census.on_gpu import counter_for, decode_slot
from finitewatch.agent.census.readings import count_on_host
from finitewatch.agent.census.torch_layouts import as_array, dtype_name, in_parts, stored_values


def count_tensor(tensor: torch.Tensor) -> Counts:
    if not tensor.is_cuda:
        return count_on_host(tensor)
    with torch.cuda.device(tensor.device):
        slot = torch.zeros(1, 4, dtype=torch.int64, device=tensor.device)
        for part in stored_values(tensor):
            counter_for(tensor.device, part.dtype).count(part, slot, 0)
    return decode_slot(slot[0].tolist(), dtype_name(tensor))


def shape_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    """The shape and the number of elements. A nested tensor's shape is its first dimension."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return ((tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)), tensor.numel()


def first_in_tensor(tensor: torch.Tensor, most: int) -> list[tuple[tuple[int, ...], complex]]:
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if tensor.is_nested:
        rows = enumerate(tensor.unbind())
        return [((i, *at), v) for i, row in rows for at, v in first_in_tensor(row, most)][:most]
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        found = first_in_tensor(sparse.values(), most)
        return [((*sparse.indices()[:, at[0]].tolist(), *at[1:]), value) for at, value in found]
    flat: list[tuple[int, complex]] = []
    start = 0
    for part in in_parts(tensor):
        array = as_array(part.resolve_conj().resolve_neg().cpu())
        found_here = first_invalid(array, dtype_name(part), most - len(flat))
        flat += [(start + place, value) for place, value in found_here]
        if len(flat) >= most:
            break
        start += part.numel()
    return [(unravel(place, tuple(tensor.shape)), value) for place, value in flat]


def unravel(place: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def whole_values(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if tensor.is_nested:
        tensor = torch.cat([row.flatten() for row in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    array = as_array(tensor.resolve_conj().resolve_neg().cpu())
    return values_of(array.ravel(), dtype_name(tensor)).reshape(array.shape)


def replace_in_tensor(
    tensor: torch.Tensor, nan: float, posinf: float | None, neginf: float | None, inplace: bool
) -> torch.Tensor:
    name = dtype_name(tensor)
    form = FORMATS.get(name)
    if name in COMPLEX_PARTS and tensor.layout == torch.strided:
        result = tensor if inplace else tensor.clone()
        for part in (result.real, result.imag):
            part.nan_to_num_(nan, posinf, neginf)
        return result
    if form is None or form.bits > 8:
        if inplace:
            return tensor.nan_to_num_(nan, posinf, neginf)
        return tensor.nan_to_num(nan, posinf, neginf)
    # PyTorch has no nan_to_num for most fp8 types, but 256 patterns can be looked up.
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = torch.from_numpy(form.table)
    highest = form.max if posinf is None else posinf
    lowest = -form.max if neginf is None else neginf
    replaced = values.nan_to_num(nan, highest, lowest).to(tensor.dtype).view(torch.uint8)
    lookup = torch.where(values.isfinite(), patterns, replaced).to(tensor.device)
    result = tensor if inplace else tensor.clone()
    for part in in_parts(result.detach().view(torch.uint8)):
        part.copy_(lookup[part.int()])
    return result
