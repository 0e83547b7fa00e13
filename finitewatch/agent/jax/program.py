"""Works out from a traced function which of its results are weights, gradients and the loss."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal

from finitewatch.agent.jax.leaves import Leaf
from finitewatch.agent.jax.scopes import Scope, has_backward
from finitewatch.agent.steps.probes import Layer, ProbeKind

_MAX_OUTPUTS = 8  # of a function that trains nothing
_UPDATE_DEPTH = 8  # the operations between an old weight and its new value


class Watched(NamedTuple):
    position: int
    kind: ProbeKind
    label: str
    layer: Layer | None


@dataclass(eq=False)
class Program:
    name: str
    jaxpr: Any  # closed
    inputs: list[Leaf]
    donated: list[int]
    input_bytes: int
    has_backward: bool = False
    weights: dict[int, Watched] = field(default_factory=dict)  # among the inputs, by position
    outputs: list[Watched] | None = None  # known after the first call
    layer: Layer | None = None  # if it runs a model, but trains nothing

    @property
    def updates(self) -> bool:
        return any(each.kind is ProbeKind.WEIGHT for each in self.outputs or ())


class Layers:
    def __init__(self) -> None:
        self._layers: dict[str, Layer] = {}
        self.weight_names: set[str] = set()

    def named(self, name: str) -> Layer:
        return self._layers.get(name) or self._layers.setdefault(name, Layer(name, "", ""))

    def of_weight(self, name: str) -> Layer:
        self.weight_names.add(name)
        return self.named(name.rpartition(".")[0])


def classify(program: Program, results: list[Leaf], layers: Layers) -> None:
    jaxpr, inputs = program.jaxpr.jaxpr, program.inputs
    makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
    after_backward = _after_backward(jaxpr)
    program.has_backward = bool(after_backward)
    trainable = {
        var: position
        for position, var in enumerate(jaxpr.invars)
        if _is_float(var) and not inputs[position].is_optimizer_state
    }
    by_name = {(inputs[at].name, var.aval.shape): at for var, at in reversed(trainable.items())}
    is_update = not after_backward and any(each.is_optimizer_state for each in inputs)
    outputs, others = [], []
    for position, (var, leaf) in enumerate(zip(jaxpr.outvars, results, strict=True)):
        if isinstance(var, Literal) or var not in makers or leaf.is_optimizer_state:
            continue
        if not _is_float(var):
            continue
        is_trained = is_update or var in after_backward
        old = _old_value(var, makers, trainable) if is_trained else None
        of_gradient = by_name.get((leaf.name, var.aval.shape)) if var in after_backward else None
        if old is not None and (var.aval.shape or leaf.is_of_model):
            weight = _add_weight(program, by_name.get((leaf.name, var.aval.shape), old), layers)
            outputs.append(weight._replace(position=position))
        elif of_gradient is not None and var.aval.shape:
            weight = _add_weight(program, of_gradient, layers)
            label = f"gradient of {weight.label}"
            outputs.append(Watched(position, ProbeKind.WEIGHT_GRADIENT, label, weight.layer))
        else:
            others.append((position, var, leaf))
    if program.has_backward:
        scalars = [(at, leaf) for at, var, leaf in others if not var.aval.shape]
        named = [at for at, leaf in scalars if "loss" in leaf.name.lower()]
        unnamed = [at for at, leaf in scalars if leaf.name.isdigit() or not leaf.name]
        outputs += [Watched(at, ProbeKind.LOSS, "loss", None) for at in (named or unnamed)[:1]]
    elif not (outputs or is_update):
        outputs = _of_a_call(program, [(at, leaf) for at, _, leaf in others], layers)
    program.outputs = outputs


def _of_a_call(program: Program, results: list[tuple[int, Leaf]], layers: Layers) -> list[Watched]:
    for position, leaf in enumerate(program.inputs):
        if leaf.is_of_model or (leaf.name in layers.weight_names and not leaf.name.isdigit()):
            _add_weight(program, position, layers)
    if not program.weights:
        return []
    program.layer = Layer("", "", program.name)
    own = [(at, leaf) for at, leaf in results if not leaf.is_of_model][:_MAX_OUTPUTS]
    return [Watched(at, ProbeKind.ACTIVATION, f"output{leaf.path}", None) for at, leaf in own]


def _add_weight(program: Program, position: int, layers: Layers) -> Watched:
    name = program.inputs[position].name
    program.weights[position] = Watched(position, ProbeKind.WEIGHT, name, layers.of_weight(name))
    return program.weights[position]


def _after_backward(jaxpr: Any) -> set[Any]:
    found: set[Any] = set()
    for equation in jaxpr.eqns:
        given = (var for var in equation.invars if not isinstance(var, Literal))
        if not found.isdisjoint(given) or has_backward(equation):
            found.update(equation.outvars)
    return found


def _old_value(var: Any, makers: dict[Any, Any], trainable: dict[Any, int]) -> int | None:
    """The input that a result updates: one of its shape, that reaches it outside any gradient."""
    level = [var]
    for _ in range(_UPDATE_DEPTH):
        by_id = {id(makers[each]): makers[each] for each in level if each in makers}
        level = [
            given
            for equation in by_id.values()
            if not Scope().inside(equation).is_differentiated
            for given in equation.invars
            if not isinstance(given, Literal) and given.aval.shape == var.aval.shape
        ]
        if (
            old := next((trainable[each] for each in level if each in trainable), None)
        ) is not None:
            return old
    return None


def _is_float(var: Any) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and var.aval.size > 0
