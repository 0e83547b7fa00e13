"""Unwraps PyTorch tensors of any layout into the plain strided tensors that hold their values."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from finitewatch.agent.census.formats import COMPLEX_PARTS, FORMATS

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PART_ELEMENTS = 1 << 22


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def version_of(tensor: torch.Tensor) -> int:
    """An inference tensor has no version counter."""
    return 0 if tensor.is_inference() else int(tensor._version)


def stored_values(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Leaves out a sparse tensor's zeros, and other ranks' shards of a distributed tensor."""
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device holds no values")
    if tensor.is_nested:
        for part in tensor.unbind():
            yield from stored_values(part)
    elif tensor.is_mkldnn:
        yield tensor.to_dense()
    elif tensor.layout != torch.strided:
        # Entries at one position add up, and +Inf and -Inf there make a NaN.
        yield (tensor.coalesce() if tensor.is_sparse else tensor).values()
    elif tensor.is_quantized:
        yield from (part.dequantize() for part in in_parts(tensor))
    elif tensor.is_conj() or tensor.is_neg():
        yield from (part.resolve_conj().resolve_neg() for part in in_parts(tensor))
    else:
        yield tensor


def in_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views small enough to copy, in row-major order."""
    if tensor.numel() <= PART_ELEMENTS:
        yield tensor
    elif len(tensor) == 1:
        yield from in_parts(tensor[0])
    else:
        for part in tensor.split(max(1, PART_ELEMENTS // tensor[0].numel())):
            yield from in_parts(part)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A view of a strided CPU tensor. Floats come as integers, since NumPy lacks some of them."""
    name = dtype_name(tensor)
    if name in FORMATS or name == "complex32":
        tensor = tensor.view(INTEGERS[tensor.element_size()])
    elif tensor.is_floating_point() and name not in COMPLEX_PARTS:
        raise TypeError(f"{tensor.dtype} is not supported")
    array: NDArray[Any] = tensor.numpy()
    return array
