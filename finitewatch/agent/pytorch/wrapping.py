"""Replaces functions of PyTorch with wrappers that torch.compile leaves alone."""

import functools
import sys
from collections.abc import Callable
from importlib import machinery
from types import ModuleType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Makes Dynamo skip the function, which it would otherwise compile after a graph break."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def replace(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.wraps(getattr(owner, name))(uncompiled(wrapper)))

    return replace


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Patches a module when the job imports it. Importing it here could cost every job seconds."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, patch))


class _ImportHook:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = machinery.PathFinder.find_spec(name, path) if name == self._name else None
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            loader.exec_module = execute_and_patch
        return spec
