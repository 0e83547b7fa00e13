"""Names each module as `named_modules()` of its outermost parent does.

Modules and parameters are referenced only weakly.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from finitewatch.agent.steps import blind_spots
from finitewatch.agent.steps.probes import Layer

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "split_gm")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_BOUNDED = (
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity, nn.Flatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)
_MAX_COPIES = 65_536
_DIVIDING = ("distance", "loss", "transformer")


class _ByIdentity:
    """A weak map keyed by `id`, since a module may be a dataclass and so not hashable."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Any]] = {}

    def get(self, module: nn.Module) -> Any:
        entry = self._entries.get(id(module))
        return entry and entry[1]

    def set(self, module: nn.Module, value: Any) -> None:
        key, entries = id(module), self._entries
        entries[key] = weakref.ref(module, lambda _: entries.pop(key, None)), value


class ModuleParents:
    """Finds a module's model. A job may call `model.encoder(x)`, and never `model(x)`."""

    def __init__(self) -> None:
        self._parents = _ByIdentity()
        self._copies: deque[Callable[[], nn.Module | None]] = deque(maxlen=_MAX_COPIES)

    def note_copy(self, module: nn.Module) -> None:
        """A copy's children are set without the hook that calls `note`."""
        for child in vars(module).get("_modules", {}).values():
            if child is not None:
                self.note(module, child)
        self._copies.append(weakref.ref(module))

    def take_copies(self) -> list[nn.Module]:
        copies = (self._copies.popleft()() for _ in range(len(self._copies)))
        return [each for each in copies if each is not None]

    def note(self, parent: nn.Module, child: nn.Module) -> None:
        # Keep the first parent: `layers[:2]` makes a new container at each call.
        if self._parent(child) is None:
            self._parents.set(child, weakref.ref(parent))

    def outermost(self, module: nn.Module) -> nn.Module:
        seen = {id(module)}
        while (parent := self._parent(module)) is not None and id(parent) not in seen:
            seen.add(id(module := parent))
        return module

    def _parent(self, child: nn.Module) -> nn.Module | None:
        reference = self._parents.get(child)
        parent = reference and reference()
        holds = parent is not None and any(each is child for each in parent._modules.values())
        return parent if holds else None


class ModuleNames:
    def __init__(self, parents: ModuleParents, on_new: Callable[[nn.Module, Layer], None]) -> None:
        self._parents = parents
        self._on_new = on_new
        self._layers = _ByIdentity()
        self._defined: dict[str, list[str]] = {}  # the names in the latest model of each class

    def of(self, module: nn.Module, caller: Layer | None) -> Layer:
        if (layer := self._layers.get(module)) is not None:
            return layer  # type: ignore[no-any-return]
        outermost = self._parents.outermost(module)
        if caller is not None and outermost is module and not _has_parameters(module):
            # A module made on the fly, as in `nn.Softmax(-1)(x)`, counts as its caller's code.
            return Layer(caller.name, caller.type, caller.model, takes_masks=_takes_masks(module))
        self.add_model(outermost)
        return self._layers.get(module) or Layer(None, type(module).__name__, "")

    def outermost(self, module: nn.Module) -> nn.Module:
        return self._parents.outermost(module)

    def add_copies(self) -> None:
        for copy in reversed(self._parents.take_copies()):  # a parent is restored last
            if self._layers.get(copy) is None:
                self.add_model(self._parents.outermost(copy))

    def known(self, module: nn.Module) -> Layer | None:
        return self._layers.get(module)  # type: ignore[no-any-return]

    def in_order(self, model: str, called: Iterable[Layer]) -> list[str]:
        """Compiled code calls no module, so those that were not called follow as defined."""
        own = [layer.name for layer in called if layer.name and layer.model == model]
        return own + self._defined.get(model, [])

    def add_model(self, outermost: nn.Module) -> None:
        model, is_model = _class_of(outermost).__name__, _has_parameters(outermost)
        modules = list(walk(outermost, "", set()))
        self._defined[model] = [name for name, _ in modules]
        for name, module in modules:
            if self._layers.get(module) is None:
                kind = _class_of(module)
                is_loss = isinstance(module, nn.modules.loss._Loss)
                layer = Layer(
                    name if is_model else None,
                    kind.__name__,
                    model,
                    is_safe_builtin=type(module) is kind and _is_safe_builtin(kind),
                    takes_masks=is_loss or _takes_masks(module),
                    is_bounded=type(module) in _BOUNDED and not module._forward_hooks,
                    may_write_input=not _is_safe_builtin(kind) or bool(vars(module).get("inplace")),
                    model_id=id(outermost),
                    is_model=is_model,
                    doubt=_doubt(module),
                )
                self._layers.set(module, layer)
                self._on_new(module, layer)


def walk(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield name, module
    for key, child in module._modules.items():
        if child is not None and id(child) not in seen:
            path = name if _is_wrapping(module, key) else f"{name}.{key}".removeprefix(".")
            yield from walk(child, path, seen)


def _is_wrapping(module: nn.Module, key: str) -> bool:
    if isinstance(module, torch.fx.GraphModule) and re.fullmatch(r"submod_\d+", key):
        return True  # a stage of a pipeline that was split by tracing
    return key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL))


def unwrapped(module: nn.Module) -> nn.Module:
    inner = (child for key, child in module._modules.items() if _is_wrapping(module, key))
    return module if (child := next(inner, None)) is None else unwrapped(child)


def _class_of(module: nn.Module) -> type:
    """The module's original class. `fully_shard` replaces it, for example Block with FSDPBlock."""
    kind = type(unwrapped(module))
    bases = kind.__bases__
    is_generated = kind.__module__.startswith("torch.distributed") and len(bases) == 2
    return bases[1] if is_generated and kind.__name__.endswith(bases[1].__name__) else kind


def _doubt(module: nn.Module) -> str | None:
    if isinstance(module, torch.fx.GraphModule) and module._modules:
        calls = (node for node in module.graph.nodes if node.op in ("call_function", "call_method"))
        stacks = (node.meta.get("nn_module_stack", {}).values() for node in calls)
        if any(path for stack in stacks for path, _ in stack):
            return blind_spots.FLATTENED
    return blind_spots.SCRIPTED if isinstance(module, ScriptModule) else None


def _has_parameters(module: nn.Module) -> bool:
    return any(each._parameters for _, each in walk(module, "", set()))


def _is_safe_builtin(kind: type) -> bool:
    home, _, family = kind.__module__.rpartition(".")
    is_builtin = home == "torch.nn.modules" and family not in _DIVIDING
    return is_builtin and kind is not torch.nn.MultiheadAttention and "LPPool" not in kind.__name__


def _takes_masks(module: nn.Module) -> bool:
    return "softmax" in type(module).__name__.lower()
