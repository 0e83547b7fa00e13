"""The interface for a training loop's events, whether it is running or in a CUDA graph capture."""

from abc import ABC, abstractmethod
from typing import Any

from finitewatch.agent.pytorch.nested import tensors_in
from finitewatch.agent.pytorch.prober import Prober
from finitewatch.agent.pytorch.readable import readable
from finitewatch.agent.steps.probes import GraphResult, Layer, Pass, Probe, ProbeKind
from finitewatch.agent.steps.turns import TurnSplitter


class PassTracker(ABC):
    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self.turns = TurnSplitter()
        self.awaits_scaler = self.was_last_updated = False

    @property
    def current(self) -> Pass:
        passes = self.turns.passes
        return passes[-1] if passes else self.turns.add(Pass(None, self._prober.order))

    def take(
        self,
        kind: ProbeKind,
        phase: str,
        label: str,
        value: Any,
        layer: Layer | None = None,
        graph_result: GraphResult | None = None,
    ) -> None:
        for _, tensor in tensors_in(value):
            if (values := readable(tensor)) is not None:
                probe = Probe(kind, phase, layer, label, graph_result=graph_result)
                self._prober.take(probe, values, self.current)

    def take_loss(self, value: Any) -> None:
        self.current.has_loss = True
        self.take(ProbeKind.LOSS, "loss", "loss", value)
        for _, tensor in tensors_in(value):  # a census has only the magnitude
            if (
                (loss := readable(tensor)) is not None
                and loss.numel() == 1
                and not loss.is_complex()
            ):
                self.take(ProbeKind.FIGURE, "loss", "negative loss", loss.detach().clamp(max=0))

    @abstractmethod
    def begin_pass(self, *, in_training_mode: bool = False) -> None:
        """An outermost module is about to be called."""

    @abstractmethod
    def end_forward(self) -> None: ...

    @abstractmethod
    def before_loss(self) -> None: ...

    @abstractmethod
    def end_backward(self) -> None: ...

    @abstractmethod
    def note_step(self, optimizer: Any, *, has_updated: bool) -> None: ...

    @abstractmethod
    def close_if_all_have_stepped(self) -> None: ...
