"""Probes what goes into and comes out of each module, and taps the gradients of both.

Reading a tensor is most of the cost, so none is read that another vouches for:

- the output of a bounded module, such as ReLU, whose input was read;
- on the CPU, the input of a built-in module whose output is finite;
- the gradient between two built-in modules, which make no NaN, unless an overflow is near.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from finitewatch.watching.names import Layer
from finitewatch.watching.probes import Call, Pass, Probe, Prober, Sort, Tap, readable

_MAX_DEPTH = 4
_MAX_ITEMS = 256  # of one container
_MAX_TAPS = 100_000
_PLAIN_VALUES = (bool, int, float, str, type(None))

Guarded = Callable[..., Any]


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if depth >= _MAX_DEPTH or isinstance(value, _PLAIN_VALUES):
        return
    items: Any
    if isinstance(value, tuple | list):
        items = enumerate(value)
    elif isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, Mapping) and isinstance(vars_of(value).get("data"), dict):
        items = vars_of(value)["data"].items()  # a UserDict; other mappings may load on access
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    else:
        return
    for _, (key, item) in zip(range(_MAX_ITEMS), items, strict=False):
        if not isinstance(item, _PLAIN_VALUES):
            yield from tensors_in(item, f"{path}[{key!r:.60}]", depth + 1)


def vars_of(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


class _Hook:
    """Only the autograd graph holds this, so its end is the graph's."""

    __slots__ = ("__weakref__", "_index", "_report", "_tap")
    __torch_unserializable__ = True

    def __init__(self, report: Callable[[Tap, Any], None], tap: Tap, index: int | None) -> None:
        self._report, self._tap, self._index = report, tap, index

    def __call__(self, gradients: Any) -> None:
        if not torch.compiler.is_compiling():
            self._report(self._tap, gradients if self._index is None else gradients[self._index])


class Calls:
    def __init__(self, prober: Prober, on_gradient: Callable[[Tap, Any], None]) -> None:
        self._prober = prober
        self._on_gradient = on_gradient
        self.stack: list[Call] = []
        self._seen: dict[int, tuple[Callable[[], object], int, Probe]] = {}
        self._taps: dict[tuple[int, int], Tap] = {}
        self._leaf_hooks: list[Any] = []
        self.untapped: dict[Layer, Layer] = {}  # built-in modules, and whose code used their output

    def enter(
        self, layer: Layer, args: Any, kwargs: Mapping[str, Any], into: Pass, *, is_repeat: bool
    ) -> Call:
        """`is_repeat` is for checkpointing's second forward pass, whose values are known."""
        caller = self.stack[-1] if self.stack else None
        outer_scope = caller.scope if caller else None
        is_loss = caller is None and not layer.is_model
        phase = caller.phase if caller else "loss" if is_loss else "forward"
        call = Call(layer, len(self.stack), outer_scope if layer.is_safe else layer, phase)
        named = [*enumerate(args), *kwargs.items()] if kwargs else enumerate(args)
        for key, value in named:
            for path, tensor in tensors_in(value):
                if isinstance(tensor, torch.nn.Parameter):
                    continue
                if not is_repeat:
                    self._take_input(call, caller, f"argument {key!r}{path}", tensor, into)
                call.has_input_gradient |= tensor.requires_grad
                if tap := self._tap(tensor, outer_scope, into, may_add=not layer.is_safe):
                    tap.consumers.append(call)
        self.stack.append(call)
        return call

    def leave(self, call: Call, output: Any, into: Pass, *, is_repeat: bool) -> None:
        del self.stack[call.depth :]
        scope = self.stack[-1].scope if self.stack else None
        is_at_a_border = not (call.layer.is_safe and call.has_input_gradient and scope)
        for path, tensor in tensors_in(output):
            if isinstance(tensor, torch.nn.Parameter):
                continue
            if not is_repeat:
                self._take_output(call, f"output{path}", tensor, into)
            may_add = is_at_a_border or tensor.dtype is torch.float16 or into.is_near_overflow
            if tap := self._tap(tensor, scope, into, may_add=may_add):
                tap.scope = scope
                if call not in tap.consumers:
                    call.output_taps.append(tap)
                self.untapped.pop(call.layer, None)
            elif scope and tensor.requires_grad:
                self.untapped[call.layer] = scope
        call.unread_inputs, call.only_input = [], None
        if not self.stack:
            self._seen.clear()

    def unwind(self, call: Call) -> None:
        del self.stack[call.depth :]
        if not self.stack:
            self._seen.clear()

    def forget_graphs(self) -> None:
        self._taps.clear()
        self.untapped.clear()
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def _take_input(
        self, call: Call, caller: Call | None, place: str, tensor: torch.Tensor, into: Pass
    ) -> None:
        layer, probe = call.layer, self._known(tensor)
        if probe is None:
            label = f"{place} of {layer.name or layer.type}"
            if caller is not None:
                probe = Probe(Sort.ACTIVATION, call.phase, caller.scope or caller.layer, label)
            elif tensor.grad_fn is not None:
                probe = Probe(Sort.ACTIVATION, call.phase, None, label)
            else:
                probe = Probe(Sort.ACTIVATION, "input", None, f"input ({label})")
            shows_in_output = not (layer.may_write_input or layer.is_bounded or layer.takes_masks)
            if caller is not None and shows_in_output and tensor.is_cpu:
                probe.order = self._prober.next_order()
                call.unread_inputs.append((probe, tensor))
                return
            if (probe := self._probe(probe, tensor, into)) is None:
                return
        probe.subject.append(call)
        if layer.is_bounded and not probe.counts.invalid:
            call.only_input = probe

    def _take_output(self, call: Call, label: str, tensor: torch.Tensor, into: Pass) -> None:
        if call.only_input is not None:
            self._seen[id(tensor)] = weakref.ref(tensor), _version(tensor), call.only_input
            return
        probe = self._known(tensor) or self._probe(
            Probe(Sort.ACTIVATION, call.phase, call.layer, label), tensor, into
        )
        if probe is None or call in probe.subject:
            return
        call.outputs.append(probe)
        while probe.counts.invalid and call.unread_inputs:
            if taken := self._probe(*call.unread_inputs.pop(0), into):
                taken.subject.append(call)

    def _known(self, tensor: torch.Tensor) -> Probe | None:
        seen = self._seen.get(id(tensor))
        is_same = seen is not None and seen[0]() is tensor and seen[1] == _version(tensor)
        return seen[2] if seen and is_same else None

    def _probe(self, probe: Probe, tensor: torch.Tensor, into: Pass) -> Probe | None:
        if (values := readable(tensor)) is None:
            return None
        probe.subject = []
        if len(self._seen) >= _MAX_TAPS:
            self._seen.clear()
        self._seen[id(tensor)] = weakref.ref(tensor), _version(tensor), probe
        return self._prober.take(probe, values, into)

    def _tap(
        self, tensor: torch.Tensor, scope: Layer | None, into: Pass, *, may_add: bool
    ) -> Tap | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        node = tensor.grad_fn
        key = (id(tensor), -1) if node is None else (node._sequence_nr(), tensor.output_nr)
        if key in self._taps or not may_add:
            return self._taps.get(key)
        if len(self._taps) >= _MAX_TAPS:
            self.forget_graphs()
        tap = self._taps[key] = Tap(into, scope)
        if node is None:
            self._leaf_hooks.append(tensor.register_hook(_Hook(self._on_gradient, tap, None)))
            return tap
        # On the node, not the tensor: it survives an in-place operator, and pickling skips it.
        hook = _Hook(self._on_gradient, tap, key[1])
        node.register_prehook(hook)
        into.graph[1:] = [weakref.ref(hook)]
        return tap


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)
