"""One run of a traced graph, which finds the operator that began each invalid result."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.pytorch.compiled.fused_float16 import FusedFloat16
from finitewatch.agent.pytorch.compiled.graph import Place
from finitewatch.agent.pytorch.compiled.interpreter import Interpreter
from finitewatch.agent.pytorch.compiled.request import RerunRequest
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.random_state import torch_states
from finitewatch.agent.pytorch.readable import local, readable
from finitewatch.agent.pytorch.tracer import COLLECTIVES, OperatorTracer, storage_of
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Cause, Layer

_MAY_COMMUNICATE = re.compile(
    "reduce|gather|scatter|all_?(to|2)_?all|a2a|dispatch|combine|send|recv|broadcast|barrier"
    "|comm|ccl|symm_mem|shmem"
)


class GraphTracer(OperatorTracer):
    def __init__(self, request: RerunRequest, deadline: float, *, is_fused: bool) -> None:
        super().__init__(lambda work, *args: work(*args), self._where, request.is_declared)
        self._request, self.is_functional = request, True  # a rerun does no checkpointing
        self._deadline = deadline
        self._fused = FusedFloat16() if is_fused else None
        self._node_place = Place((), None, None)
        self._outer_phase = request.first_phase
        self._layer = request.caller
        self._unnamed: set[tuple[str | None, int | None]] = set()  # files and lines
        self._sent: list[Cause] = []
        self._has_faked_collective = self._has_gradients = self._reads_bad_input = False
        self._bad_inputs: set[int] = set()  # storages
        self._overwritten: set[int] = set()  # storages that hold what the job's own call wrote
        self._reads_overwritten = False
        self.random_states: dict[str, torch.Tensor] = {}  # after the forward pass

    def run(self, inputs: list[Any], output_gradients: dict[int, Any]) -> dict[str, Cause]:
        request, found = self._request, {}
        leaves = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
        for index in request.graph.mutated:  # autograd refuses to overwrite a leaf
            inputs[index] = inputs[index].clone()
        for index, each in enumerate(inputs):
            self._note_input(each, is_data=index in request.graph.data)
        self._overwritten = {storage_of(local(inputs[index])) for index in request.overwritten}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(request.is_grad_enabled))
            for device, dtype in request.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            with self:
                outputs = Interpreter(request.graph, self.enter_node).run(*inputs)
        self.random_states = torch_states()
        for path, output in tensors_in(request.graph.with_updated(outputs, inputs)):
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
        given = tensors_in((args, kwargs)) if self._bad_inputs or self._overwritten else ()
        storages = {storage_of(each) for _, each in given}
        self._reads_bad_input = not storages.isdisjoint(self._bad_inputs)
        self._reads_overwritten = not storages.isdisjoint(self._overwritten)
        if not isinstance(func, torch._ops.OpOverload):
            return self._run_whole(func, args, kwargs)
        if any(is_traceable_wrapper_subclass(each) for _, each in tensors_in((args, kwargs))):
            return NotImplemented  # the subclass dispatches again on its local tensors
        if func.namespace in COLLECTIVES:
            return self._fake_collective(func, args, kwargs)
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if func.namespace != "aten" and is_distributed and _MAY_COMMUNICATE.search(func.name()):
            raise RuntimeError(f"{func.name()} may need the other ranks")
        if kwargs.get("generator") is not None:
            kwargs["generator"] = kwargs["generator"].clone_state()
        self._has_gradients |= torch._C._current_autograd_node() is not None
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._fused.run(func, args, kwargs) if self._fused else func(*args, **kwargs)

    def _run_whole(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a higher-order operator, such as flex attention, whose parts this mode misses."""
        inherited = self._inherited((args, kwargs))
        result = func(*args, **kwargs)
        # A Triton kernel's outputs are among its `kwargs`.
        for _, tensor in tensors_in((result, kwargs.get("kwargs"))):
            values = readable(tensor)
            if values is not None and (counts := count_tensor(values)).invalid:
                self._blame(func.name(), values, counts, inherited, False)
        return result

    def _fake_collective(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns a result of the right shape, filled with this rank's own values."""
        name = func.overloadpacket.__name__
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        if func.namespace == "c10d" or not isinstance(args[0], torch.Tensor) or "out" in kwargs:
            raise RuntimeError(f"{name} needs the other ranks")
        sent = self._causes_of([args[0]])
        self._sent += sent
        self._has_faked_collective = True
        if func._schema.is_mutable:
            return args[0]
        shape = func(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), args), **kwargs)
        repeats = -(-shape.numel() // max(1, args[0].numel()))
        result = args[0].flatten().repeat(repeats)[: shape.numel()].view(shape.shape)
        if sent:
            self._set_cause(result, sent[0])
        return result

    def _note_input(self, value: Any, *, is_data: bool) -> None:
        if (values := readable(value)) is not None and (counts := count_tensor(values)).invalid:
            if counts.has_no_nan_or_posinf:
                self._set_cause(values, self._cause("input", values, counts, True))
            elif is_data:
                self._bad_inputs.add(storage_of(values))

    def _causes_of(self, tensors: Sequence[Any]) -> list[Cause]:
        return [
            replace(cause, explains_only_neginf=counts.has_no_nan_or_posinf)
            for tensor in tensors
            for cause, counts in self._inherited(tensor)
        ]

    def _cause(self, *args: Any) -> Cause:
        cause = replace(super()._cause(*args), reads_bad_input=self._reads_bad_input)
        if (cause.op, cause.file, cause.line) in self._request.graph.harmless:
            return replace(cause, is_declared=True)
        if self._reads_overwritten:
            return replace(cause, doubt=blind_spots.INPUTS_CHANGED)
        if self._has_faked_collective:
            return replace(cause, doubt=blind_spots.AFTER_COLLECTIVE)
        is_unplaced = cause.phase == "backward" and (cause.file, cause.layer) == (None, None)
        if is_unplaced or (cause.file, cause.line) in self._unnamed:
            return replace(cause, doubt=blind_spots.UNNAMED_MODULE)
        return cause

    def _where(self) -> tuple[str, Layer | None]:
        if self._has_gradients and self._request.graph.updated and not torch.is_grad_enabled():
            return "optimizer", None
        return (self._outer_phase, None) if self._layer is None else ("forward", self._layer)

    def _place(self) -> tuple[str | None, int | None, Layer | None]:
        return self._node_place.file, self._node_place.line, self._layer


def _first(causes: Sequence[Cause]) -> Cause:
    return min(causes, key=lambda c: (c.is_declared, c.is_mask, c.explains_only_neginf, c.order))
