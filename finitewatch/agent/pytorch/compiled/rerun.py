"""Runs one call of a compiled graph again, an operator at a time, to find where it went wrong.

It runs the traced graph and not the job's Python code, so a module's counters, caches and hooks
are not touched. It works on copies, restores the generators, and enters no collective.
"""

import contextlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.pytorch.compiled.graph import CompiledGraph, CopiedGraph, ModulePath, Place
from finitewatch.agent.pytorch.compiled.inputs import put_together
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.random_state import set_torch_states, torch_states
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.pytorch.tracer import COLLECTIVES, OperatorTracer
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Cause, Layer

MAX_SECONDS = 120.0  # other ranks wait meanwhile, and their collectives time out after ten minutes
# Higher-order operators that only call their graph, and the position of its first argument.
_CALL_THEIR_GRAPH = {"tag_activation_checkpoint": 1, "invoke_subgraph": 2}
_MAY_COMMUNICATE = re.compile(
    "reduce|gather|scatter|all_?(to|2)_?all|a2a|dispatch|combine|send|recv|broadcast|barrier"
    "|comm|ccl|symm_mem|shmem"
)


@dataclass(frozen=True, slots=True)
class Request:
    """All that a rerun needs but the tensors."""

    graph: CompiledGraph
    inputs: list[Any]  # as `take_apart` describes them
    output_gradients: dict[int, Any]  # the same, by the output's index; empty for a forward pass
    has_differentiable_outputs: bool
    caller: Layer | None  # the module that the graph's own code belongs to
    first_phase: str  # of code outside any module, before the first has run
    layer_of: Callable[[ModulePath], Layer | None]
    is_declared: Callable[[str, Layer | None], bool]
    is_grad_enabled: bool
    autocast: Mapping[str, torch.dtype]
    random_states: Mapping[str, torch.Tensor]
    stream: Any


def rerun(request: Request, copies: Sequence[torch.Tensor]) -> dict[str, Cause]:
    """The cause of each invalid output, by its label, and the first cause of each phase."""
    with contextlib.ExitStack() as stack:
        if request.stream is not None:
            torch.cuda.set_stream(request.stream)
        stack.callback(set_torch_states, torch_states())
        set_torch_states(request.random_states)
        # Autograd's own threads may be the ones that are waiting for this.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        tensors = iter(copies)
        # A graph that returns nothing differentiable may take gradients itself.
        with_gradients = bool(request.output_gradients) or not request.has_differentiable_outputs
        inputs = put_together(request.inputs, tensors, with_gradients=with_gradients)
        given = put_together([*request.output_gradients.values()], tensors, with_gradients=False)
        return _Rerun(request).run(inputs, dict(zip(request.output_gradients, given, strict=True)))


class _Rerun(OperatorTracer):
    def __init__(self, request: Request) -> None:
        super().__init__(lambda work, *args: work(*args), self._where, request.is_declared)
        self._request, self.is_functional = request, True  # checkpointing is left out here
        self._deadline = time.monotonic() + MAX_SECONDS
        self._node_place = Place((), None, None)
        self._outer_phase = request.first_phase
        self._layer = request.caller
        self._unnamed: set[tuple[str | None, int | None]] = set()  # files and lines
        self._sent: list[Cause] = []
        self._has_stand_ins = False

    def run(self, inputs: list[Any], output_gradients: dict[int, Any]) -> dict[str, Cause]:
        request, found = self._request, {}
        for each in inputs:
            self._note_mask(each)
        leaves = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
        for index in request.graph.mutated:  # autograd refuses to overwrite a leaf
            inputs[index] = inputs[index].clone()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(request.is_grad_enabled))
            for device, dtype in request.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            with self:
                outputs = _Interpreter(request.graph, self).run(*inputs)
        for path, output in tensors_in(outputs):
            if causes := self._causes_of([output]):
                found[f"output{path}"] = causes[0]
        forward = [each for each in (*self._sent, *found.values()) if not each.is_mask]
        if forward:
            found["forward"] = _first(forward)
        if output_gradients:
            roots = [outputs[index] for index in output_gradients]
            with self:
                gradients = torch.autograd.grad(
                    roots, leaves, list(output_gradients.values()), allow_unused=True
                )
            if backward := [*self._sent, *self._causes_of(gradients)]:
                found["backward"] = _first(backward)
        return found

    def enter_node(self, place: Place) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        self._node_place, self._layer = place, self._request.caller
        layer = None
        for path in place.modules:
            layer = path and self._request.layer_of(path)
            if layer is not None and layer.is_model:
                self._layer, self._outer_phase = layer, "loss"
        if place.modules and layer is None:
            self._unnamed.add((place.file, place.line))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if not isinstance(func, torch._ops.OpOverload):
            return self._run_whole(func, args, kwargs)
        if any(is_traceable_wrapper_subclass(each) for _, each in tensors_in((args, kwargs))):
            return NotImplemented  # it comes again as the operators on this rank's tensors
        if func.namespace in COLLECTIVES:
            return self._stand_in(func, args, kwargs)
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if func.namespace != "aten" and is_distributed and _MAY_COMMUNICATE.search(func.name()):
            raise RuntimeError(f"{func.name()} may need the other ranks")
        if kwargs.get("generator") is not None:
            kwargs["generator"] = kwargs["generator"].clone_state()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _run_whole(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A higher-order operator, such as flex attention, whose parts this mode does not see."""
        inherited = self._inherited((args, kwargs))
        result = func(*args, **kwargs)
        for _, tensor in tensors_in((result, kwargs.get("kwargs"))):  # a Triton kernel's are there
            if (values := readable(tensor)) is not None and (
                counts := count_tensor(values)
            ).invalid:
                self._blame(func.name(), values, counts, inherited, False)
        return result

    def _stand_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A result of the right shape, filled with this rank's own values."""
        name = func.overloadpacket.__name__
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if func.namespace == "c10d" or not isinstance(args[0], torch.Tensor) or "out" in kwargs:
            raise RuntimeError(f"{name} needs the other ranks")
        sent = self._causes_of([args[0]])
        self._sent += sent
        self._has_stand_ins = True
        if func._schema.is_mutable:
            return args[0]
        shape = func(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), args), **kwargs)
        repeats = -(-shape.numel() // max(1, args[0].numel()))
        result = args[0].flatten().repeat(repeats)[: shape.numel()].view(shape.shape)
        if sent:
            self._set_cause(result, sent[0])
        return result

    def _note_mask(self, value: Any) -> None:
        values = readable(value)
        if values is not None and (counts := count_tensor(values)).neginf == counts.invalid > 0:
            self._set_cause(values, self._cause("input", values, counts, True))

    def _causes_of(self, tensors: Sequence[Any]) -> list[Cause]:
        return [
            replace(cause, explains_only_neginf=counts.is_at_most_neginf)
            for tensor in tensors
            for cause, counts in self._inherited(tensor)
        ]

    def _cause(self, *args: Any) -> Cause:
        cause = super()._cause(*args)
        if (cause.op, cause.file, cause.line) in self._request.graph.harmless:
            return replace(cause, is_declared=True)
        if self._has_stand_ins:
            return replace(cause, gap=blind_spots.AFTER_COLLECTIVE)
        if (cause.file, cause.line) in self._unnamed:
            return replace(cause, gap=blind_spots.UNNAMED_MODULE)
        return cause

    def _where(self) -> tuple[str, Layer | None]:
        return (self._outer_phase, None) if self._layer is None else ("forward", self._layer)

    def _place(self) -> tuple[str | None, int | None, Layer | None]:
        return self._node_place.file, self._node_place.line, self._layer


class _Interpreter(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: CopiedGraph, tracer: _Rerun) -> None:
        super().__init__(torch.nn.Module(), graph=graph.graph)
        self.extra_traceback = False
        self._copied, self._tracer = graph, tracer

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            self._tracer.enter_node(self._copied.places[node])
        return super().run_node(node)

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        value = self._copied.attributes[target]
        return value.detach().clone() if isinstance(value, torch.Tensor) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        start = _CALL_THEIR_GRAPH.get(getattr(target, "__name__", ""))
        if start and (subgraph := self._copied.subgraphs.get(id(args[0]))):
            return _Interpreter(subgraph, self._tracer).run(*args[start:])
        return target(*args, **kwargs)

    def call_module(self, target: str, args: Any, kwargs: Any) -> Any:
        raise RuntimeError(f"the module {target} is not traced, and may change the job's state")


def _first(causes: Sequence[Cause]) -> Cause:
    return min(
        causes,
        key=lambda cause: (
            cause.is_declared,
            cause.is_mask,
            cause.explains_only_neginf,
            cause.order,
        ),
    )
