"""Keeps the stack of module calls, and hooks the gradients at module boundaries.

Safe built-in modules make NaN in the backward pass only by overflow, so no gradient is probed
between two of them unless an overflow is near.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from finitewatch.agent.pytorch.activations import ActivationProbes
from finitewatch.agent.pytorch.final_outputs import FinalOutputs
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable, unbatched
from finitewatch.agent.pytorch.wrapping import uncompiled
from finitewatch.agent.steps.probes import Call, GradientTap, Layer, Pass

_MAX_TAPS = 100_000
_SMALL = 1e8  # a magnitude below which `Pass.is_near_overflow` stays false


class _Hook:
    """Only the autograd graph holds a hook, so a weak reference shows when the graph is freed."""

    __slots__ = ("__weakref__", "_index", "_report", "_tap")
    __torch_unserializable__ = True

    def __init__(
        self, report: Callable[[GradientTap, Any], None], tap: GradientTap, index: int | None
    ) -> None:
        self._report, self._tap, self._index = report, tap, index

    @uncompiled
    def __call__(self, gradients: Any) -> None:
        if not torch.compiler.is_compiling():
            self._report(self._tap, gradients if self._index is None else gradients[self._index])


class ModuleCalls:
    def __init__(
        self,
        prober: Prober,
        on_gradient: Callable[[GradientTap, Any], None],
        on_too_many_items: Callable[[], None],
    ) -> None:
        self._prober = prober
        self._on_too_many_items = on_too_many_items
        self._on_gradient = on_gradient
        self.stack: list[Call] = []
        self.final_outputs = FinalOutputs(prober)
        self._activations = ActivationProbes(prober, self.final_outputs)
        self._taps: dict[tuple[int, int, int], GradientTap] = {}
        self._leaf_hooks: list[tuple[GradientTap, Any]] = []
        self.entered: dict[Layer, None] = {}  # in this turn, in order
        self.entered_before: dict[Layer, None] = {}  # in the last turn that called any
        self.untapped: dict[Layer, Layer] = {}  # built-in module -> the module that used its output

    def enter(
        self,
        layer: Layer,
        args: Any,
        kwargs: Mapping[str, Any],
        into: Pass,
        *,
        is_repeat: bool,
        graph_call: int | None = None,
    ) -> Call:
        """`is_repeat` marks activation checkpointing's second forward pass, which is not read."""
        caller = self.stack[-1] if self.stack else None
        outer_scope = caller.scope if caller else None
        is_loss = caller is None and not layer.is_model
        phase = caller.phase if caller else "loss" if is_loss else "forward"
        call = Call(
            layer,
            len(self.stack),
            outer_scope if layer.is_safe_builtin else layer,
            phase,
            self._prober.order + 1,
            graph_call,
        )
        named = [*enumerate(args), *kwargs.items()] if kwargs else enumerate(args)
        for key, value in named:
            for path, tensor in self._activations_in(value, in_objects=caller is None):
                if not is_repeat:
                    self._activations.take_input(
                        call, caller, f"argument {key!r}{path}", tensor, into
                    )
                call.has_input_gradient |= tensor.requires_grad
                if tap := self._tap(tensor, outer_scope, into, may_add=not layer.is_safe_builtin):
                    tap.consumers.append(call)
        self.stack.append(call)
        if layer.model_id:  # skip modules made on the fly, whose number has no bound
            self.entered[layer] = None
        return call

    def leave(self, call: Call, output: Any, into: Pass, *, is_repeat: bool) -> None:
        del self.stack[call.depth :]
        scope = self.stack[-1].scope if self.stack else None
        is_at_a_border = not (call.layer.is_safe_builtin and call.has_input_gradient and scope)
        for path, tensor in self._activations_in(output):
            if not is_repeat:
                self._activations.take_output(call, f"output{path}", tensor, into)
            may_add = is_at_a_border or tensor.dtype is torch.float16 or into.is_near_overflow
            if tap := self._tap(tensor, scope, into, may_add=may_add):
                tap.scope = scope
                if call not in tap.consumers:
                    call.output_taps.append(tap)
                self.untapped.pop(call.layer, None)
            elif scope and tensor.requires_grad:
                self.untapped[call.layer] = scope
        self._activations.end_call(call, into)
        self._prober.read_ahead = None

    def tap_gradients(self, gradients: Any, into: Pass) -> None:
        """For the results of `autograd.grad` that the loss will use, as in a gradient penalty."""
        for _, tensor in self._activations_in(gradients):
            self._tap(tensor, self.stack[-1].scope if self.stack else None, into, may_add=True)

    def add_finished(self, layer: Layer, given: Any, output: Any, into: Pass) -> None:
        """Processes a call of a built-in module that `DeferredCalls` has noted."""
        with torch.enable_grad():
            call = self.enter(layer, (given,), {}, into, is_repeat=False)
            self.leave(call, output, into, is_repeat=False)
        if output is None and call.scope:
            self.untapped[layer] = call.scope

    def is_uneventful(self, call: Call, output: Any) -> bool:
        """Whether a custom inner module has returned one tensor that is far from an overflow."""
        is_plain = type(output) is torch.Tensor and output.dtype is not torch.float16
        if not (is_plain and call.depth and call.scope is call.layer and self.stack[-1:] == [call]):
            return False
        if (values := readable(output)) is None or not self._prober.answers_at_once(values):
            return False
        reading = self._prober.readings.take(values)
        self._prober.read_ahead, counts = (values, reading), reading.counts
        return counts is not None and not counts.invalid and counts.abs_max < _SMALL

    def skip_finished(self, layers: list[Layer]) -> None:
        """Keeps only what `add_finished` would have kept of the calls in an uneventful module."""
        self.entered |= {layer: None for layer in layers if layer.model_id}
        self.untapped.update(dict.fromkeys(layers, self.stack[-1].layer))

    def unwind(self, call: Call, into: Pass) -> None:
        del self.stack[call.depth :]
        self._activations.read_held(into)  # the module may have raised on a NaN
        self._activations.end_call(call, into)

    def forget_graphs(self) -> None:
        self._taps.clear()
        self.untapped.clear()
        self.entered_before, self.entered = self.entered or self.entered_before, {}
        while self._leaf_hooks:
            self._leaf_hooks.pop()[1].remove()

    def forget_reached(self) -> None:
        """Removes the hooks that have fired. A pipeline's other micro-batches still need theirs."""
        self._taps.clear()
        for tap, handle in self._leaf_hooks:
            if tap.is_reached:
                handle.remove()
        self._leaf_hooks = [each for each in self._leaf_hooks if not each[0].is_reached]

    def _tap(
        self, tensor: torch.Tensor, scope: Layer | None, into: Pass, *, may_add: bool
    ) -> GradientTap | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        node = tensor.grad_fn
        # Node numbers are per thread, and checkpointing repeats a pass on autograd's thread.
        number = -id(tensor) if node is None else node._sequence_nr()
        key = number, tensor.output_nr, threading.get_ident()
        if key in self._taps or not may_add:
            return self._taps.get(key)
        if len(self._taps) + len(self._leaf_hooks) >= _MAX_TAPS:
            self.forget_graphs()
        tap = self._taps[key] = GradientTap(into, scope)
        if node is None:
            self._leaf_hooks.append(
                (tap, tensor.register_hook(_Hook(self._on_gradient, tap, None)))
            )
            return tap
        # Hook the node, not the tensor: that survives in-place operators, and is not pickled.
        hook = _Hook(self._on_gradient, tap, key[1])
        node.register_prehook(hook)
        into.graph[1:] = [weakref.ref(hook)]
        return tap

    def _activations_in(
        self, value: Any, *, in_objects: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        found = tensors_in(value, on_limit=self._on_too_many_items, in_objects=in_objects)
        for path, tensor in found:
            if not isinstance(tensor, torch.nn.Parameter):
                yield path, unbatched(tensor)
