"""`run --capture`: notes each step's inputs and state, and saves them if the step begins a fault.

The batch and the buffers are cloned in every step. The weights are copied only in a bad step, at
the end of its backward pass.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finitewatch.agent.capture.folder import CaptureError, CaptureFolder, Description
from finitewatch.agent.census.copies import CannotCopyError, Copier, Copy
from finitewatch.agent.census.counts import Reading
from finitewatch.agent.options import Options
from finitewatch.agent.pytorch.capture import state
from finitewatch.agent.pytorch.capture.arguments import arguments_of
from finitewatch.agent.pytorch.capture.hooks import StepHooks, is_scaler_overflow, origin_in
from finitewatch.agent.pytorch.names import unwrapped, walk
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.steps.probes import Pass
from finitewatch.agent.steps.rows import Row
from finitewatch.agent.steps.turns import Turn

_log = logging.getLogger("finitewatch")

_DDP = nn.parallel.DistributedDataParallel
_MAX_CALLS = 256  # in one turn
_MAX_CLONED_BYTES = 16 << 20  # of one buffer
_BYTES_PER_VALUE, _BYTES_PER_CALL = 1024, 64 << 10  # in the file, besides the tensors' own


@dataclass(slots=True, eq=False)
class _Part:
    """A batch, or the state of a model."""

    name: str
    cloned: dict[str, Any]
    live: dict[str, torch.Tensor]  # the job's own tensors, which the update will change
    random_states: dict[str, Any] | None = None  # of a batch
    model_id: int | None = None
    is_replicated: bool = False
    has_own_random_numbers: bool = False
    missing: str | None = None  # an argument that cannot be saved


@dataclass(slots=True, eq=False)
class _Copied:
    copy: Copy
    positions: dict[int, int] = field(default_factory=dict)  # by the id of each tensor


class Recorder(StepHooks):
    def __init__(
        self,
        reporter: Reporter,
        options: Options,
        prober: Prober,
        copier: Copier,
        is_diverged: Callable[[], bool],
    ) -> None:
        super().__init__(reporter)
        assert options.capture is not None
        self._root, self._expect = Path(options.capture), list(options.expect)
        self._folder = CaptureFolder(self._root, options.capture_bytes)
        self._prober, self._copier, self._is_diverged = prober, copier, is_diverged
        self._batch: _Part | None = None  # until its pass begins
        self._calls = self._step = 0
        self._has_warned = False

    def at_batch(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], step: int
    ) -> tuple[Any, ...]:
        self._calls, self._step = (self._calls + 1 if step == self._step else 0), step
        self._batch = None
        if self._calls < _MAX_CALLS and not self._is_diverged():
            parts, missing = arguments_of([*args], kwargs)
            cloned = {key: _clone(part.value) for key, part in parts.items()}
            self._batch = _Part(name, cloned, state.variables(), state.random_states())
            self._batch.missing = missing
            self._batch.has_own_random_numbers = self._prober.record is not None
        return args

    def at_model(self, model: nn.Module, into: Pass) -> None:
        if self._batch is not None:
            into.recorded.append(self._batch)
        elif not self.is_in_function or self._calls >= _MAX_CALLS or self._is_diverged():
            return
        self._batch = None
        part = _Part(type(unwrapped(model)).__name__, {}, state.weights(model), model_id=id(model))
        for name, _, _, value in state.attributes(model):
            if isinstance(value, torch.Tensor) and value.nbytes > _MAX_CLONED_BYTES:
                part.live[name] = value
            else:
                part.cloned[name] = _clone(value)
        wrappers = (module for name, module in walk(model, "", set()) if not name)
        part.is_replicated = any(isinstance(each, _DDP) for each in wrappers)
        into.recorded.append(part)

    def at_compiled_code(self, into: Pass) -> None:
        for part in into.recorded:
            if isinstance(part, _Part):
                part.has_own_random_numbers = True

    def before_update(self, triggers: Sequence[Reading], passes: Sequence[Pass]) -> None:
        if all(each.counts is not None and not each.counts.invalid for each in triggers):
            return
        tensors = {
            id(value): value
            for part in _parts(passes)
            for value in (*part.cloned.values(), *part.live.values())
            if isinstance(value, torch.Tensor) and state.is_plain(value)
        }
        try:
            copy = self._copier.copy_if(triggers, [*tensors.values()]) if tensors else None
        except CannotCopyError as error:
            self._warn(error)
            return
        if copy is not None:
            copied = _Copied(copy, {key: index for index, key in enumerate(tensors)})
            self._prober.when_copied(copy, lambda into: into.recorded.append(copied), passes[-1])

    def send(self, turn: Turn, rows: list[Row]) -> None:
        """Sends the records first, since the job may be killed while the capture is written."""
        copies = [each for p in turn.passes for each in p.recorded if isinstance(each, _Copied)]
        write = None
        try:
            try:
                write = self._prepare(turn, rows, copies[0] if copies else None)
            finally:
                super().send(turn, rows)
            if write is not None:
                write()
        except (OSError, RuntimeError, MemoryError, CaptureError) as error:
            self._warn(error)
        finally:
            for each in copies:
                each.copy.release()

    def _prepare(
        self, turn: Turn, rows: list[Row], copied: _Copied | None
    ) -> Callable[[], None] | None:
        origin, parts = origin_in(rows), _parts(turn.passes)
        if origin is None or not parts or is_scaler_overflow(rows):
            return None
        is_replicated = any(part.is_replicated for part in parts)
        if is_replicated and origin["role"] == "received":
            return None
        content, size = _content(parts, copied)
        gaps = [] if copied else ["the capture has no weights from before the update"]
        gaps += [f"{part.missing} was not captured" for part in parts if part.missing][:1]
        if len(content["batches"]) >= _MAX_CALLS:
            gaps.append(f"only the step's first {_MAX_CALLS} calls were captured")
        reporter = self._reporter
        description = Description(
            *(reporter.job_id, turn.step, reporter.rank, reporter.world_size, dict(origin)),
            is_replicated=is_replicated,
            has_own_random_numbers=any(part.has_own_random_numbers for part in parts),
            device=state.device_name(),
            expect=self._expect,
            gaps=gaps,
        )
        folder = self._folder.reserve(reporter.job_id, turn.step, reporter.rank, size)
        origin["capture"] = str(folder)
        return partial(self._folder.write, folder, description, partial(torch.save, content))

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("finitewatch: cannot save a bad step in %s: %s", self._root, error)


def _clone(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _parts(passes: Sequence[Pass]) -> list[_Part]:
    """Each batch, followed by the state of each model at its first call with that batch."""
    parts: list[_Part] = []
    seen: set[int | None] = set()
    for part in (part for each in passes for part in each.recorded if isinstance(part, _Part)):
        if part.model_id is None:
            seen.clear()
        if part.model_id not in seen and (parts or part.model_id is None):
            seen.add(part.model_id)
            parts.append(part)
    return parts


def _content(parts: list[_Part], copied: _Copied | None) -> tuple[dict[str, Any], int]:
    """The content of the capture file, and an upper bound on its size."""
    copies, positions = (copied.copy.tensors(), copied.positions) if copied else ([], {})
    batches: list[dict[str, Any]] = []
    sizes, size = {}, 0
    for part in parts:
        values = {}
        for name, value in (*part.live.items(), *part.cloned.items()):
            if id(value) in positions:
                values[name] = copies[positions[id(value)]]
            elif name in part.cloned:
                values[name] = value.cpu() if isinstance(value, torch.Tensor) else value
        for name, value in values.items():
            size += _BYTES_PER_VALUE + len(name) + (4 * len(value) if type(value) is str else 0)
            if isinstance(value, torch.Tensor):
                sizes[id(value)] = value.untyped_storage().nbytes()
        entry = {"name": part.name, "values": values}
        if part.model_id is None:
            batches.append(entry | {"random_states": part.random_states, "models": []})
        else:
            batches[-1]["models"].append(entry)
    return {"batches": batches}, size + sum(sizes.values()) + _BYTES_PER_CALL * len(parts)
