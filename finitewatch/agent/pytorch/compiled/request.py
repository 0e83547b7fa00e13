"""The state that is noted at each call of a compiled graph, in case the call needs a rerun."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from finitewatch.agent.pytorch.compiled.graph import CompiledGraph, ModulePath
from finitewatch.agent.steps.probes import Layer


@dataclass(frozen=True, slots=True)
class RerunRequest:
    """Everything that a rerun needs, apart from the tensors."""

    graph: CompiledGraph
    inputs: list[Any]  # as `take_apart` describes them
    output_gradients: dict[int, Any]  # the same, by the output's index; empty for a forward pass
    has_differentiable_outputs: bool
    caller: Layer | None  # the module that the graph's own code belongs to
    first_phase: str  # the phase of code outside any module, until the first module has run
    layer_of: Callable[[ModulePath], Layer | None]
    is_declared: Callable[[str, Layer | None], bool]
    is_grad_enabled: bool
    autocast: Mapping[str, torch.dtype]
    random_states: Mapping[str, torch.Tensor]
    stream: Any
    random_states_after: Mapping[str, torch.Tensor] = field(default_factory=dict)
    overwritten: tuple[int, ...] = ()  # the inputs that are as the job's own call left them
