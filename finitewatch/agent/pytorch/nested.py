"""Finds the tensors in a module's arguments and results."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_MAX_DEPTH = 4
_MAX_ITEMS = 256  # of one container
_PLAIN_VALUES = (bool, int, float, str, type(None))


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if depth >= _MAX_DEPTH or isinstance(value, _PLAIN_VALUES):
        return
    items: Any
    if isinstance(value, tuple | list):
        items = enumerate(value)
    elif isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, Mapping) and isinstance(_attributes(value).get("data"), dict):
        items = _attributes(value)["data"].items()  # a UserDict; other mappings may load on access
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    else:
        return
    for _, (key, item) in zip(range(_MAX_ITEMS), items, strict=False):
        if not isinstance(item, _PLAIN_VALUES):
            yield from tensors_in(item, f"{path}[{key!r:.60}]", depth + 1)


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
