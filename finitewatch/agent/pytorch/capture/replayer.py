"""`finitewatch replay`, inside the job: replaces one step with the captured step, then exits."""

import posix
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finitewatch.agent.capture.folder import tensors_path
from finitewatch.agent.capture.plan import Outcome, Plan
from finitewatch.agent.pytorch.capture import state
from finitewatch.agent.pytorch.capture.arguments import Part, arguments_of
from finitewatch.agent.pytorch.capture.hooks import StepHooks, is_scaler_overflow, origin_in
from finitewatch.agent.pytorch.names import unwrapped
from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.random_state import torch_states
from finitewatch.agent.pytorch.readable import local
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.steps.probes import Pass, Probe, ProbeKind
from finitewatch.agent.steps.rows import Row
from finitewatch.agent.steps.turns import Turn

_MAX_GAPS = 8
_POLL_SECONDS = 0.05
_MAX_WAIT_SECONDS = 3600.0


class Replayer(StepHooks):
    def __init__(self, reporter: Reporter, plan_path: str) -> None:
        super().__init__(reporter)
        self._plan_path = Path(plan_path)
        self._plan = Plan.read(self._plan_path)
        self._batches: deque[dict[str, Any]] | None = None
        self._models: list[dict[str, Any]] = []
        self._loaded: set[int] = set()  # the models restored since the latest batch
        self._has_weights: set[int] = set()
        self._has_begun = False
        self._gaps: list[str] = []
        self._loss_gaps: list[str] = []
        self._known: set[int] = set()  # restored storages, and those computed from them
        self._random_states: Mapping[str, torch.Tensor] = {}
        self._drew = self._has_other_generator = False

    def at_batch(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], step: int
    ) -> tuple[Any, ...]:
        if not self._has_begun and step < (self._plan.at_step or 0):
            return args
        if self._batches is None:
            self._batches = self._load()
        if not self._batches:  # a rank with no capture runs only to take part in collectives
            self._has_begun |= torch.is_grad_enabled()
            return args
        if self._batches[0]["name"] != name:
            return args
        batch, self._has_begun = self._batches.popleft(), True
        self._note_unused_models()
        self._models, self._loaded = batch["models"], set()
        saved, given = batch["values"], [*args]
        for key, tensor in state.variables().items():
            if key in saved:
                self._replace(tensor, saved[key])
        own = arguments_of(given, kwargs).parts
        for key in own.keys() | {key for key in saved if key.startswith("argument")}:
            if not (key in saved and key in own and self._restore_part(own[key], saved[key])):
                self._gaps.append(f"{key} of {name} is not as it was in the job")
        state.set_random_states(batch["random_states"])
        self._random_states = torch_states()
        return tuple(given)

    def at_model(self, model: nn.Module, into: Pass) -> None:
        if not self._has_begun:
            return
        into.recorded.append(self)
        name = type(unwrapped(model)).__name__
        index = next((i for i, each in enumerate(self._models) if each["name"] == name), None)
        if id(model) not in self._loaded and index is not None:
            self._loaded.add(id(model))
            self._restore(model, self._models.pop(index)["values"])

    def after_model(self) -> None:
        now = torch_states()
        self._drew |= any(not torch.equal(now[k], v) for k, v in self._random_states.items())

    def at_operator(
        self, phase: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        if not self._has_begun:
            return
        self._has_other_generator |= phase != "input" and kwargs.get("generator") is not None
        given = [tensor for _, tensor in tensors_in((args, kwargs))]
        is_known = all(_storage(each) in self._known for each in given)
        if phase == "loss" and not is_known and any(each.requires_grad for each in given):
            self._loss_gaps.append("the loss reads a tensor that was not captured")
        if is_known or phase != "loss":
            self._known.update(_storage(tensor) for _, tensor in tensors_in(result))

    def origin_candidates(self, found: list[Probe]) -> list[Probe]:
        """Keeps the tensors whose cause also reached the loss, a gradient or a weight.

        The job learned from healthy steps which invalid values are harmless, but a replay may have
        had no healthy step.
        """
        if self._plan.phase != "input":
            found = [probe for probe in found if probe.phase != "input"] or found
        harmful = [probe.cause for probe in found if probe.kind is not ProbeKind.ACTIVATION]
        if not harmful or None in harmful:
            return found
        causes = {id(cause) for cause in harmful}
        return [probe for probe in found if probe.cause is None or id(probe.cause) in causes]

    def send(self, turn: Turn, rows: list[Row]) -> None:
        if turn.is_evaluation or not any(each.recorded for each in turn.passes):
            return
        origin, plan = origin_in(rows), self._plan
        if self._batches and origin is None:
            self._gaps.append("it made fewer calls than the job's step")
        self._note_unused_models()
        if origin is None and not any(each.has_backward for each in turn.passes):
            error = getattr(sys, "last_value", None)
            end = "ended" if error is None else f"raised {error!r:.200}"
            self._gaps.append(f"it {end} before its backward pass")
        if self._reporter.rank == (plan.rank if self._has_same_ranks else 0):
            is_other_device = state.device_name() != plan.device
            if not (self._has_same_ranks or plan.is_replicated):
                self._gaps.append(f"it did not have the job's {plan.world_size} ranks")
            Outcome(
                origin=origin and dict(origin),
                is_scaler_overflow=origin is not None and is_scaler_overflow(rows),
                gaps=self._gaps[:_MAX_GAPS],
                loss_gaps=self._loss_gaps[:1],
                drew_random_numbers=self._drew,
                has_other_generator=self._has_other_generator or (self._drew and is_other_device),
            ).write(self._plan_path)
        # Stop the job before it can save a checkpoint, but stay while other ranks need this rank.
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while self._plan_path.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        posix._exit(0)  # `os._exit` is wrapped, and would wait for this very call

    @property
    def _has_same_ranks(self) -> bool:
        return self._reporter.world_size == self._plan.world_size

    def _note_unused_models(self) -> None:
        self._gaps += [f"it did not call the job's {each['name']}" for each in self._models]

    def _load(self) -> deque[dict[str, Any]]:
        plan = self._plan
        is_own = self._has_same_ranks and not plan.is_replicated
        path = tensors_path(Path(plan.folder), self._reporter.rank if is_own else plan.rank)
        if not path.exists():
            return deque()
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return deque(content["batches"])

    def _restore(self, model: nn.Module, saved: dict[str, Any]) -> None:
        missing = []
        # Restore weights once: later, FSDP may have gathered them or an optimizer updated them.
        weights = {} if id(model) in self._has_weights else state.weights(model)
        self._has_weights.add(id(model))
        for name, tensor in weights.items():
            value = saved.get(name)
            layout = tensor.shape, tensor.dtype
            if isinstance(value, torch.Tensor) and (value.shape, value.dtype) == layout:
                tensor.data.copy_(value)  # in place, since DDP and FSDP hold views of it
                self._known.add(_storage(tensor))
            else:
                missing.append(name)
        for name, module, key, own in state.attributes(model):
            value = saved.get(name, own)
            if isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor):
                self._replace(own, value)
            elif isinstance(value, torch.Tensor):
                device = next((each.device for each in state.weights(model).values()), "cpu")
                setattr(module, key, value.to(device, copy=True))
            elif value is None or key not in module._buffers:
                setattr(module, key, value)
        if missing:
            self._gaps.append(
                f"{len(missing)} weights, such as {missing[0]}, are not in the capture"
            )

    def _restore_part(self, own: Part, saved: Any) -> bool:
        if isinstance(own.value, torch.Tensor):
            return self._replace(own.value, saved)
        if isinstance(saved, torch.Tensor):
            return False
        if own.holder is not None:
            own.holder[own.key] = saved
        return own.holder is not None or own.value == saved

    def _replace(self, tensor: torch.Tensor, value: Any) -> bool:
        """Swaps the data instead of copying: the tensor may view a data set, or differ in shape."""
        if not isinstance(value, torch.Tensor) or value.dtype != tensor.dtype:
            return False
        if value is not tensor and not tensor.is_inference():
            tensor.data = value.to(tensor.device, copy=True)
        self._known.add(_storage(tensor))
        return True


def _storage(tensor: torch.Tensor) -> int:
    tensor = local(tensor)
    return int(torch._C._storage_address(tensor)) if torch._C._has_storage(tensor) else id(tensor)
