"""Finds the tensors in a module's arguments and results."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

# The limits bound the time of one search, which is made at each call of a module.
_MAX_LEVELS = 32
_MAX_ITEMS = 16_384
_PLAIN_VALUES_PER_ITEM = 32  # a container of only numbers and strings is checked at C speed
_SAMPLED_ITEMS = 256
_PLAIN_TYPES = frozenset((bool, int, float, str, bytes, type(None)))

_Found = Iterator[tuple[str, torch.Tensor]]
_Contents = tuple[Iterable[Any], Collection[Any]]  # keys and values


def tensors_in(
    value: Any, *, on_limit: Callable[[], None] | None = None, in_objects: bool = False
) -> _Found:
    """Yields each tensor with its path, such as `[0]['mask']`.

    Calls `on_limit` if it has to leave a part of `value` unsearched. `in_objects` also searches the
    attributes of any object that has a tensor among them, such as a job's own batch class.
    """
    if isinstance(value, torch.Tensor):
        return iter([("", value)])
    if type(value) in _PLAIN_TYPES:
        return iter(())
    return _Search(on_limit, in_objects).run(value, "", _MAX_LEVELS)


def some_tensors_in(value: Any, levels: int, path: str = "") -> _Found:
    """Looks only at the first items of each container, for variables that may hold a data set."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif levels and (contents := _contents(value)):
        for key, item in islice(zip(*contents, strict=False), _SAMPLED_ITEMS):
            if type(item) not in _PLAIN_TYPES:
                yield from some_tensors_in(item, levels - 1, f"{path}[{key!r:.60}]")


class _Search:
    def __init__(self, on_limit: Callable[[], None] | None, in_objects: bool) -> None:
        self._on_limit, self._in_objects = on_limit, in_objects
        self._items_left = _MAX_ITEMS
        self._open: set[int] = set()  # the containers on the current path, to stop at a cycle

    def run(self, value: Any, path: str, levels: int) -> _Found:
        contents = _contents(value) or (_object_contents(value) if self._in_objects else None)
        if contents is None or id(value) in self._open:
            return
        keys, values = contents
        if not levels or not self._spend(len(values) // _PLAIN_VALUES_PER_ITEM):
            self._stop()
            return
        if _PLAIN_TYPES.issuperset(map(type, values)):
            return
        self._open.add(id(value))
        for key, item in zip(keys, values, strict=False):
            if not self._spend(1):
                self._stop()
                break
            if isinstance(item, torch.Tensor):
                yield f"{path}[{key!r:.60}]", item
            elif type(item) not in _PLAIN_TYPES:
                yield from self.run(item, f"{path}[{key!r:.60}]", levels - 1)
        self._open.remove(id(value))

    def _spend(self, items: int) -> bool:
        if items > self._items_left:
            return False
        self._items_left -= items
        return True

    def _stop(self) -> None:
        on_limit, self._on_limit = self._on_limit, None
        if on_limit is not None:
            on_limit()


def _contents(value: Any) -> _Contents | None:
    if isinstance(value, tuple | list | deque):
        return range(len(value)), value
    if isinstance(value, Mapping) and isinstance(_attributes(value).get("data"), dict):
        value = _attributes(value)["data"]  # a UserDict; other mappings may load on access
    if isinstance(value, dict):
        return dict.keys(value), dict.values(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        return names, [getattr(value, name, None) for name in names]
    return None


def _object_contents(value: object) -> _Contents | None:
    attributes = {} if isinstance(value, torch.nn.Module | type) else _attributes(value)
    has_tensor = any(isinstance(each, torch.Tensor) for each in attributes.values())
    return (attributes.keys(), attributes.values()) if has_tensor else None


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
