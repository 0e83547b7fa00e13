"""Splits a compiled call's inputs into plain tensors, and rebuilds the inputs from copies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from finitewatch.agent.census.copies import CannotCopyError

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Plain(NamedTuple):
    device: torch.device
    requires_grad: bool


class _Wrapper(NamedTuple):
    """A tensor subclass that holds others, such as DTensor."""

    kind: Any
    parts: dict[str, Any]
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool


class WeakInput:
    """A weak reference to a tensor's memory, valid while checkpointing or the job holds it."""

    def __init__(self, value: torch.Tensor) -> None:
        tensors: list[torch.Tensor] = []
        self._described = take_apart([value], tensors)
        self._views = [
            (
                StorageWeakRef(t.untyped_storage()),
                t.dtype,
                (t.storage_offset(), t.shape, t.stride()),
            )
            for t in tensors
        ]

    def get(self) -> Any:
        tensors = []
        for reference, dtype, view in self._views:
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is None:
                raise CannotCopyError("checkpointing or offloading had freed its input")
            tensors.append(torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view))
        return put_together(self._described, iter(tensors), with_gradients=True)[0]


def take_apart(values: Sequence[Any], tensors: list[torch.Tensor]) -> list[Any]:
    """Appends the plain tensors to `tensors`, and returns a tensor-free description per value."""
    described = []
    for value in values:
        if type(value) not in _PLAIN and is_traceable_wrapper_subclass(value):
            names, context = value.__tensor_flatten__()
            parts = take_apart([getattr(value, name) for name in names], tensors)
            value = _Wrapper(
                *(type(value), dict(zip(names, parts, strict=True)), context),
                *(value.shape, value.stride(), value.requires_grad),
            )
        elif isinstance(value, torch.Tensor):
            if not torch._C._has_storage(value):
                raise CannotCopyError("one of its tensors has no memory of its own")
            tensors.append(value)
            value = _Plain(value.device, value.requires_grad)
        described.append(value)
    return described


def put_together(
    described: Sequence[Any], copies: Iterator[torch.Tensor], *, with_gradients: bool
) -> list[Any]:
    values = []
    for each in described:
        if isinstance(each, _Plain):
            value = _moved(next(copies), each.device)
        elif isinstance(each, _Wrapper):
            parts = put_together(list(each.parts.values()), copies, with_gradients=False)
            inner = dict(zip(each.parts, parts, strict=True))
            value = each.kind.__tensor_unflatten__(inner, each.context, each.shape, each.strides)
        else:
            values.append(each)
            continue
        values.append(value.detach().requires_grad_(with_gradients and each.requires_grad))
    return values


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Keeps the strides, on which a graph's views rely. The result is no inference tensor."""
    if tensor.device == device and not tensor.is_inference():
        return tensor
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    return whole.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
