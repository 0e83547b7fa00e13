"""What JAX has recorded about an operation: its pass, its Flax module and its line."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

_AGENT = str(Path(__file__).parents[1]) + os.sep
_PACKAGES = Path(jax.__file__).parents[1]
_NOT_OF_JOB = (_AGENT, *(f"{_PACKAGES / name}{os.sep}" for name in ("jax", "flax", "optax")))
_NOT_MODULES = ("checkpoint", "rematted_computation")


class Scope(NamedTuple):
    names: tuple[str, ...] = ()  # Flax Linen adds the model's class, and then each module's name
    is_differentiated: bool = False
    is_backward: bool = False

    def inside(self, equation: Any) -> "Scope":
        parts = [(type(each).__name__, each.name) for each in equation.source_info.name_stack.stack]
        names = [*self.names]
        for kind, name in parts:
            name = name.partition(".")[0]  # a method other than `__call__` is `module.method`
            if kind == "Scope" and name not in _NOT_MODULES and [name] != names[:1]:
                names.append(name)
        is_backward = self.is_backward or ("Transform", "transpose") in parts
        is_repeat = ("Scope", "rematted_computation") in parts
        is_differentiated = self.is_differentiated or ("Transform", "jvp") in parts
        return Scope(tuple(names), is_differentiated, is_backward and not is_repeat)


def is_of_job(file: str) -> bool:
    return not file.startswith(_NOT_OF_JOB)


def line_of(equation: Any) -> tuple[str | None, int | None]:
    traceback = equation.source_info.traceback
    frames = (each for each in (traceback.frames if traceback else ()) if is_of_job(each.file_name))
    return next(((each.file_name, each.line_num) for each in frames), (None, None))


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if hasattr(inner := getattr(each, "jaxpr", each), "eqns"):
                yield inner


def has_backward(equation: Any) -> bool:
    inner = (each for jaxpr in inner_jaxprs(equation) for each in jaxpr.eqns)
    return Scope().inside(equation).is_backward or any(map(has_backward, inner))
