"""A fast path that only notes the calls of built-in modules, and processes them at the next event.

After a large operator the watcher's code has left the CPU's caches, and runs ten times slower. So
consecutive calls are processed together. `ActivationProbes` would have held their tensors until
then anyway. If the next event is the return of the module that made the calls, and its output is
finite and small, those tensors would be dropped unread, so the calls need no processing at all.
"""

import weakref
from threading import get_ident
from typing import Any

import torch
from torch._C import _is_torch_function_mode_enabled

from finitewatch.agent.pytorch.wrapping import uncompiled
from finitewatch.agent.steps.probes import Layer

_MAX_NOTED = 8


class DeferredCalls:
    def __init__(self) -> None:
        self._layers: dict[int, tuple[Layer, object]] = {}  # by the module's id
        self._sequences: dict[int, object] = {}  # by id, the `nn.Sequential`s seen so far
        self._noted: list[tuple[Layer, Any, int, Any, int]] = []
        self.thread: int | None = None  # the thread whose calls may be deferred, if any
        self.may_skip = False  # whether the pass has had no invalid value, and expects none

    def add_module(self, module: Any, layer: Layer) -> None:
        if layer.is_safe_builtin and not (
            layer.may_write_input or layer.takes_masks or module._modules
        ):
            key, layers = id(module), self._layers
            layers[key] = layer, weakref.ref(module, lambda _: layers.pop(key, None))
        elif type(module) is torch.nn.Sequential:
            key, sequences = id(module), self._sequences
            sequences[key] = weakref.ref(module, lambda _: sequences.pop(key, None))

    @uncompiled
    def skips(self, module: Any) -> bool:
        """An `nn.Sequential` of built-in modules has no tensors but theirs, and needs no event."""
        return (
            self.may_skip
            and id(module) in self._sequences
            and self.thread == get_ident()
            and not (module._forward_hooks or module._forward_pre_hooks)
            and module._compiled_call_impl is None
            and "forward" not in module.__dict__
            and all(map(self._layers.__contains__, map(id, module._modules.values())))
        )

    @uncompiled
    def accepts(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """`accepts` and `note` run outside the guard, so they must do nothing that could fail."""
        return (
            self.thread == get_ident()
            and id(module) in self._layers
            and len(self._noted) < _MAX_NOTED
            and len(args) == 1
            and type(args[0]) is torch.Tensor
            and not (kwargs or module._forward_hooks or module._forward_pre_hooks)
            and module._compiled_call_impl is None
            and "forward" not in module.__dict__
            and not _is_torch_function_mode_enabled()
            and torch.is_grad_enabled()
            and args[0].requires_grad
            and not args[0].is_inference()
        )

    @uncompiled
    def note(self, module: Any, given: torch.Tensor, output: Any) -> Any:
        version = output._version if type(output) is torch.Tensor else -1
        self._noted.append((self._layers[id(module)][0], given, given._version, output, version))
        return output

    @property
    def may_be_dropped(self) -> bool:
        """A call that returns float16 gets a gradient hook, so it must be processed."""
        return bool(self.may_skip and self._noted) and not any(
            torch.float16 in (given.dtype, getattr(output, "dtype", None))
            for _, given, _, output, _ in self._noted
        )

    def take(self) -> list[tuple[Layer, Any, Any]]:
        """Each call's layer, input and output. A tensor that has been overwritten since is None."""
        noted, self._noted, self.thread = self._noted, [], None
        return [
            (layer, _unchanged(given, before), _unchanged(output, after))
            for layer, given, before, output, after in noted
        ]


def _unchanged(value: Any, version: int) -> Any:
    return value if version < 0 or value._version == version else None
