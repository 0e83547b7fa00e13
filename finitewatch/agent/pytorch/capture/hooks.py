"""The points at which a step can be saved or restored. The base class does neither."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.pytorch.reporter import Reporter
from finitewatch.agent.steps.probes import Pass, Probe
from finitewatch.agent.steps.rows import Row
from finitewatch.agent.steps.turns import Turn


class StepHooks:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.is_in_function = False  # inside a compiled function, whose arguments are the batch

    def at_batch(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], step: int
    ) -> tuple[Any, ...]:
        """A model or a compiled function is about to be called. Returns its arguments."""
        return args

    def at_model(self, model: nn.Module, into: Pass) -> None:
        """After `at_batch`, and before the model first runs in a pass."""

    def at_compiled_code(self, into: Pass) -> None:
        """Compiled code is about to run."""

    def after_model(self) -> None:
        """An outermost call has returned."""

    def before_update(self, triggers: Sequence[Reading], passes: Sequence[Pass]) -> None:
        """The weights are not yet updated. The step is bad if one of `triggers` is invalid."""

    def origin_candidates(self, found: list[Probe]) -> list[Probe]:
        """Selects the invalid tensors of a bad step that may be its origin."""
        return found

    def send(self, turn: Turn, rows: list[Row]) -> None:
        self._reporter.send_tensor_records(rows)


def origin_in(rows: Sequence[Row]) -> Row | None:
    of_faults = (row for row in rows if "fault_turn" in row)
    return next((row for row in of_faults if row.get("role") in ("origin", "received")), None)


def is_scaler_overflow(rows: Sequence[Row]) -> bool:
    summary = rows[-1] if rows else {}
    return bool(summary.get("loss_scale") and not (summary["bad_losses"] or summary["damaged"]))
