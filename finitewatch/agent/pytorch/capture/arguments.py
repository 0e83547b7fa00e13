"""Takes a call's arguments apart into the tensors and plain values that a capture can hold."""

import types
from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from finitewatch.agent.pytorch.capture.state import SCALARS, is_plain
from finitewatch.agent.pytorch.readable import local

_MAX_VALUES = 4096
_OF_THE_PROGRAM = (  # these are the same in every run, or are captured with the model
    *(nn.Module, nn.Parameter, torch.dtype, torch.device, torch.optim.Optimizer, type),
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType),
)


class Part(NamedTuple):
    value: Any
    holder: Any  # the containing list or dict, or None if the value cannot be replaced
    key: Any


class Arguments(NamedTuple):
    parts: dict[str, Part]  # by paths such as `argument 0['ids']`
    missing: str | None  # the first argument that is neither a tensor nor a plain value


def arguments_of(args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    """Leaves out tensors that an earlier call computed, since a replay computes them again."""
    waiting = deque(
        (f"argument {key!r}", Part(value, holder, key))
        for holder in (args, kwargs)
        for key, value in _items(holder)
    )
    parts, missing, seen, count = {}, None, set(), len(waiting)
    while waiting:
        path, part = waiting.popleft()
        value = part.value
        if value is None or type(value) in SCALARS:
            parts[path] = part
        elif isinstance(value, Enum):
            parts[path] = Part(str(value), None, None)
        elif isinstance(value, _OF_THE_PROGRAM) or id(value) in seen or _is_computed(value):
            continue
        elif isinstance(value, torch.Tensor) and is_plain(local(value)):
            parts[path] = part._replace(value=local(value))
        elif (inner := _container(value)) is not None and count + len(inner) <= _MAX_VALUES:
            seen.add(id(value))
            count += len(inner)
            holder = inner if type(inner) in (list, dict) else None
            waiting.extend((f"{path}[{k!r:.60}]", Part(v, holder, k)) for k, v in _items(inner))
        else:
            missing = missing or f"{path} ({type(value).__name__})"
    return Arguments(parts, missing)


def _is_computed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and local(value).grad_fn is not None


def _container(value: Any) -> Any:
    """A container itself, or an object's attributes. None if the data is opaque, as in an array."""
    if isinstance(value, tuple | list | dict):
        return value
    return None if isinstance(value, torch.Tensor) else getattr(value, "__dict__", None)


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return dict.items(container) if isinstance(container, dict) else enumerate(container)
