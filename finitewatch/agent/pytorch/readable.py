"""Finds the plain tensor that holds a value's numbers on this rank."""

from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def readable(value: Any) -> torch.Tensor | None:
    """The tensor that holds this rank's values, if there are any that can be NaN."""
    if type(value) not in _PLAIN:
        value = getattr(value, "_local_tensor", value) if isinstance(value, torch.Tensor) else None
        if value is None or isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
            return None
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None  # a fake tensor, or a wrapper that runs code of its own
    dtype = value.dtype
    if dtype not in _DTYPES and not (dtype.is_complex or "float8" in str(dtype)):
        return None
    if not (value.is_cpu or value.is_cuda) or value._is_zerotensor():
        return None
    if value.layout is not torch.strided or value.is_nested:
        return value
    # FSDP frees the memory of a tensor and leaves its shape.
    has_memory = torch._C._has_storage(value) and value.untyped_storage().nbytes()
    return value if has_memory and value.numel() else None
