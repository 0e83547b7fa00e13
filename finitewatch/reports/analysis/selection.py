"""Which launches and metrics an analysis covers, and how it groups them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase


class By(StrEnum):
    ALL = "all"
    KERNEL = "kernel"
    DISPATCH = "dispatch"


class SelectionError(Exception):
    """What was asked for is not there, or is too much."""


@dataclass(frozen=True, slots=True)
class Selection:
    by: By = By.ALL
    kernels: Sequence[str] = ()
    dispatches: Sequence[int] = ()
    metrics: Sequence[str] = ()


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether any pattern is a substring of the name or a glob for it, ignoring case."""
    name = name.lower()
    return any(each in name or fnmatchcase(name, each) for each in map(str.lower, patterns))
