"""Installs the patches, and holds those for modules, autograd, optimizers and CUDA graphs.

`Module.__call__` is wrapped rather than hooked: a global hook misses keyword inputs, turns off fast
paths, and is traced by torch.compile. While the compiler traces, each wrapper only calls the
original.
"""

import functools
import inspect
import math
import os
import sys
from threading import get_ident
from typing import Any

import torch
from torch import compiler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from finitewatch.agent.pytorch.patches.collectives import patch_collectives
from finitewatch.agent.pytorch.patches.compiler import patch_compiler
from finitewatch.agent.pytorch.patches.pipelines import patch_pipelines
from finitewatch.agent.pytorch.patches.trainers import patch_trainers
from finitewatch.agent.pytorch.serving.log import CallLog
from finitewatch.agent.pytorch.session import Session
from finitewatch.agent.pytorch.wrapping import uncompiled, wrap

_OPERATORS = "torch._higher_order_ops"  # `torch.cond` and its like cannot run without the compiler


def install(session: Session) -> None:
    _patch_modules(session)
    _patch_backward(session)
    _patch_optimizers(session)
    _patch_scaler(session)
    _patch_clipping(session)
    _patch_copies(session)
    _patch_profilers(session)
    _patch_cuda_graphs(session)
    patch_collectives(session)
    patch_compiler(session)
    patch_pipelines(session)
    patch_trainers(session)
    if session.options.capture or session.options.replay:
        _patch_compiled_functions(session)
    os.register_at_fork(before=session.before_fork, after_in_child=session.after_fork)


def _patch_modules(session: Session) -> None:
    original, dispatch, logs = torch.nn.Module.__call__, session.dispatch, session.logs
    foreign = None if original is torch.nn.Module._wrapped_call_impl else original

    @wrap(torch.nn.Module, "__call__")
    def _(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or compiler._is_compiling_flag:  # `is_compiling`, but faster
            return original(self, *args, **kwargs)
        if logs and (log := logs.get(get_ident())) is not None:
            return log.call(self, args, kwargs, foreign)
        if (deferred := session.deferred) is not None:
            if deferred.accepts(self, args, kwargs):
                return deferred.note(self, args[0], original(self, *args))
            if deferred.skips(self):
                return original(self, *args, **kwargs)
        call = session.enter(self, args, kwargs)
        if call is None:
            return original(self, *args, **kwargs)
        if type(call) is CallLog:
            output, logs[get_ident()] = None, call
            try:
                output = call.call(self, args, kwargs, foreign)
                return output
            finally:
                del logs[get_ident()]
                dispatch("serving.leave", call, output)
        try:
            output = original(self, *(call.args or args), **kwargs)
        except BaseException:
            dispatch("unwind", call)
            raise
        dispatch("leave", call, output)
        return output

    # If Dynamo was imported first, it would mistake the wrapper for the job's code and trace it.
    for name in ("torch._dynamo.utils", "torch._dynamo.variables.nn_module"):
        if getattr(sys.modules.get(name), "unpatched_nn_module_call", None) is original:
            vars(sys.modules[name])["unpatched_nn_module_call"] = torch.nn.Module.__call__

    @uncompiled
    def on_registration(parent: Any, _: str, child: Any) -> None:
        if not is_compiling() and child is not None:
            session.add_child(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)


def _patch_backward(session: Session) -> None:
    original = torch.autograd.backward

    @wrap(torch.autograd, "backward")
    def _(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not session.dispatch(
            "training.begin_backward", tensors, grad_tensors, start=True
        ):
            return original(tensors, grad_tensors, *args, **kwargs)
        try:
            return original(tensors, grad_tensors, *args, **kwargs)
        finally:
            session.dispatch("training.end_backward")

    run = torch.autograd._engine_run_backward

    @wrap(torch.autograd, "_engine_run_backward")
    def _run(*args: Any, **kwargs: Any) -> Any:
        """Sees `autograd.grad`, which passes the outputs, their gradients and the inputs."""
        inputs = () if is_compiling() else args[4] if len(args) > 4 else kwargs.get("inputs", ())
        gradients: Any = ()
        if not (inputs and session.dispatch("training.begin_grad", *args[:2], inputs)):
            gradients = run(*args, **kwargs)
            if inputs and (args[3] if len(args) > 3 else kwargs.get("create_graph")):
                session.dispatch("training.made_gradients_with_graph", gradients)
            return gradients
        try:
            gradients = run(*args, **kwargs)
            return gradients
        finally:
            session.dispatch("training.end_grad", inputs, gradients)


def _patch_compiled_functions(session: Session) -> None:
    """Lets capture and replay see the batch of a compiled training step, before any module does."""
    original = torch.compile
    if session.options.replay:
        torch.compiler.set_stance("force_eager")

    @wrap(torch, "compile")
    def _(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(torch.compile, **options)
        compiled = original(model, **options)
        if session.options.replay and sys._getframe(1).f_globals["__name__"].startswith(_OPERATORS):
            return torch.compiler.set_stance("default")(compiled)
        if is_compiling() or not inspect.isroutine(model) or model.__name__ == "_call_impl":
            return compiled

        @functools.wraps(compiled)
        @uncompiled
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return compiled(*args, **kwargs)
            name = model.__qualname__
            given = session.dispatch("enter_function", name, args, kwargs, start=True)
            try:
                return compiled(*(given or args), **kwargs)
            finally:
                if given is not None:
                    session.dispatch("leave_function")

        return function


def _patch_cuda_graphs(session: Session) -> None:
    graph = torch.cuda.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    @wrap(graph, "capture_begin")
    def _begin(self: Any, /, *args: Any, **kwargs: Any) -> None:
        session.dispatch("cuda_graphs.begin_capture")
        try:
            begin(self, *args, **kwargs)
        except BaseException:
            session.dispatch("cuda_graphs.end_capture", None)
            raise

    @wrap(graph, "capture_end")
    def _end(self: Any) -> None:
        captured = None
        session.dispatch("cuda_graphs.before_end")
        try:
            end(self)
            captured = self
        finally:
            session.dispatch("cuda_graphs.end_capture", captured)

    @wrap(graph, "replay")
    def _replay(self: Any) -> None:
        recording = session.dispatch("cuda_graphs.before_replay", self)
        replay(self)
        if recording is not None:
            session.dispatch("cuda_graphs.after_replay", recording)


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
            session.dispatch("training.optimizer_stepped", optimizer)

    register_optimizer_step_post_hook(after_step)


def _patch_clipping(session: Session) -> None:
    """`clip_grad_norm_` calls these two functions, and so do trainers, by their public names."""
    public, module = torch.nn.utils, torch.nn.utils.clip_grad
    norm_of, clip = module._get_total_norm, module._clip_grads_with_norm_

    @wrap(module, "_get_total_norm")
    def _norm_of(*args: Any, **kwargs: Any) -> Any:
        try:
            return norm_of(*args, **kwargs)
        except RuntimeError as error:
            if "error_if_nonfinite" in str(error):
                session.dispatch("training.will_clip", torch.tensor(math.inf, device="cpu"))
            raise

    @wrap(module, "_clip_grads_with_norm_")
    def _clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            session.dispatch("training.will_clip", total_norm)
        return clip(parameters, max_norm, total_norm, *args, **kwargs)

    public.get_total_norm = module._get_total_norm
    public.clip_grads_with_norm_ = module._clip_grads_with_norm_


def _patch_copies(session: Session) -> None:
    """A moving average is a copy or is loaded, and the job may never call it."""
    module = torch.nn.Module
    restore, load = module.__setstate__, module.load_state_dict

    @wrap(module, "__setstate__")
    def _restore(self: Any, state: Any) -> None:
        restore(self, state)
        if not is_compiling():
            session.add_copy(self)

    @wrap(module, "load_state_dict")
    def _load(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(self, *args, **kwargs)
        if not is_compiling():
            session.add_copy(self)
            session.dispatch("note_load")
        return result


def _patch_scaler(session: Session) -> None:
    scaler = torch.amp.GradScaler
    scale, step, update = scaler.scale, scaler.step, scaler.update

    @wrap(scaler, "scale")
    def _scale(self: Any, outputs: Any) -> Any:
        if not is_compiling() and self._enabled:
            session.dispatch("training.scaler_scales", outputs, start=True)
        return scale(self, outputs)

    @wrap(scaler, "step")
    def _step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._enabled:
            return step(self, optimizer, *args, **kwargs)
        session.dispatch("training.scaler_steps", optimizer, True)
        try:
            return step(self, optimizer, *args, **kwargs)
        finally:
            session.dispatch("training.scaler_steps", optimizer, False)

    @wrap(scaler, "update")
    def _update(self: Any, *args: Any, **kwargs: Any) -> None:
        update(self, *args, **kwargs)
        if not is_compiling() and self._enabled:
            session.dispatch("training.scaler_updated", self._scale)


def _patch_profilers(session: Session) -> None:
    profiler = torch.autograd.profiler

    def yield_before(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @wrap(owner, name)
        def _(self: Any) -> Any:
            if getattr(self, "enabled", True):
                session.yield_to_job()
            return original(self)

    yield_before(profiler.profile, "_prepare_trace")
    yield_before(profiler.emit_nvtx, "__enter__")
    yield_before(profiler.emit_itt, "__enter__")
