"""One process's watcher: what to probe at each event that the patches see.

The events are called through `guard`.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from finitewatch.agent.census.copies import Copier
from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.memory import available_bytes
from finitewatch.agent.options import Options
from finitewatch.agent.pytorch.calls import Calls
from finitewatch.agent.pytorch.capture.hooks import StepHooks
from finitewatch.agent.pytorch.capture.recorder import Recorder
from finitewatch.agent.pytorch.capture.replayer import Replayer
from finitewatch.agent.pytorch.capture.state import call_name
from finitewatch.agent.pytorch.compiled.calls import GraphCall, GraphCalls
from finitewatch.agent.pytorch.compiled.graph import CompiledGraph
from finitewatch.agent.pytorch.cuda_graphs import CudaGraphs
from finitewatch.agent.pytorch.exits import Exits
from finitewatch.agent.pytorch.gradients import Gradients
from finitewatch.agent.pytorch.guard import Guard
from finitewatch.agent.pytorch.loop import Loop
from finitewatch.agent.pytorch.names import Names, Parents
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.position import Position, is_in_autograd
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.quick import QuickCalls
from finitewatch.agent.pytorch.readable import unbatched
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.tracer import OperatorTracer
from finitewatch.agent.pytorch.training import Training
from finitewatch.agent.pytorch.weights import Slot, Weights
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.declared import Declared
from finitewatch.agent.steps.probes import Call, Layer, Probe, ProbeKind, Tap
from finitewatch.agent.steps.step_records import StepRecordBuilder

_DEVICES = ("cpu", "cuda", "meta")
_SHARE_OF_MEMORY = 0.25  # of what the host has free, for all the GPUs of a machine together


class Watcher:
    def __init__(
        self,
        options: Options,
        parents: Parents,
        optimizers: Callable[[], list[Any]],
        *,
        knows_all_optimizers: bool,
    ) -> None:
        self._options = options
        self._reporter = Reporter(options)
        self.windows = ProfilerScheduler(self._reporter, enabled=options.profile)
        self.guard = Guard(self._reporter, self.windows, self._let_go)
        self._declared = Declared(options.expect)
        self._weights = Weights(self.guard.hook(self._local_gradient), self._declared.has_probe)
        self._names = Names(parents, self._new_module)
        self._prober = Prober(self._weights.judge, self._declared.has_probe)
        self._calls = Calls(self._prober, self.guard.hook(self._gradient))
        self._gradients = Gradients(self._prober, self._weights, self._calls)
        self._deep = OperatorTracer(
            self.guard.call, lambda: self._at.place(), self._declared.has_operator
        )
        judge = StepRecordBuilder(self._learn, lambda found: self._hooks.suspects(found))
        self._graphs = GraphCalls(
            prober=self._prober,
            calls=self._calls,
            gradients=self._gradients,
            names=self._names,
            copier=self._new_copier(),
            hook=self.guard.hook,
            passes=lambda: self._at.passes,
            is_declared=self._declared.has_operator,
            is_diverged=lambda: judge.is_diverged,
            blind_spot=self._reporter.blind_spot,
        )
        self._hooks: StepHooks = self._new_hooks(judge)
        loop = Loop(
            prober=self._prober,
            weights=self._weights,
            judge=judge,
            windows=self.windows,
            reporter=self._reporter,
            optimizers=optimizers,
            knows_all_optimizers=knows_all_optimizers,
            on_close=self._forget_turn,
            on_stray_loss=lambda: self.training.before_update(),
            send=self._hooks.send,
        )
        self._at: Position = Position(loop, self._calls)
        self.training: Training = Training(
            at=self._at,
            prober=self._prober,
            calls=self._calls,
            gradients=self._gradients,
            weights=self._weights,
            hooks=self._hooks,
            reporter=self._reporter,
        )
        self.cuda_graphs = CudaGraphs(
            at=self._at,
            prober=self._prober,
            guard=self.guard,
            windows=self.windows,
            outputs=self._calls.final_outputs,
            stepped=self.training.optimizer_stepped,
            note_gap=self.note_gap,
            is_in_compiled_code=lambda: self._graphs.running is not None,
        )
        self.quick = QuickCalls()
        self.guard.before_each = self._catch_up
        self.exits = Exits(self._finish)

    def configure(self, options: Options, model: Any) -> None:
        self._options = options
        self._declared.patterns = options.expect
        self._reporter.configure(options)
        if not options.profile:
            self.windows.close(for_good=True)
        self._names.add_model(model)

    def note_gap(self, note: str) -> None:
        self._at.loop.gap = note
        self._reporter.blind_spot(note)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        stack, is_repeat = self._calls.stack, is_in_autograd()
        if not self._may_enter(module, is_repeat):
            return None
        self._calls.final_outputs.read()
        layer = self._names.of(module, stack[-1].layer if stack else None)
        if layer in self._at.trainers:
            return None
        given = None
        if not (stack or is_repeat):
            if not (layer.is_model or _any_requires_grad((args, kwargs))):
                return None  # a transform of the data
            self._at.passes.begin_pass(in_training_mode=module.training)
            if layer.is_model and not self._hooks.is_in_function:
                name = call_name(f"{layer.model}.{layer.name}".rstrip("."))
                given = self._hooks.at_batch(name, args, kwargs, self._at.loop.turns.step)
            self._note_model(module, layer)
        call = self._calls.enter(layer, args, kwargs, self._at.passes.current, is_repeat=is_repeat)
        call.args = None if given is args else given
        self._allow_quick_calls(is_repeat)
        return call

    def leave(self, call: Call, output: Any) -> None:
        if call.layer in self._at.trainers:
            return
        is_repeat = is_in_autograd()
        self._calls.leave(call, output, self._at.passes.current, is_repeat=is_repeat)
        if not (call.depth or is_repeat):
            self._hooks.after_model()
            self._at.passes.end_forward()
        self._allow_quick_calls(is_repeat)

    def unwind(self, call: Call) -> None:
        self._calls.unwind(call, self._at.passes.current)

    def enter_function(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...] | None:
        """Of a compiled function, and only where steps are captured or replayed."""
        is_inside = self._hooks.is_in_function or self._calls.stack or self._at.is_in_backward
        if is_inside or not self._at.is_on_own_thread:
            return None
        self._hooks.is_in_function = True
        return self._hooks.at_batch(call_name(name), args, kwargs, self._at.loop.turns.step)

    def leave_function(self) -> None:
        self._hooks.is_in_function = False

    def enter_graph(self, graph: CompiledGraph, args: Sequence[Any]) -> GraphCall | None:
        is_repeat, models = is_in_autograd(), graph.models()
        if not self._may_enter(next(iter(models.modules), None), is_repeat):
            return None
        self._calls.final_outputs.read()
        layers = [(module, self._names.of(module, None)) for module in models.modules]
        layers = [(module, layer) for module, layer in layers if layer.is_model]
        if not (self._calls.stack or is_repeat):
            if not (layers or (torch.is_grad_enabled() and _any_requires_grad(args))):
                return None  # a transform of the data, or the optimizer's update
            if graph.weights:
                self._weights.add_optimizer(graph)
            with graph.showing_weights(args):
                self._at.passes.begin_pass(
                    in_training_mode=any(each.training for each, _ in layers)
                )
            for module, layer in layers:
                self._note_model(module, layer)
        self._hooks.at_compiled_code(self._at.passes.current)
        may_rerun = torch.is_grad_enabled() or self._at.has_trained  # a server needs no host memory
        return self._graphs.enter(
            graph,
            args,
            models.roots,
            has_model=bool(layers),
            is_repeat=is_repeat,
            may_rerun=may_rerun,
        )

    def leave_graph(self, call: GraphCall, args: Sequence[Any], outputs: Any) -> None:
        is_repeat = is_in_autograd()
        self._graphs.leave(call, args, outputs, is_repeat=is_repeat)
        if not (call.call.depth or is_repeat):
            self._at.passes.end_forward()
            if call.request.graph.takes_gradients and not call.exits:
                self._at.has_trained = True
                self._at.passes.end_backward()

    def unwind_graph(self, call: GraphCall) -> None:
        self._graphs.running = None
        self.unwind(call.call)

    def in_schedule(self, is_inside: bool) -> None:
        self._calls.final_outputs.read()
        self._at.loop.hold_turn(is_inside)

    def in_shape_inference(self, is_inside: bool) -> None:
        self._at.is_paused = is_inside

    def sent(self, operation: str, tensors: Any) -> None:
        self._exchanged(
            ProbeKind.SENT if operation == "send" else ProbeKind.CONTRIBUTED, operation, tensors
        )

    def received(self, operation: str, tensors: Any) -> None:
        self._exchanged(ProbeKind.RECEIVED, operation, tensors)

    def set_step(self, step: int) -> None:
        self._calls.final_outputs.read()
        self._at.loop.set_step(step)

    def switch_modes(self) -> None:
        """Not through the guard, which would undo it on its way out."""
        deep, turns = self._deep, self._at.loop.turns
        if not (self._options.deep or deep.is_on) or self._calls.stack or self.guard.is_busy:
            return
        if self._at.is_on_own_thread and not is_in_autograd():
            # A turn may end only as the next begins, so the mode is on a turn early.
            is_wanted = any(
                n in self._options.deep for n in (turns.step, turns.step + turns.is_training)
            )
            deep.switch(is_wanted and not (self.guard.is_off or self.guard.is_recording_graph))
            self._prober.trace = deep.cause_of if deep.is_on else None

    def _exchanged(self, kind: ProbeKind, operation: str, tensors: Any) -> None:
        if self._at.is_paused or not (self._at.is_in_step):
            return
        self._calls.final_outputs.read()
        self.windows.has_pipeline |= operation in ("send", "recv")
        if operation == "recv" and not (self._calls.stack or self._at.is_in_backward):
            self._at.passes.begin_pass()
        phase, layer = self._at.place()
        label = f"tensor {'received by' if kind is ProbeKind.RECEIVED else 'passed to'} {operation}"
        phase, graph = "forward" if phase == "loss" else phase, self._graphs.active
        self._at.passes.take(
            kind, phase, label, tensors, layer, graph.result(phase) if graph else None
        )

    def _may_enter(self, module: Any, is_repeat: bool) -> bool:
        """`is_repeat` is for checkpointing's second forward pass."""
        if self._at.is_paused or (
            is_repeat and not (self._at.is_in_backward and torch.is_grad_enabled())
        ):
            return False
        if not (
            is_repeat
            or self._at.is_on_own_thread
            or (module is not None and self._may_take_over(module))
        ):
            if module is not None and _has_weights(module):
                # During a call of the model, the other thread may be running a part of it.
                tell = self.note_gap if self._calls.stack else self._reporter.blind_spot
                tell(blind_spots.THREADED)
            return False
        if self.windows.is_open and not is_repeat:
            self.windows.at_call()
        # Compiled code calls modules of its own.
        is_bare_graph = isinstance(module, torch.fx.GraphModule) and not module._modules
        return self._graphs.running is None and not (is_bare_graph and not module._parameters)

    def _allow_quick_calls(self, is_repeat: bool) -> None:
        is_plain = (
            not (is_repeat or self._prober.trace or self._at.passes.current.is_near_overflow)
            if self._calls.stack
            else False
        )
        self.quick.thread = self._at.thread if is_plain else None

    def _catch_up(self) -> None:
        """Before every event, which may change what a quick call would need to know."""
        if self.quick.thread is not None and self._at.is_on_own_thread:
            for layer, given, output in self.quick.take():
                self._calls.add_finished(layer, given, output, self._at.passes.current)

    def _note_model(self, module: Any, layer: Layer) -> None:
        self._weights.note_call(layer)
        if layer.is_model:
            self._hooks.at_model(self._names.outermost(module), self._at.passes.current)
        if torch._C._functorch.maybe_current_level() is not None:
            self.training.note_transform()
        self._deep.is_functional = self._at.passes.current.is_functional

    def _new_copier(self) -> Copier:
        def limit() -> int:
            if self._options.copy_bytes is not None:
                return self._options.copy_bytes
            gpus = torch.cuda.device_count() if torch.cuda._initialized else 1
            sharing = max(gpus, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
            return int(_SHARE_OF_MEMORY * available_bytes() / sharing)

        return Copier(self._prober.readings, functools.cache(limit))

    def _new_hooks(self, judge: StepRecordBuilder) -> StepHooks:
        options, reporter = self._options, self._reporter
        if options.replay:
            replayer = Replayer(reporter, options.replay)
            self._deep.on_operator = lambda *op: replayer.at_operator(self._at.place()[0], *op)
            return replayer
        if options.capture:
            copier = self._new_copier()
            return Recorder(reporter, options, self._prober, copier, lambda: judge.is_diverged)
        return StepHooks(reporter)

    def _learn(self, healthy: Sequence[Probe]) -> None:
        self._deep.learn(healthy)
        self._graphs.learn(healthy)

    def _may_take_over(self, module: Any) -> bool:
        """Between turns the loop may move to another thread, as it does in an executor."""
        is_free = not (
            self._calls.stack or self._at.is_in_backward or self._at.passes.turns.is_training
        )
        trains = module.training and torch.is_grad_enabled() and not self.windows.is_open
        if is_free and trains and next(module.parameters(), None) is not None:
            is_alive = any(each.ident == self._at.thread for each in threading.enumerate())
            self._weights.is_shared |= self._at.has_trained and is_alive
            self._at.thread = threading.get_ident()
        return self._at.is_on_own_thread

    def _new_module(self, module: Any, layer: Layer) -> None:
        self._weights.add_module(module, layer)
        self.quick.add_module(module, layer)
        if layer.gap:
            self._reporter.blind_spot(layer.gap)
        if any(
            p is not None and p.device.type not in _DEVICES for p in module._parameters.values()
        ):
            self.note_gap(blind_spots.OTHER_DEVICE)

    def _gradient(self, tap: Tap, gradient: Any) -> None:
        self._gradients.take_tapped(tap, gradient, self._at.passes.current)

    def _local_gradient(self, slot: Slot, gradient: Any) -> None:
        self._gradients.take_local(slot, gradient, self._at.passes.current)

    def _forget_turn(self) -> None:
        self._calls.forget_graphs()
        self._graphs.forget_turn()
        self._deep.forget()

    def _let_go(self) -> None:
        self.quick.take()
        self._calls.final_outputs.forget()
        self._calls.stack.clear()
        self._forget_turn()
        self._at.loop.let_go()

    def _finish(self, exit_code: int | None) -> None:
        def drain() -> None:
            self._calls.final_outputs.read()
            passes = self._at.loop.turns.passes
            if exit_code and passes:  # it may have died on a NaN, before any loss
                self._hooks.before_update([Reading("", Counts(nan=1))], passes)
            self._at.loop.drain()

        self.guard.call_last(drain)
        self._reporter.close(exit_code)


def _has_weights(module: Any) -> bool:
    """The replicas that `nn.DataParallel` makes hold theirs as plain attributes."""
    return "_is_replica" in vars(module) or next(module.parameters(), None) is not None


def _any_requires_grad(values: Any) -> bool:
    return any(unbatched(tensor).requires_grad for _, tensor in tensors_in(values))
