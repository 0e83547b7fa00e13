"""Collects the state that a step depends on, under names that are stable across runs of a job."""

import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from finitewatch.agent.pytorch import frames
from finitewatch.agent.pytorch.names import unwrapped, walk
from finitewatch.agent.pytorch.nested import some_tensors_in
from finitewatch.agent.pytorch.random_state import set_torch_states, torch_states
from finitewatch.agent.pytorch.readable import local
from finitewatch.agent.steps.frame_variables import variables_of

SCALARS = (bool, int, float, str)
_MAX_VARIABLE_BYTES = 64 << 20  # a larger tensor is a data set, not a batch
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def call_name(name: str) -> str:
    """Marks calls without gradients, so that a replay does not mistake evaluation for training."""
    return name if torch.is_grad_enabled() else f"{name} without gradients"


def variables() -> dict[str, torch.Tensor]:
    """The tensors in the calling functions' variables, where a loop keeps its labels."""
    found: dict[str, torch.Tensor] = {}
    for frame in frames.job_frames():
        for name, value in variables_of(frame).items():
            if issubclass(type(value), torch.Tensor | Mapping | list | tuple) and name[:2] != "__":
                for path, tensor in _data_in(some_tensors_in(value, levels=2)):
                    if tensor.nbytes <= _MAX_VARIABLE_BYTES:
                        found.setdefault(f"variable {name}{path} of {frame.f_code.co_name}", tensor)
    return found


def weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{name}.{key}".removeprefix("."): local(tensor)
        for name, module in walk(model, "", set())
        for key, tensor in module._parameters.items()
        if tensor is not None and is_plain(local(tensor))
    }


def attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Yields the full name, module, key and value of each buffer, other tensor and plain value."""
    for name, module in walk(model, "", set()):
        if unwrapped(module) is module:
            own = [(k, v) for k, v in vars(module).items() if k not in _OF_EVERY_MODULE]
            for key, value in (*module._buffers.items(), *own):
                if isinstance(value, torch.Tensor) and value.grad_fn is None:
                    value = local(value)
                    is_wanted = is_plain(value)
                else:
                    is_wanted = value is None or type(value) in SCALARS
                if is_wanted:
                    yield f"{name}.{key}".removeprefix("."), module, key, value


def random_states() -> dict[str, Any]:
    states: dict[str, Any] = {"torch": torch_states(), "python": random.getstate()}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        kind, keys, *rest = numpy.get_state()
        states["numpy"] = kind, keys.tolist(), *rest
    return states


def set_random_states(states: Mapping[str, Any]) -> None:
    set_torch_states(states["torch"])
    random.setstate(states["python"])
    if "numpy" in states and (numpy := sys.modules.get("numpy.random")) is not None:
        numpy.set_state(states["numpy"])


def device_name() -> str:
    """The GPU model, which matters because different models draw different random numbers."""
    return str(torch.cuda.get_device_name()) if torch.cuda._initialized else "cpu"


def is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or not (tensor.is_cpu or tensor.is_cuda)
    return not is_special and (tensor.data_ptr() != 0 or not tensor.numel())


def _data_in(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, tensor in tensors:
        plain = local(tensor)
        if plain.grad_fn is None and not isinstance(tensor, nn.Parameter) and is_plain(plain):
            yield path, plain
