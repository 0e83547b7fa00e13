"""Where PyTorch is made to tell the watcher what the job does. Nothing here changes a result.

`Module.__call__` is wrapped rather than hooked: a global hook misses keyword inputs, turns off
fast paths, and is traced by torch.compile. Each wrapper steps aside while the compiler traces.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from finitewatch.agent.pytorch.session import Session

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """After a graph break, torch.compile would take the wrapper for code of the job's."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def replace(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.wraps(getattr(owner, name))(uncompiled(wrapper)))

    return replace


def install(session: Session) -> None:
    from finitewatch.agent.pytorch.collectives import patch_collectives

    uncompiled(Session.tell)
    _patch_modules(session)
    _patch_backward(session)
    _patch_optimizers(session)
    _patch_scaler(session)
    _patch_profilers(session)
    patch_collectives(session)
    os.register_at_fork(before=session.before_fork, after_in_child=session.after_fork)


def _patch_modules(session: Session) -> None:
    original, tell = torch.nn.Module.__call__, session.tell

    @wrap(torch.nn.Module, "__call__")
    def _(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or eval_frame.get_eval_frame_callback() is not None:
            return original(self, *args, **kwargs)
        call = session.enter(self, args, kwargs)
        if call is None:
            return original(self, *args, **kwargs)
        try:
            output = original(self, *args, **kwargs)
        except BaseException:
            tell("unwind", call)
            raise
        tell("leave", call, output)
        return output

    @uncompiled
    def on_registration(parent: Any, _: str, child: Any) -> None:
        if not is_compiling() and child is not None:
            session.parents.note(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)


def _patch_backward(session: Session) -> None:
    original = torch.autograd.backward

    @wrap(torch.autograd, "backward")
    def _(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not session.tell("begin_backward", tensors, grad_tensors, start=True):
            return original(tensors, grad_tensors, *args, **kwargs)
        try:
            return original(tensors, grad_tensors, *args, **kwargs)
        finally:
            session.tell("end_backward")


def _patch_optimizers(session: Session) -> None:
    original = torch.optim.Optimizer.__init__

    @wrap(torch.optim.Optimizer, "__init__")
    def _(self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_compiling():
            session.add_optimizer(self)

    @uncompiled
    def after_step(optimizer: Any, *_: Any) -> None:
        if not is_compiling():
            session.add_optimizer(optimizer)
            session.tell("optimizer_stepped", optimizer)

    register_optimizer_step_post_hook(after_step)


def _patch_scaler(session: Session) -> None:
    scaler = torch.amp.GradScaler
    scale, step, update = scaler.scale, scaler.step, scaler.update

    @wrap(scaler, "scale")
    def _scale(self: Any, outputs: Any) -> Any:
        if not is_compiling() and self._enabled:
            session.tell("scaler_scales", outputs, start=True)
        return scale(self, outputs)

    @wrap(scaler, "step")
    def _step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._enabled:
            return step(self, optimizer, *args, **kwargs)
        session.tell("scaler_steps", optimizer, True)
        try:
            return step(self, optimizer, *args, **kwargs)
        finally:
            session.tell("scaler_steps", optimizer, False)

    @wrap(scaler, "update")
    def _update(self: Any, *args: Any, **kwargs: Any) -> None:
        update(self, *args, **kwargs)
        if not is_compiling() and self._enabled:
            session.tell("scaler_updated", self._scale)


def _patch_profilers(session: Session) -> None:
    profiler = torch.autograd.profiler

    def stand_aside_for(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wrap(owner, name)
        def _(self: Any) -> Any:
            if getattr(self, "enabled", True):
                session.stand_aside()
            return original(self)

    stand_aside_for(profiler.profile, "_prepare_trace")
    stand_aside_for(profiler.emit_nvtx, "__enter__")
    stand_aside_for(profiler.emit_itt, "__enter__")
