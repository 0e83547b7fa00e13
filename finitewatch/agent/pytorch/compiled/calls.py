"""Follows the calls of compiled graphs, and reruns the first call with invalid results."""

import contextlib
import itertools
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from finitewatch.agent.census.copies import CannotCopyError, Copier, Copy
from finitewatch.agent.census.counts import Reading
from finitewatch.agent.pytorch.calls import ModuleCalls
from finitewatch.agent.pytorch.compiled.graph import CompiledGraph, ModulePath, Root
from finitewatch.agent.pytorch.compiled.inputs import WeakInput, take_apart
from finitewatch.agent.pytorch.compiled.request import RerunRequest
from finitewatch.agent.pytorch.compiled.rerun import MAX_SECONDS, rerun
from finitewatch.agent.pytorch.gradients import GradientProbes
from finitewatch.agent.pytorch.isolated import IsolatedThread
from finitewatch.agent.pytorch.names import ModuleNames
from finitewatch.agent.pytorch.passes import PassTracker
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.random_state import torch_states
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Call, Cause, GraphResult, Layer, Pass, Probe

_MAX_CLONED_BYTES = 64 << 20  # of the inputs that a call overwrites
_MAX_CLONED_STATE_BYTES = 16 << 10
_FREE_SECONDS = 30.0  # the time allowed for reruns of each phase, plus a share of the job's time
_SHARE = 0.005


@dataclass(slots=True, eq=False, weakref_slot=True)
class GraphCall:
    """Holds no output or autograd node: their hooks hold this object, which would make a cycle."""

    number: int
    call: Call
    request: RerunRequest  # without its inputs
    inputs: list[Any] | None
    first_node: int  # autograd's sequence number
    doubt: str | None = None
    output_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    exits: int = 0  # how many autograd nodes pass gradients out of the graph
    exits_reached: int = 0

    def result(self, label: str) -> GraphResult:
        return GraphResult(self.number, label, self.request.graph)


class GraphCalls:
    def __init__(
        self,
        *,
        prober: Prober,
        calls: ModuleCalls,
        gradients: GradientProbes,
        names: ModuleNames,
        copier: Copier,
        hook: Callable[[Callable[..., None]], Callable[..., None]],
        passes: Callable[[], PassTracker],
        is_declared: Callable[[str, Layer | None], bool],
        is_diverged: Callable[[], bool],
        blind_spot: Callable[[str], None],
    ) -> None:
        self._prober, self._gradients, self._names, self._copier = prober, gradients, names, copier
        self._passes, self._is_declared, self._is_diverged = passes, is_declared, is_diverged
        self._calls, self._blind_spot = calls, blind_spot
        self._on_output, self._on_exit = hook(self._output_reached), hook(self._exit_reached)
        self._numbers = itertools.count()
        self._thread: IsolatedThread | None = None
        self._born_at = time.monotonic()
        self._spent: dict[str, float] = defaultdict(float)
        self._open: weakref.WeakSet[GraphCall] = weakref.WeakSet()
        self._healthy_turns = 0
        # For each graph, the number of healthy turns before its first call.
        self._first_calls: weakref.WeakKeyDictionary[CompiledGraph, int] = (
            weakref.WeakKeyDictionary()
        )
        self._is_explained = False  # a rerun has found the cause of this turn's fault
        self.running: GraphCall | None = None
        self._in_backward: GraphCall | None = None

    @property
    def active(self) -> GraphCall | None:
        """The call whose forward or backward pass is running."""
        return self.running or self._in_backward

    def enter(
        self,
        graph: CompiledGraph,
        args: Sequence[Any],
        roots: dict[Root, object],
        *,
        has_model: bool,
        is_repeat: bool,
    ) -> GraphCall:
        """On the stack of module calls, the graph counts as code of the module that calls it."""
        layer = Layer(None, "compiled code", "", is_compiled=True, is_model=has_model)
        if stack := self._calls.stack:
            outer = stack[-1].layer
            layer = Layer(
                outer.name, outer.type, outer.model, is_compiled=True, is_model=outer.is_model
            )
        data = {name: args[index] for index, name in graph.data.items()}
        number = next(self._numbers)
        call = self._calls.enter(
            layer, (), data, self._current(), is_repeat=is_repeat, graph_call=number
        )
        self._thread = self._thread or IsolatedThread()
        self._gradients.has_compiled_code = True
        request = RerunRequest(
            graph=graph,
            inputs=[],
            output_gradients={},
            has_differentiable_outputs=False,
            caller=call.layer if call.depth and call.phase == "forward" else None,
            first_phase="input" if call.phase == "forward" else "loss",
            layer_of=partial(self._layer_of, roots),
            is_declared=self._is_declared,
            is_grad_enabled=torch.is_grad_enabled(),
            autocast={
                device: torch.get_autocast_dtype(device)
                for device in ("cpu", "cuda")
                if torch.is_autocast_enabled(device)
            },
            random_states=torch_states(),
            stream=None,
        )
        first_node = torch.autograd._get_sequence_nr()
        inputs = [*args]
        self.running = GraphCall(number, call, request, inputs, first_node)
        cloned = graph.mutated
        if not (request.is_grad_enabled or graph.takes_gradients):
            # A large input that inference overwrites is a cache, and a rerun writes the same slots.
            cloned = [index for index in cloned if args[index].nbytes <= _MAX_CLONED_STATE_BYTES]
            kept = tuple(index for index in graph.mutated if index not in cloned)
            self.running.request = replace(request, overwritten=kept)
        if sum(args[index].nbytes for index in cloned) > _MAX_CLONED_BYTES:
            self.running.doubt, cloned = blind_spots.INPUTS_CHANGED, []
        for index in cloned:
            inputs[index] = args[index].detach().clone().requires_grad_(args[index].requires_grad)
        return self.running

    def leave(self, call: GraphCall, args: Sequence[Any], outputs: Any, *, is_repeat: bool) -> None:
        self.running = None
        results = call.request.graph.with_updated(outputs, args)
        self._calls.leave(call.call, results, self._current(), is_repeat=is_repeat)
        made = [probe for probe in call.call.outputs if probe.layer is call.call.layer]
        for probe in made:
            probe.graph_result = call.result(probe.label)
        self._hook_backward(call, outputs)
        call.request = replace(
            call.request,
            has_differentiable_outputs=bool(call.exits),
            random_states_after=torch_states(),
        )
        final_outputs = self._calls.final_outputs
        if waiting := [probe for probe in made if probe in final_outputs.waiting]:
            final_outputs.after_reading.append(partial(self._check_outputs, call, waiting))
        self._check_outputs(call, [probe for probe in made if probe not in waiting])
        if call.inputs and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            # Checkpointing and offloading free activations, so do not keep them alive here.
            call.inputs = [
                WeakInput(each) if _is_activation(each) else each for each in call.inputs
            ]

    def learn(self, healthy: Sequence[Probe]) -> None:
        self._healthy_turns += 1
        for probe in healthy:
            if probe.graph_result is not None:
                graph, cause = probe.graph_result.graph, probe.cause
                if probe.counts.has_no_nan_or_posinf and probe.phase != "backward":
                    graph.has_masks = True
                else:
                    graph.invalid_phases.add("backward" if probe.phase == "backward" else "forward")
                if cause is not None and not cause.is_mask:
                    graph.harmless.add((cause.op, cause.file, cause.line))

    def forget_turn(self) -> None:
        self._is_explained, self._in_backward = False, None
        for call in self._open:
            call.inputs, call.output_gradients = None, {}
        self._open.clear()

    def _current(self) -> Pass:
        return self._passes().current

    def _layer_of(self, roots: dict[Root, object], path: ModulePath) -> Layer | None:
        module = path.follow(roots)
        return None if module is None else self._names.of(module, None)

    def _check_outputs(self, call: GraphCall, probes: list[Probe]) -> None:
        graph = call.request.graph
        # -Inf triggers a rerun only after a healthy turn has shown that the outputs hold no mask.
        is_known = self._healthy_turns > self._first_calls.setdefault(graph, self._healthy_turns)
        if probes and "forward" not in graph.invalid_phases:
            triggers = [probe.reading for probe in probes]
            self._copy_if(triggers, call, "forward", counts_neginf=is_known and not graph.has_masks)

    def _hook_backward(self, call: GraphCall, outputs: Any) -> None:
        """Hooks the nodes at which gradients enter and leave the graph.

        Inductor makes one autograd node per graph. Other backends, and DDP, make several.
        """
        own = range(call.first_node, torch.autograd._get_sequence_nr())
        waiting = []
        for index, output in enumerate(outputs if isinstance(outputs, tuple | list) else ()):
            node = getattr(output, "grad_fn", None)
            if node is not None and node._sequence_nr() in own:
                node.register_prehook(partial(self._on_output, call, index, output.output_nr))
                waiting.append(node)
        seen = set(waiting)
        waiting = list(seen)
        while waiting:
            node, leaving = waiting.pop(), []
            for position, (earlier, _) in enumerate(node.next_functions):
                if earlier is not None and earlier._sequence_nr() not in own:
                    leaving.append(position)
                elif earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    waiting.append(earlier)
            if leaving:
                call.exits += 1
                node.register_hook(partial(self._on_exit, call, leaving))
        self._open.add(call)

    def _output_reached(self, call: GraphCall, index: int, position: int, gradients: Any) -> None:
        self._in_backward = call
        if gradients[position] is not None and call.inputs is not None:
            call.output_gradients[index] = gradients[position]
            with contextlib.suppress(CannotCopyError):  # hold the inputs, which the node frees
                call.inputs = _held(call.inputs)

    def _exit_reached(self, call: GraphCall, leaving: list[int], gradients: Any, _: Any) -> None:
        triggers = self._gradients.take_leaving(
            call.result("backward"),
            call.call.layer,
            [gradients[position] for position in leaving],
            self._current(),
        )
        if "backward" in call.request.graph.invalid_phases:
            triggers = self._prober.losses
        if call.output_gradients:
            self._copy_if(triggers, call, "backward")
        call.exits_reached += 1
        if call.exits_reached == call.exits:
            call.exits_reached, call.output_gradients, self._in_backward = 0, {}, None
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                call.inputs = None

    def _copy_if(
        self, triggers: list[Reading], call: GraphCall, phase: str, *, counts_neginf: bool = True
    ) -> None:
        if call.inputs is None or self._is_explained or self._is_diverged():
            return
        if all(each.counts is not None and not each.counts.invalid for each in triggers):
            return
        into = self._current()
        tensors: list[torch.Tensor] = []
        try:
            if self._spent[phase] > _FREE_SECONDS + _SHARE * (time.monotonic() - self._born_at):
                raise CannotCopyError("earlier reruns have taken all the time that they may")
            inputs = take_apart(_held(call.inputs), tensors)
            gradients = take_apart(list(call.output_gradients.values()), tensors)
            copy = self._copier.copy_if(triggers, tensors, counts_neginf=counts_neginf)
        except CannotCopyError as error:
            into.reruns[call.number, phase] = blind_spots.not_rerun(error)
            self._blind_spot(f"an origin inside compiled code cannot be named: {error}")
            return
        if copy is not None:
            gradients_by_index = dict(zip(call.output_gradients, gradients, strict=True))
            request = replace(call.request, inputs=inputs, output_gradients=gradients_by_index)
            then = partial(self._rerun, request, copy, call.number, phase, call.doubt)
            self._prober.when_copied(copy, then, into)

    def _rerun(
        self,
        request: RerunRequest,
        copy: Copy,
        number: int,
        phase: str,
        doubt: str | None,
        into: Pass,
    ) -> None:
        assert self._thread is not None
        started = time.monotonic()
        found: dict[str, Cause] = {}
        failure = blind_spots.NOT_REPEATED
        try:
            if self._is_diverged():
                return
            if torch.cuda._initialized:
                request = replace(request, stream=torch.cuda.current_stream())
            found = self._thread.run(partial(rerun, request, copy.tensors()), MAX_SECONDS)
        except Exception as error:  # such as too little memory
            failure = blind_spots.not_rerun(f"{error!r:.300}")
        finally:
            copy.release()
            self._spent[phase] += time.monotonic() - started
        into.reruns[number, phase] = failure
        for label, cause in found.items():
            into.reruns[number, label] = replace(cause, doubt=cause.doubt or doubt)
        if into in self._passes().turns.passes and phase in found and not found[phase].is_declared:
            self._is_explained = True


def _is_activation(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.grad_fn is not None
        and torch._C._has_storage(value)
    )


def _held(inputs: list[Any]) -> list[Any]:
    return [each.get() if isinstance(each, WeakInput) else each for each in inputs]
