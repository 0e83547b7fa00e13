"""Finds the plain tensor that holds a value's numbers on this rank."""

from typing import Any

import torch
from torch._C import _functorch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """Under `vmap`, returns the tensor of the whole batch, which autograd tracks."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Removes the wrappers of `torch.func`, and reduces a DTensor to this rank's shard."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor if type(tensor) in _PLAIN else getattr(tensor, "_local_tensor", tensor)


def readable(value: Any) -> torch.Tensor | None:
    """The plain tensor with this rank's values, or None if there are no floats that can be read."""
    if not isinstance(value, torch.Tensor):
        return None
    value = local(value)
    if type(value) not in _PLAIN:
        if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
            return None
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None  # a fake tensor, or a subclass with its own dispatch
    dtype = value.dtype
    if dtype not in _DTYPES and not (dtype.is_complex or "float8" in str(dtype)):
        return None
    if (
        not (value.is_cpu or value.is_cuda)
        or value._is_zerotensor()
        or torch._is_functional_tensor(value)
    ):
        return None
    if value.layout is not torch.strided or value.is_nested:
        return value
    # FSDP frees a tensor's memory but keeps its shape.
    has_memory = torch._C._has_storage(value) and value.untyped_storage().nbytes()
    return value if has_memory and value.numel() else None
