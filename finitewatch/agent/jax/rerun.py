"""Runs a traced function again, an operation at a time, to find what made each result invalid.

Blame follows the data, so an invalid value that is masked before it reaches a result is never a
cause. The job's Python code does not run again, and neither do its prints and callbacks.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.on_cpu import count_array
from finitewatch.agent.jax.program import Layers, Program
from finitewatch.agent.jax.scopes import Scope, inner_jaxprs, line_of
from finitewatch.agent.steps.probes import Cause

_MAX_SECONDS = 120.0
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
_ONLY_MOVE = ("broadcast_in_dim", "convert_element_type", "reshape", "copy", "stop_gradient")


class Blame(NamedTuple):
    cause: Cause
    input: int | None = None  # the position of the argument that was already invalid
    is_constant: bool = False  # written in the code, like the -Inf of a mask
    is_unread: bool = False  # an invalid weight, until an operation uses it
    is_past_backward: bool = False  # it has gone through a backward pass


class _Value(NamedTuple):
    array: Any
    blame: Blame | None = None


class Rerun:
    def __init__(self, program: Program, layers: Layers) -> None:
        self._program, self._layers = program, layers
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._order = 0
        self._has_modules = self._has_backward = False
        self._in_a_loss: set[int] = set()  # the order of each cause that made a loss invalid

    def run(self, inputs: Sequence[Any]) -> list[Blame | None]:
        """The blame for each result, or None if it is finite."""
        values = [self._given(jnp.asarray(each), at) for at, each in enumerate(inputs)]
        with jax.debug_nans(False), jax.debug_infs(False):
            results = self._run(self._program.jaxpr, values, Scope())
        return [each.blame and self._with_phase(each.blame) for each in results]

    def _with_phase(self, blame: Blame) -> Blame:
        """JAX computes a slope in the forward pass. If the loss is finite, that is what was bad."""
        is_harmless = blame.cause.order not in self._in_a_loss
        if self._has_backward and is_harmless and blame.cause.phase in ("forward", "loss"):
            return blame._replace(cause=replace(blame.cause, phase="backward"))
        return blame

    def _run(self, closed: Any, given: Sequence[_Value], scope: Scope) -> list[_Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self._given, getattr(closed, "consts", ()))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *given), strict=True))
        last_uses = {id(var): at for at, each in enumerate(jaxpr.eqns) for var in each.invars}
        last_uses |= {id(var): len(jaxpr.eqns) for var in jaxpr.outvars}

        def read(var: Any) -> _Value:
            return self._given(var.val) if isinstance(var, Literal) else values[var]

        for at, equation in enumerate(jaxpr.eqns):
            results = self._apply(equation, [*map(read, equation.invars)], scope.inside(equation))
            values.update(zip(equation.outvars, results, strict=True))
            for var in equation.invars:
                if last_uses[id(var)] == at and not isinstance(var, Literal):
                    values.pop(var, None)
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: Any, given: list[_Value], scope: Scope) -> list[_Value]:
        name, inner = equation.primitive.name, [*inner_jaxprs(equation)]
        if time.monotonic() > self._deadline:
            raise TimeoutError("it took too long")
        self._has_backward |= scope.is_backward
        self._has_modules |= bool(scope.names)
        if name in _CALLS:
            body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            return self._run(body, given, scope)
        if name == "cond":
            return self._run(equation.params["branches"][int(given[0].array)], given[1:], scope)
        if name == "scan":
            return self._scan(equation.params, given, scope)
        if equation.effects or "callback" in name:
            if equation.outvars or inner:
                raise RuntimeError(f"{name} has side effects")
            return []
        settings = equation.primitive.get_bind_params(equation.params)
        functions, settings = settings if isinstance(settings, tuple) else ((), settings)
        with equation.ctx.manager:
            made = equation.primitive.bind(*functions, *(each.array for each in given), **settings)
        arrays = made if equation.primitive.multiple_results else [made]
        blames = [self._blame(each, equation, given, scope) for each in arrays]
        if scope.is_backward:
            blames = [each and each._replace(is_past_backward=True) for each in blames]
        elif scope.is_differentiated:
            scalars = (b for a, b in zip(arrays, blames, strict=True) if b and not a.shape)
            self._in_a_loss.update(b.cause.order for b in scalars if not b.is_past_backward)
        return [*map(_Value, arrays, blames)]

    def _scan(self, settings: dict[str, Any], given: list[_Value], scope: Scope) -> list[_Value]:
        start, count = settings["num_consts"], settings["num_carry"]
        carry, steps = given[start : start + count], {}
        for index in range(settings["length"])[:: -1 if settings["reverse"] else 1]:
            rows = [_Value(each.array[index], each.blame) for each in given[start + count :]]
            rows = [each if _counts(each.array).invalid else _Value(each.array) for each in rows]
            results = self._run(settings["jaxpr"], [*given[:start], *carry, *rows], scope)
            carry, steps[index] = results[:count], results[count:]
        columns = zip(*(steps[index] for index in sorted(steps)), strict=True)
        return carry + [
            _Value(jnp.stack([each.array for each in column]), _earliest(column))
            for column in columns
        ]

    def _blame(self, array: Any, equation: Any, given: list[_Value], scope: Scope) -> Blame | None:
        if not (counts := _counts(array)).invalid:
            return None
        name, earlier = equation.primitive.name, _earliest(given)
        if earlier and earlier.is_constant:
            if name in _ONLY_MOVE or counts.has_no_nan_or_posinf:
                return earlier
        elif earlier and (name in _ONLY_MOVE or not earlier.is_unread):
            return earlier
        layer = self._layers.named(".".join(scope.names[1:])) if scope.names else None
        weight = earlier.input if earlier and earlier.is_unread else None
        if weight is not None:
            layer = self._program.weights[weight].layer
        cause = self._cause(name, array, counts, self._phase(scope))
        return Blame(replace(cause, layer=layer, **_line(equation)), weight)

    def _phase(self, scope: Scope) -> str:
        if scope.is_backward:
            return "backward"
        if not scope.is_differentiated and (self._has_backward or self._program.layer is None):
            return "optimizer" if self._has_backward or not self._program.has_backward else "input"
        return "loss" if self._has_modules and not scope.names else "forward"

    def _given(self, array: Any, position: int | None = None) -> _Value:
        if not (counts := _counts(array)).invalid:
            return _Value(array)
        is_mask = position is None or counts.has_no_nan_or_posinf
        cause = self._cause("input", np.asarray(array), counts, "input")
        return _Value(array, Blame(cause, position, is_mask, position in self._program.weights))

    def _cause(self, op: str, array: Any, counts: Counts, phase: str) -> Cause:
        self._order += 1
        found = counts, array.dtype.name, array.size
        return Cause(op, None, None, None, phase, *found, self._order, False, False)


def _line(equation: Any) -> dict[str, Any]:
    return dict(zip(("file", "line"), line_of(equation), strict=True))


def _earliest(values: Sequence[_Value]) -> Blame | None:
    blames = (each.blame for each in values if each.blame)
    return min(blames, key=lambda each: (each.is_constant, each.cause.order), default=None)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.floating))


def _counts(array: Any) -> Counts:
    if not _is_float(array) or bool(jnp.isfinite(array).all()):
        return Counts()
    host = np.asarray(array)
    return count_array(host, host.dtype.name)
