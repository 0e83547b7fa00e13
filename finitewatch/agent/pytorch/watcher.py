"""One process's watcher: what to probe at each event that the patches see.

The events are called through `guard`.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from finitewatch.agent.census.copies import Copier
from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.memory import available_bytes
from finitewatch.agent.options import Options
from finitewatch.agent.pytorch.calls import Calls
from finitewatch.agent.pytorch.capture.hooks import StepHooks
from finitewatch.agent.pytorch.capture.recorder import Recorder
from finitewatch.agent.pytorch.capture.replayer import Replayer
from finitewatch.agent.pytorch.capture.state import call_name
from finitewatch.agent.pytorch.compiled.calls import GraphCall, GraphCalls
from finitewatch.agent.pytorch.compiled.graph import CompiledGraph
from finitewatch.agent.pytorch.cuda_graphs import Recording
from finitewatch.agent.pytorch.exits import Exits
from finitewatch.agent.pytorch.gradients import Gradients
from finitewatch.agent.pytorch.guard import Guard
from finitewatch.agent.pytorch.loop import Loop
from finitewatch.agent.pytorch.names import Names, Parents
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.passes import Passes
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import unbatched
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.tracer import OperatorTracer
from finitewatch.agent.pytorch.weights import Slot, Weights
from finitewatch.agent.pytorch.windows import Windows
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.declared import Declared
from finitewatch.agent.steps.judge import Judge
from finitewatch.agent.steps.probes import Call, Layer, Probe, ProbeKind, Tap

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
        self._thread = threading.get_ident()
        self._reporter = Reporter(options)
        self.windows = Windows(self._reporter, enabled=options.profile)
        self.guard = Guard(self._reporter, self.windows, self._let_go)
        self._declared = Declared(options.expect)
        self._weights = Weights(self.guard.hook(self._local_gradient), self._declared.has_probe)
        self._names = Names(parents, self._new_module)
        self._prober = Prober(self._weights.judge, self._declared.has_probe)
        self._calls = Calls(self._prober, self.guard.hook(self._gradient))
        self._gradients = Gradients(self._prober, self._weights, self._calls)
        self._deep = OperatorTracer(self.guard.call, self._position, self._declared.has_operator)
        judge = Judge(self._learn)
        self._graphs = GraphCalls(
            prober=self._prober,
            calls=self._calls,
            gradients=self._gradients,
            names=self._names,
            copier=self._new_copier(),
            hook=self.guard.hook,
            passes=lambda: self._loop,
            is_declared=self._declared.has_operator,
            is_diverged=lambda: judge.is_diverged,
            blind_spot=self._reporter.blind_spot,
        )
        self._hooks = self._new_hooks(judge)
        self._running_loop = Loop(
            prober=self._prober,
            weights=self._weights,
            judge=judge,
            windows=self.windows,
            reporter=self._reporter,
            optimizers=optimizers,
            knows_all_optimizers=knows_all_optimizers,
            on_close=self._forget_turn,
            on_stray_loss=self._before_update,
            send=self._hooks.send,
        )
        self._loop: Passes = self._running_loop  # or a recording, while a CUDA graph is captured
        self._recordings: weakref.WeakKeyDictionary[Any, Recording] = weakref.WeakKeyDictionary()
        self._transformed: dict[int, Slot] = {}
        self._is_scaler_stepping = self._is_loss_scaled = self._is_in_backward = False
        self._has_trained = self._is_paused = self._is_in_stage = False
        self._trainers: set[Layer] = set()  # modules whose `forward` holds the training loop
        self.exits = Exits(self._finish)

    def configure(self, options: Options, model: Any) -> None:
        self._options = options
        self._declared.patterns = options.expect
        self._reporter.configure(options)
        if not options.profile:
            self.windows.close(for_good=True)
        self._names.add_model(model)

    def note_gap(self, note: str) -> None:
        self._running_loop.gap = note
        self._reporter.blind_spot(note)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        stack, is_repeat = self._calls.stack, _is_in_autograd()
        if not self._may_enter(module, is_repeat):
            return None
        layer = self._names.of(module, stack[-1].layer if stack else None)
        if layer in self._trainers:
            return None
        given = None
        if not (stack or is_repeat):
            if not (layer.is_model or _any_requires_grad((args, kwargs))):
                return None  # a transform of the data
            self._loop.begin_pass(in_training_mode=module.training)
            if layer.is_model and not self._hooks.is_in_function:
                name = call_name(f"{layer.model}.{layer.name}".rstrip("."))
                given = self._hooks.at_batch(name, args, kwargs, self._running_loop.turns.step)
            self._note_model(module, layer)
        call = self._calls.enter(layer, args, kwargs, self._loop.current, is_repeat=is_repeat)
        call.args = None if given is args else given
        return call

    def leave(self, call: Call, output: Any) -> None:
        if call.layer in self._trainers:
            return
        is_repeat = _is_in_autograd()
        self._calls.leave(call, output, self._loop.current, is_repeat=is_repeat)
        if not (call.depth or is_repeat):
            self._hooks.after_model()
            self._loop.end_forward()

    def unwind(self, call: Call) -> None:
        self._calls.unwind(call, self._loop.current)

    def enter_function(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...] | None:
        """Of a compiled function, and only where steps are captured or replayed."""
        is_inside = self._hooks.is_in_function or self._calls.stack or self._is_in_backward
        if is_inside or not self._is_on_own_thread():
            return None
        self._hooks.is_in_function = True
        return self._hooks.at_batch(call_name(name), args, kwargs, self._running_loop.turns.step)

    def leave_function(self) -> None:
        self._hooks.is_in_function = False

    def enter_graph(self, graph: CompiledGraph, args: Sequence[Any]) -> GraphCall | None:
        is_repeat, models = _is_in_autograd(), graph.models()
        if not self._may_enter(next(iter(models.modules), None), is_repeat):
            return None
        layers = [(module, self._names.of(module, None)) for module in models.modules]
        layers = [(module, layer) for module, layer in layers if layer.is_model]
        if not (self._calls.stack or is_repeat):
            if not (layers or (torch.is_grad_enabled() and _any_requires_grad(args))):
                return None  # a transform of the data, or the optimizer's update
            self._loop.begin_pass(in_training_mode=any(module.training for module, _ in layers))
            for module, layer in layers:
                self._note_model(module, layer)
        self._hooks.at_compiled_code(self._loop.current)
        may_rerun = torch.is_grad_enabled() or self._has_trained  # a server needs no host memory
        return self._graphs.enter(
            graph,
            args,
            models.roots,
            has_model=bool(layers),
            is_repeat=is_repeat,
            may_rerun=may_rerun,
        )

    def leave_graph(self, call: GraphCall, outputs: Any) -> None:
        is_repeat = _is_in_autograd()
        self._graphs.leave(call, outputs, is_repeat=is_repeat)
        if not (call.call.depth or is_repeat):
            self._loop.end_forward()

    def unwind_graph(self, call: GraphCall) -> None:
        self._graphs.running = None
        self.unwind(call.call)

    def begin_capture(self) -> None:
        if self._loop is self._running_loop and (self._is_on_own_thread() or self._is_in_backward):
            self.windows.close()
            self._loop, self.guard.is_recording_graph = Recording(self._prober), True
            self._loop.was_last_updated = self._running_loop.was_last_updated

    def end_capture(self, graph: Any) -> None:
        """`graph` is None if the capture has failed."""
        recording, self._loop, self.guard.is_recording_graph = self._loop, self._running_loop, False
        if isinstance(recording, Recording):
            recording.finish()
            if graph is not None:
                self._recordings[graph] = recording
            if self._prober.readings.is_graph_partial:
                self.note_gap(blind_spots.GRAPH_PARTIAL)

    def before_replay(self, graph: Any) -> Recording | None:
        if not (self._is_on_own_thread() or self._is_in_backward):
            return None
        if (recording := self._recordings.get(graph)) is None:
            if self._graphs.running is None and not self._is_in_backward:
                self.note_gap(blind_spots.GRAPH_UNSEEN)
        elif recording.events and self._loop is self._running_loop:
            if self._is_outermost:
                recording.before_replay(self._running_loop)
            return recording
        return None

    def after_replay(self, recording: Recording) -> None:
        loop = self._running_loop
        recording.after_replay(loop, self.optimizer_stepped, is_outermost=self._is_outermost)

    def in_schedule(self, is_inside: bool) -> None:
        self._running_loop.hold_turn(is_inside)

    def in_shape_inference(self, is_inside: bool) -> None:
        self._is_paused = is_inside

    def in_stage_backward(self, is_inside: bool) -> None:
        self._is_in_stage = is_inside
        if self._is_in_backward and not is_inside:
            self.end_backward()

    def begin_grad(self, outputs: Any, gradients: Any, inputs: Any) -> bool:
        """`autograd.grad` is a backward pass under `torch.func.grad` of weights, and in a stage."""
        is_of_weights = not self._transformed.keys().isdisjoint(map(id, inputs))
        if not (is_of_weights or self._is_in_stage):
            return False
        is_loss = all(isinstance(each, torch.Tensor) and each.numel() == 1 for each in outputs)
        return self.begin_backward(outputs, None if is_loss else gradients) and is_of_weights

    def end_grad(self, inputs: Any, gradients: Any) -> None:
        for tensor, gradient in reversed(list(zip(inputs, gradients, strict=False))):
            if (slot := self._transformed.get(id(tensor))) is not None:
                self._gradients.take_local(slot, gradient, self._loop.current)
        self._transformed = {}
        self.end_backward()

    def begin_backward(self, tensors: Any, gradients: Any) -> bool:
        is_foreign = not (self._is_on_own_thread() or _is_in_autograd())
        if self._has_trained and is_foreign:
            self._weights.is_shared = True
            self._reporter.blind_spot(blind_spots.THREADED)
            return False
        if self._is_in_backward or self._calls.stack:  # checkpointing, or a model's own business
            self._weights.is_shared |= is_foreign
            return False
        self._thread, self._has_trained, loop = threading.get_ident(), True, self._loop
        if not self._is_loss_scaled:
            loop.before_loss()
        if self._reporter.is_distributed and not loop.turns.has_backward:
            self._weights.hook_parameters()
        if next(tensors_in(gradients), None):
            loop.take(ProbeKind.ACTIVATION, "forward", "output", tensors)
            loop.take(ProbeKind.GRADIENT, "backward", "given gradient", gradients)
        elif self._is_loss_scaled:
            loop.take(ProbeKind.GRADIENT, "backward", "scaled loss", tensors)
        else:
            loop.take_loss(tensors)
        self._is_loss_scaled, self._is_in_backward = False, True
        self._gradients.begin_backward()
        return True

    def end_backward(self) -> None:
        self._is_in_backward = False
        self._calls.stack.clear()
        expects_update = self._loop.was_last_updated and not self._deep.is_on
        self._gradients.end_backward(self._loop.current, expects_update=expects_update)
        self._calls.forget_reached()
        self._before_update()
        self._loop.end_backward()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self._is_on_own_thread() and not self._is_in_backward:
            if self._calls.stack:
                self._trainers.update(call.layer for call in self._calls.stack)
                self._calls.unwind(self._calls.stack[0], self._loop.current)
            if self._loop is self._running_loop:  # or it is done after each replay
                self._weights.check_updated(optimizer, self._prober, self._loop.current)
                self._gradients.after_update(self._loop.current)
            self._loop.note_step(optimizer, has_updated=not self._is_scaler_stepping)
            self._loop.close_if_all_have_stepped()

    def scaler_scales(self, loss: Any) -> None:
        if self._has_trained and not self._is_on_own_thread():
            return
        if not self._is_loss_scaled:
            self._loop.before_loss()
        if self._is_loss_scaled and self._loop.current.is_reached:
            # `autograd.grad` has run, and a penalty may carry the scaler's overflow into this.
            self._loop.take(ProbeKind.GRADIENT, "backward", "loss with a gradient penalty", loss)
        else:
            self._loop.take_loss(loss)
        self._is_loss_scaled = True

    def scaler_steps(self, optimizer: Any, is_inside: bool) -> None:
        """Optimizer hooks do not fire on a step that the scaler skips."""
        self._is_scaler_stepping, self._loop.awaits_scaler = is_inside, True
        if not is_inside:
            self._loop.note_step(optimizer, has_updated=False)

    def scaler_updated(self, scale: Any) -> None:
        self._loop.awaits_scaler = self._is_loss_scaled = False
        self._loop.take(ProbeKind.SCALE, "optimizer", "loss scale", scale)
        self._loop.close_if_all_have_stepped()

    def sent(self, operation: str, tensors: Any) -> None:
        self._exchanged(
            ProbeKind.SENT if operation == "send" else ProbeKind.CONTRIBUTED, operation, tensors
        )

    def received(self, operation: str, tensors: Any) -> None:
        self._exchanged(ProbeKind.RECEIVED, operation, tensors)

    def set_step(self, step: int) -> None:
        self._running_loop.set_step(step)

    def switch_modes(self) -> None:
        """Not through the guard, which would undo it on its way out."""
        deep, turns = self._deep, self._running_loop.turns
        if not (self._options.deep or deep.is_on) or self._calls.stack or self.guard.is_busy:
            return
        if self._is_on_own_thread() and not _is_in_autograd():
            # A turn may end only as the next begins, so the mode is on a turn early.
            is_wanted = any(
                n in self._options.deep for n in (turns.step, turns.step + turns.is_training)
            )
            deep.switch(is_wanted and not (self.guard.is_off or self.guard.is_recording_graph))
            self._prober.trace = deep.cause_of if deep.is_on else None

    def _exchanged(self, kind: ProbeKind, operation: str, tensors: Any) -> None:
        if self._is_paused or not (self._is_on_own_thread() or self._is_in_backward):
            return
        self.windows.has_pipeline |= operation in ("send", "recv")
        if operation == "recv" and not (self._calls.stack or self._is_in_backward):
            self._loop.begin_pass()
        phase, layer = self._position()
        label = f"tensor {'received by' if kind is ProbeKind.RECEIVED else 'passed to'} {operation}"
        phase, graph = "forward" if phase == "loss" else phase, self._graphs.active
        self._loop.take(kind, phase, label, tensors, layer, graph.result(phase) if graph else None)

    @property
    def _is_outermost(self) -> bool:
        return not (self._calls.stack or self._is_in_backward)

    def _may_enter(self, module: Any, is_repeat: bool) -> bool:
        """`is_repeat` is for checkpointing's second forward pass."""
        if self._is_paused or (
            is_repeat and not (self._is_in_backward and torch.is_grad_enabled())
        ):
            return False
        if not (
            is_repeat
            or self._is_on_own_thread()
            or (module is not None and self._may_take_over(module))
        ):
            if module is not None and next(module.parameters(), None) is not None:
                self._reporter.blind_spot(blind_spots.THREADED)
            return False
        if self.windows.is_open and not is_repeat:
            self.windows.at_call()
        # Compiled code calls modules of its own.
        is_bare_graph = isinstance(module, torch.fx.GraphModule) and not module._modules
        return self._graphs.running is None and not (is_bare_graph and not module._parameters)

    def _note_model(self, module: Any, layer: Layer) -> None:
        self._weights.note_call(layer)
        if layer.is_model:
            self._hooks.at_model(self._names.outermost(module), self._loop.current)
        if torch._C._functorch.maybe_current_level() is not None:
            self._transformed = self._weights.transformed()
            self._loop.current.is_functional = bool(self._transformed)

    def _before_update(self) -> None:
        witnesses = [*self._prober.losses, *self._prober.gradients]
        self._hooks.before_update(witnesses, self._loop.turns.passes)

    def _new_copier(self) -> Copier:
        def limit() -> int:
            if self._options.copy_bytes is not None:
                return self._options.copy_bytes
            gpus = torch.cuda.device_count() if torch.cuda._initialized else 1
            sharing = max(gpus, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
            return int(_SHARE_OF_MEMORY * available_bytes() / sharing)

        return Copier(self._prober.readings, functools.cache(limit))

    def _new_hooks(self, judge: Judge) -> StepHooks:
        options, reporter = self._options, self._reporter
        if options.replay:
            replayer = Replayer(reporter, options.replay)
            self._deep.on_operator = lambda *op: replayer.at_operator(self._position()[0], *op)
            return replayer
        if options.capture:
            copier = self._new_copier()
            return Recorder(reporter, options, self._prober, copier, lambda: judge.is_diverged)
        return StepHooks(reporter)

    def _learn(self, healthy: Sequence[Probe]) -> None:
        self._deep.learn(healthy)
        self._graphs.learn(healthy)

    def _is_on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _may_take_over(self, module: Any) -> bool:
        """Between turns the loop may move to another thread, as it does in an executor."""
        is_free = not (self._calls.stack or self._is_in_backward or self._loop.turns.is_training)
        trains = module.training and torch.is_grad_enabled() and not self.windows.is_open
        if is_free and trains and next(module.parameters(), None) is not None:
            is_alive = any(each.ident == self._thread for each in threading.enumerate())
            self._weights.is_shared |= self._has_trained and is_alive
            self._thread = threading.get_ident()
        return self._is_on_own_thread()

    def _position(self) -> tuple[str, Layer | None]:
        turns = self._loop.turns
        if self._calls.stack:
            return self._calls.stack[-1].phase, self._calls.stack[-1].layer
        if self._is_in_backward or (turns.passes and turns.passes[-1].has_backward):
            return "backward", None
        return "loss" if turns.is_training else "input", None

    def _new_module(self, module: Any, layer: Layer) -> None:
        self._weights.add_module(module, layer)
        if isinstance(module, torch.jit.ScriptModule):
            self._reporter.blind_spot(blind_spots.SCRIPTED)
        if any(
            p is not None and p.device.type not in _DEVICES for p in module._parameters.values()
        ):
            self._reporter.blind_spot(blind_spots.OTHER_DEVICE)

    def _gradient(self, tap: Tap, gradient: Any) -> None:
        self._gradients.take_tapped(tap, gradient, self._loop.current)

    def _local_gradient(self, slot: Slot, gradient: Any) -> None:
        self._gradients.take_local(slot, gradient, self._loop.current)

    def _forget_turn(self) -> None:
        self._calls.forget_graphs()
        self._graphs.forget_turn()
        self._deep.forget()

    def _let_go(self) -> None:
        self._calls.stack.clear()
        self._forget_turn()
        self._running_loop.let_go()

    def _finish(self, exit_code: int | None) -> None:
        def drain() -> None:
            passes = self._running_loop.turns.passes
            if exit_code and passes:  # it may have died on a NaN, before any loss
                self._hooks.before_update([Reading("", Counts(nan=1))], passes)
            self._running_loop.drain()

        self.guard.call_last(drain)
        self._reporter.close(exit_code)


def _any_requires_grad(values: Any) -> bool:
    return any(unbatched(tensor).requires_grad for _, tensor in tensors_in(values))


def _is_in_autograd() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
