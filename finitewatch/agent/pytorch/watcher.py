"""One process's watcher: what to probe at each event that the patches see.

The events are called through `guard`.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from finitewatch.agent.options import Options
from finitewatch.agent.pytorch.calls import Calls
from finitewatch.agent.pytorch.exits import Exits
from finitewatch.agent.pytorch.gradients import Gradients
from finitewatch.agent.pytorch.guard import Guard
from finitewatch.agent.pytorch.loop import Loop
from finitewatch.agent.pytorch.names import Names, Parents
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.pytorch.tracer import OperatorTracer
from finitewatch.agent.pytorch.weights import Slot, Weights
from finitewatch.agent.pytorch.windows import Windows
from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.declared import Declared
from finitewatch.agent.steps.judge import Judge
from finitewatch.agent.steps.probes import Call, Layer, ProbeKind, Tap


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
        self._gradients = Gradients(self._prober, self._weights, self._calls.untapped)
        self._deep = OperatorTracer(self.guard.call, self._position, self._declared.has_operator)
        self._loop = Loop(
            prober=self._prober,
            weights=self._weights,
            judge=Judge(self._deep.learn),
            windows=self.windows,
            reporter=self._reporter,
            optimizers=optimizers,
            knows_all_optimizers=knows_all_optimizers,
            on_close=self._forget_turn,
        )
        self._is_scaler_stepping = self._is_loss_scaled = self._is_in_backward = False
        self._has_trained = False
        self._trainers: set[Layer] = set()  # modules whose `forward` holds the training loop
        self.exits = Exits(self._finish)

    def configure(self, options: Options, model: Any) -> None:
        self._options = options
        self._declared.patterns = options.expect
        self._reporter.configure(options)
        if not options.profile:
            self.windows.close(for_good=True)
        self._names.add_model(model)

    def enter(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
        stack, is_repeat = self._calls.stack, _is_in_autograd()
        if is_repeat and not (self._is_in_backward and torch.is_grad_enabled()):
            return None
        if not (is_repeat or self._is_on_own_thread() or self._may_take_over(module)):
            if next(module.parameters(), None) is not None:
                self._reporter.blind_spot(blind_spots.THREADED)
            return None
        if isinstance(module, torch.fx.GraphModule) and not (module._parameters or module._modules):
            return None  # torch.compile's own
        layer = self._names.of(module, stack[-1].layer if stack else None)
        if layer in self._trainers:
            return None
        if self.windows.is_open and not is_repeat:
            self.windows.at_call()
        if not (stack or is_repeat):
            inputs = tensors_in((args, kwargs))
            if not (layer.is_model or any(tensor.requires_grad for _, tensor in inputs)):
                return None  # a transform of the data
            self._loop.begin_pass(in_training_mode=module.training)
            self._weights.note_call(layer)
        return self._calls.enter(layer, args, kwargs, self._loop.current, is_repeat=is_repeat)

    def leave(self, call: Call, output: Any) -> None:
        if call.layer in self._trainers:
            return
        is_repeat = _is_in_autograd()
        self._calls.leave(call, output, self._loop.current, is_repeat=is_repeat)
        if not (call.depth or is_repeat):
            self._loop.end_forward()

    def unwind(self, call: Call) -> None:
        self._calls.unwind(call, self._loop.current)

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
        self._calls.forget_graphs()
        self._loop.end_backward()

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self._is_on_own_thread() and not self._is_in_backward:
            if self._calls.stack:
                self._trainers.update(call.layer for call in self._calls.stack)
                self._calls.unwind(self._calls.stack[0], self._loop.current)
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
        self._loop.set_step(step)

    def switch_modes(self) -> None:
        """Not through the guard, which would undo it on its way out."""
        deep, turns = self._deep, self._loop.turns
        if not (self._options.deep or deep.is_on) or self._calls.stack or self.guard.is_busy:
            return
        if self._is_on_own_thread() and not _is_in_autograd():
            # A turn may end only as the next begins, so the mode is on a turn early.
            is_wanted = any(
                n in self._options.deep for n in (turns.step, turns.step + turns.is_training)
            )
            deep.switch(is_wanted and not self.guard.is_off)
            self._prober.trace = deep.cause_of if deep.is_on else None

    def _exchanged(self, kind: ProbeKind, operation: str, tensors: Any) -> None:
        if not (self._is_on_own_thread() or self._is_in_backward):
            return
        self.windows.has_pipeline |= operation in ("send", "recv")
        if operation == "recv" and not (self._calls.stack or self._is_in_backward):
            self._loop.begin_pass()
        phase, layer = self._position()
        label = f"tensor {'received by' if kind is ProbeKind.RECEIVED else 'passed to'} {operation}"
        self._loop.take(kind, "forward" if phase == "loss" else phase, label, tensors, layer)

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
        for note in blind_spots.of_module(module):
            self._reporter.blind_spot(note)

    def _gradient(self, tap: Tap, gradient: Any) -> None:
        self._gradients.take_tapped(tap, gradient, self._loop.current)

    def _local_gradient(self, slot: Slot, gradient: Any) -> None:
        self._gradients.take_local(slot, gradient, self._loop.current)

    def _forget_turn(self) -> None:
        self._calls.forget_graphs()
        self._deep.forget()

    def _let_go(self) -> None:
        self._calls.stack.clear()
        self._forget_turn()
        self._loop.let_go()

    def _finish(self, exit_code: int | None) -> None:
        self.guard.call_last(self._loop.drain)
        if exit_code is not None:
            self._reporter.client.set_exit_code(exit_code)
        self._reporter.client.close()


def _is_in_autograd() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
