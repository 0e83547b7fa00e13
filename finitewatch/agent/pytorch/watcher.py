"""One process's watcher: wires the parts together, and handles each event that the patches see.

`Session` calls the event methods through `guard`.
"""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C import _functorch

from finitewatch.agent.census.copies import Copier
from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.exits import ExitHandler
from finitewatch.agent.kernels.profiler_scheduler import ProfilerScheduler
from finitewatch.agent.memory import available_bytes
from finitewatch.agent.options import Options
from finitewatch.agent.pytorch.calls import ModuleCalls
from finitewatch.agent.pytorch.capture.hooks import StepHooks
from finitewatch.agent.pytorch.capture.recorder import Recorder
from finitewatch.agent.pytorch.capture.replayer import Replayer
from finitewatch.agent.pytorch.capture.state import call_name
from finitewatch.agent.pytorch.compiled.calls import GraphCall, GraphCalls
from finitewatch.agent.pytorch.compiled.graph import CompiledGraph
from finitewatch.agent.pytorch.cuda_graphs import CudaGraphEvents
from finitewatch.agent.pytorch.deferred_calls import DeferredCalls
from finitewatch.agent.pytorch.gradients import GradientProbes
from finitewatch.agent.pytorch.guard import Guard
from finitewatch.agent.pytorch.loop import TrainingLoop
from finitewatch.agent.pytorch.names import ModuleNames, ModuleParents
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.position import JobPosition, is_in_autograd
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import unbatched
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.serving.events import ServingEvents
from finitewatch.agent.pytorch.serving.log import CallLog
from finitewatch.agent.pytorch.timing import RankTimer
from finitewatch.agent.pytorch.tracer import OperatorTracer
from finitewatch.agent.pytorch.training import TrainingEvents
from finitewatch.agent.pytorch.weights import WeightProbes, WeightSlot
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.declared import DeclaredPatterns
from finitewatch.agent.steps.probes import Call, GradientTap, Layer, Probe, ProbeKind
from finitewatch.agent.steps.step_records import StepRecordBuilder

_DEVICES = ("cpu", "cuda", "meta")
_SHARE_OF_MEMORY = 0.25  # of what the host has free, for all the GPUs of a machine together


class Watcher:
    def __init__(
        self,
        options: Options,
        parents: ModuleParents,
        optimizers: Callable[[], list[Any]],
        *,
        logs: Mapping[int, CallLog],
        timer: RankTimer,
        knows_all_optimizers: bool,
    ) -> None:
        self._options, self._logs, self._timer = options, logs, timer
        self._has_own_steps = False  # the job calls `set_step`, which overrides a trainer
        self._reporter = Reporter(options)
        self.profiler = ProfilerScheduler(self._reporter, enabled=options.profile)
        self.guard = Guard(self._reporter, self.profiler, self._abandon)
        self._declared = DeclaredPatterns(options.expect)
        self._weights = WeightProbes(
            self.guard.hook(self._local_gradient), self._declared.has_probe
        )
        self._names = ModuleNames(parents, self._new_module)
        self._prober = Prober(self._weights.update_state, self._declared.has_probe)
        self._calls = ModuleCalls(
            self._prober,
            self.guard.hook(self._gradient),
            lambda: self.note_doubt(blind_spots.TOO_MANY_ITEMS),
        )
        self._gradients = GradientProbes(self._prober, self._weights, self._calls)
        self._tracer = OperatorTracer(
            self.guard.call, lambda: self._job.place(), self._declared.has_operator
        )
        builder = StepRecordBuilder(
            self._learn,
            lambda found: self._hooks.origin_candidates(found),
            lambda model: self._names.in_order(model, self._calls.entered_before),
        )
        self._graphs = GraphCalls(
            prober=self._prober,
            calls=self._calls,
            gradients=self._gradients,
            names=self._names,
            copier=self._new_copier(),
            hook=self.guard.hook,
            passes=lambda: self._job.passes,
            is_declared=self._declared.has_operator,
            is_diverged=lambda: builder.is_diverged,
            blind_spot=self._reporter.blind_spot,
        )
        self._hooks: StepHooks = self._new_hooks(builder)
        loop = TrainingLoop(
            prober=self._prober,
            weights=self._weights,
            record_builder=builder,
            profiler=self.profiler,
            timer=timer,
            reporter=self._reporter,
            optimizers=optimizers,
            knows_all_optimizers=knows_all_optimizers,
            on_close=self._forget_turn,
            on_inferred_loss=lambda: self.training.before_update(),
            send=self._hooks.send,
        )
        self._job: JobPosition = JobPosition(loop, self._calls)
        self.training: TrainingEvents = TrainingEvents(
            job=self._job,
            prober=self._prober,
            calls=self._calls,
            gradients=self._gradients,
            weights=self._weights,
            hooks=self._hooks,
            timer=timer,
            reporter=self._reporter,
        )
        self.cuda_graphs = CudaGraphEvents(
            job=self._job,
            prober=self._prober,
            guard=self.guard,
            profiler=self.profiler,
            outputs=self._calls.final_outputs,
            stepped=self.training.optimizer_stepped,
            note_doubt=self.note_doubt,
            is_in_compiled_code=lambda: self._graphs.running is not None,
        )
        self.serving = ServingEvents(self._job, self._prober, self._names, self.profiler)
        self.deferred = DeferredCalls()
        self.guard.before_each = self._before_event
        self.exits = ExitHandler(self._finish)

    def configure(self, options: Options, model: Any) -> None:
        self._options = options
        self._declared.patterns = options.expect
        self._reporter.configure(options)
        if not options.profile:
            self.profiler.close(for_good=True)
        self._names.add_model(model)

    def note_doubt(self, note: str) -> None:
        self._job.loop.doubt = note
        self._reporter.blind_spot(note)

    def enter(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | CallLog | None:
        stack, is_repeat = self._calls.stack, is_in_autograd()
        if not (stack and self._job.is_on_own_thread) and (
            log := self._serve(module, args, kwargs)
        ):
            return log
        if not self._may_enter(module, is_repeat):
            return None
        self._calls.final_outputs.read()
        layer = self._names.of(module, stack[-1].layer if stack else None)
        if layer in self._job.loop_modules:
            return None
        given = None
        if not (stack or is_repeat):
            if not (layer.is_model or _any_requires_grad((args, kwargs))):
                return None  # a transform of the data
            self._names.add_copies()
            self._job.passes.begin_pass(in_training_mode=module.training)
            if layer.is_model and not self._hooks.is_in_function:
                name = call_name(f"{layer.model}.{layer.name}".rstrip("."))
                given = self._hooks.at_batch(name, args, kwargs, self._job.loop.steps.upcoming)
            self._note_model(module, layer)
            if self._timer.is_on and layer.is_model:
                self._timer.note_models([(module, layer)], (args, kwargs))
        call = self._calls.enter(layer, args, kwargs, self._job.passes.current, is_repeat=is_repeat)
        call.args = None if given is args else given
        self._allow_deferred_calls(is_repeat)
        return call

    def leave(self, call: Call, output: Any) -> None:
        if self.deferred.may_be_dropped and self._calls.is_uneventful(call, output):
            self._calls.skip_finished([layer for layer, _, _ in self._take_deferred_calls()])
        else:
            self._process_deferred_calls()
        if call.layer in self._job.loop_modules:
            return
        is_repeat = is_in_autograd()
        self._calls.leave(call, output, self._job.passes.current, is_repeat=is_repeat)
        if not (call.depth or is_repeat):
            self._hooks.after_model()
            self.serving.note_closely_watched(self._job.passes.current, output)
            self._job.passes.end_forward()
        self._allow_deferred_calls(is_repeat)

    def unwind(self, call: Call) -> None:
        self._calls.unwind(call, self._job.passes.current)
        if not call.depth:
            self._job.passes.current.has_raised = True
            if self._job.loop.is_in_call and not self._job.is_recording:
                self._job.passes.end_forward()

    def enter_function(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...] | None:
        """A compiled function is called. Sent only under `--capture` and in a replay."""
        is_inside = self._hooks.is_in_function or self._calls.stack or self._job.is_in_backward
        if is_inside or not self._job.is_on_own_thread:
            return None
        self._hooks.is_in_function = True
        return self._hooks.at_batch(call_name(name), args, kwargs, self._job.loop.steps.upcoming)

    def leave_function(self) -> None:
        self._hooks.is_in_function = False

    def enter_graph(self, graph: CompiledGraph, args: Sequence[Any]) -> GraphCall | None:
        if (log := self._logs.get(threading.get_ident())) is not None:
            log.doubt, self._gradients.has_compiled_code = blind_spots.NOT_RERUN, True
            return None
        is_repeat, models = is_in_autograd(), graph.models()
        if models.modules and self._job.is_outermost and self._job.loop.is_serving:
            self.serving.report()
            self._job.thread = threading.get_ident()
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
            self._names.add_copies()
            with graph.showing_weights(args):
                self._job.passes.begin_pass(
                    in_training_mode=any(each.training for each, _ in layers)
                )
            for module, layer in layers:
                self._note_model(module, layer)
            if self._timer.is_on:
                self._timer.note_models(layers, args)
        self._hooks.at_compiled_code(self._job.passes.current)
        return self._graphs.enter(
            graph,
            args,
            models.roots,
            has_model=bool(layers),
            is_repeat=is_repeat,
        )

    def leave_graph(self, call: GraphCall, args: Sequence[Any], outputs: Any) -> None:
        is_repeat = is_in_autograd()
        self._graphs.leave(call, args, outputs, is_repeat=is_repeat)
        if not (call.call.depth or is_repeat):
            # This comes first, or a job with no optimizer would be taken for a server.
            if call.request.graph.takes_gradients and not call.exits:
                self._job.has_trained = True
                self._job.passes.end_backward()
            self.serving.note_closely_watched(self._job.passes.current, outputs)
            self._job.passes.end_forward()

    def unwind_graph(self, call: GraphCall) -> None:
        self._graphs.running = None
        self.unwind(call.call)

    def in_schedule(self, is_inside: bool) -> None:
        self._calls.final_outputs.read()
        self._job.loop.hold_turn(is_inside)

    def in_shape_inference(self, is_inside: bool) -> None:
        self._job.is_paused = is_inside

    def sent(self, operation: str, tensors: Any) -> None:
        self._exchanged(
            ProbeKind.SENT if operation == "send" else ProbeKind.CONTRIBUTED, operation, tensors
        )

    def received(self, operation: str, tensors: Any) -> None:
        self._exchanged(ProbeKind.RECEIVED, operation, tensors)

    def set_step(self, step: int) -> None:
        self._calls.final_outputs.read()
        self._has_own_steps, self._job.loop.steps.is_in_trainer_step = True, False
        self._job.loop.set_step(step)

    def at_trainer_step(self, step: int, is_inside: bool) -> None:
        if not self._has_own_steps:
            self._calls.final_outputs.read()
            steps = self._job.loop.steps
            self._job.loop.set_step(step)
            steps.has_trainer, steps.is_in_trainer_step = True, is_inside

    def note_load(self) -> None:
        if self._job.is_outermost and not self._job.is_recording:
            self._weights.note_load()

    def switch_modes(self) -> None:
        """Turns `--deep` on or off. Runs outside the guard, which would undo the change."""
        tracer, turns = self._tracer, self._job.loop.turns
        if not (self._options.deep or tracer.is_on) or self._calls.stack or self.guard.is_busy:
            return
        if self._job.is_on_own_thread and not is_in_autograd():
            # A turn's end may be seen only when the next begins, so turn the mode on a turn early.
            step = self._job.loop.steps.upcoming
            is_wanted = any(n in self._options.deep for n in (step, step + turns.is_training))
            tracer.switch(is_wanted and not (self.guard.is_off or self.guard.is_recording_graph))
            self._prober.trace = tracer.cause_of if tracer.is_on else None

    def _exchanged(self, kind: ProbeKind, operation: str, tensors: Any) -> None:
        if self._job.is_paused or not self._job.is_in_step:
            return
        self._calls.final_outputs.read()
        self.profiler.has_pipeline |= operation in ("send", "recv")
        if operation == "recv" and not (self._calls.stack or self._job.is_in_backward):
            self._job.passes.begin_pass()
        phase, layer = self._job.place()
        label = f"tensor {'received by' if kind is ProbeKind.RECEIVED else 'passed to'} {operation}"
        phase, graph = "forward" if phase == "loss" else phase, self._graphs.active
        self._job.passes.take(
            kind, phase, label, tensors, layer, graph.result(phase) if graph else None
        )

    def _serve(self, module: Any, args: Any, kwargs: dict[str, Any]) -> CallLog | None:
        """Begins a log for a served model, or else lets this thread's call be watched closely."""
        if not self._job.loop.is_serving or self._job.is_recording or self._job.is_paused:
            if self.serving.has_unreported and not self._job.is_recording:
                self.serving.report()
            return None
        if is_in_autograd() or not (layer := self._names.of(module, None)).is_model:
            return None
        is_plain = not (torch._C._len_torch_dispatch_stack() or _functorch.maybe_current_level())
        needs_more = self._gradients.has_compiled_code or self._weights.has_new
        prefers_log = is_plain and not (
            needs_more or torch.is_grad_enabled() or self._options.replay
        )
        log = self.serving.enter(layer, args, kwargs, prefers_log=prefers_log)
        if log is None:
            self.serving.report()
            self._job.thread = threading.get_ident()
        return log

    def _may_enter(self, module: Any, is_repeat: bool) -> bool:
        """`is_repeat` marks activation checkpointing's second forward pass."""
        if self._job.is_paused or (
            is_repeat and not (self._job.is_in_backward and torch.is_grad_enabled())
        ):
            return False
        if not (
            is_repeat
            or self._job.is_on_own_thread
            or (module is not None and self._may_take_over(module))
        ):
            if module is not None and _has_weights(module):
                # During a call of the model, the other thread may be running a part of it.
                report = self.note_doubt if self._calls.stack else self._reporter.blind_spot
                report(blind_spots.THREADED)
            return False
        if self.profiler.is_open and not is_repeat:
            self.profiler.at_call()
        # Ignore the modules that compiled code calls internally.
        is_bare_graph = isinstance(module, torch.fx.GraphModule) and not module._modules
        return self._graphs.running is None and not (is_bare_graph and not module._parameters)

    def _allow_deferred_calls(self, is_repeat: bool) -> None:
        may_defer = self._calls.stack and not (
            is_repeat or self._prober.trace or self._job.passes.current.reads_everything
        )
        self.deferred.thread = self._job.thread if may_defer else None
        self.deferred.may_skip = bool(may_defer) and not (
            self._job.passes.current.kinds or self._declared.patterns
        )

    def _before_event(self, event: Callable[..., Any]) -> None:
        """An event may change the state that deferred calls need. `leave` handles them itself."""
        if self.deferred.thread is not None and event != self.leave:
            self._process_deferred_calls()

    def _process_deferred_calls(self) -> None:
        for layer, given, output in self._take_deferred_calls():
            self._calls.add_finished(layer, given, output, self._job.passes.current)

    def _take_deferred_calls(self) -> list[tuple[Layer, Any, Any]]:
        has_any = self.deferred.thread is not None and self._job.is_on_own_thread
        return self.deferred.take() if has_any else []

    def _note_model(self, module: Any, layer: Layer) -> None:
        self._weights.note_call(layer)
        if layer.is_model:
            self._job.passes.current.callee = layer
            self._hooks.at_model(self._names.outermost(module), self._job.passes.current)
        if _functorch.maybe_current_level() is not None:
            self.training.note_transform()
        self._tracer.is_functional = self._job.passes.current.is_functional

    def _new_copier(self) -> Copier:
        def limit() -> int:
            if self._options.copy_bytes is not None:
                return self._options.copy_bytes
            gpus = torch.cuda.device_count() if torch.cuda._initialized else 1
            sharing = max(gpus, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
            return int(_SHARE_OF_MEMORY * available_bytes() / sharing)

        return Copier(self._prober.readings, functools.cache(limit))

    def _new_hooks(self, builder: StepRecordBuilder) -> StepHooks:
        options, reporter = self._options, self._reporter
        if options.replay:
            replayer = Replayer(reporter, options.replay)
            self._tracer.on_operator = lambda *op: replayer.at_operator(self._job.place()[0], *op)
            return replayer
        if options.capture:
            copier = self._new_copier()
            return Recorder(reporter, options, self._prober, copier, lambda: builder.is_diverged)
        return StepHooks(reporter)

    def _learn(self, healthy: Sequence[Probe]) -> None:
        self._tracer.learn(healthy)
        self._graphs.learn(healthy)

    def _may_take_over(self, module: Any) -> bool:
        """Follows the loop if it has moved to this thread between turns, as in an executor."""
        is_free = not (
            self._calls.stack or self._job.is_in_backward or self._job.passes.turns.is_training
        )
        trains = module.training and torch.is_grad_enabled() and not self.profiler.is_open
        if is_free and trains and next(module.parameters(), None) is not None:
            is_alive = any(each.ident == self._job.thread for each in threading.enumerate())
            self._weights.is_shared |= self._job.has_trained and is_alive
            self._job.thread = threading.get_ident()
        return self._job.is_on_own_thread

    def _new_module(self, module: Any, layer: Layer) -> None:
        self._weights.add_module(module, layer)
        self.deferred.add_module(module, layer)
        self.serving.add_module(module, layer)
        if layer.doubt:
            self._reporter.blind_spot(layer.doubt)
        if any(
            p is not None and p.device.type not in _DEVICES for p in module._parameters.values()
        ):
            self.note_doubt(blind_spots.OTHER_DEVICE)

    def _gradient(self, tap: GradientTap, gradient: Any) -> None:
        self._gradients.take_tapped(tap, gradient, self._job.passes.current)

    def _local_gradient(self, slot: WeightSlot, gradient: Any) -> None:
        self._gradients.take_local(slot, gradient, self._job.passes.current)
        self._timer.note_gradient()

    def _forget_turn(self) -> None:
        self._calls.forget_graphs()
        self._graphs.forget_turn()
        self._tracer.forget()

    def _abandon(self) -> None:
        self.deferred.take()
        self._calls.final_outputs.forget()
        self._calls.stack.clear()
        self._forget_turn()
        self._job.loop.abandon()

    def _finish(self, exit_code: int | None) -> None:
        def drain() -> None:
            self._calls.final_outputs.read()
            passes = self._job.loop.turns.passes
            if exit_code and passes:  # the job may have died of a NaN before it had a loss
                self._hooks.before_update([Reading("", Counts(nan=1))], passes)
            self.serving.report(waits=True)
            self._job.loop.drain()

        self.guard.call_last(drain)
        self._reporter.close(exit_code)


def _has_weights(module: Any) -> bool:
    """The replicas that `nn.DataParallel` makes hold their weights as plain attributes."""
    return "_is_replica" in vars(module) or next(module.parameters(), None) is not None


def _any_requires_grad(values: Any) -> bool:
    return any(unbatched(tensor).requires_grad for _, tensor in tensors_in(values))
