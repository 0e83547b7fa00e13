"""Takes probes, and folds each into its pass when its counts arrive."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from finitewatch.agent.census.counts import Counts, Reading, headroom
from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.census.readings import Readings
from finitewatch.agent.census.torch_layouts import dtype_name
from finitewatch.agent.steps.probes import Cause, Pass, Probe, ProbeKind, Tightest

_KEPT_PER_PASS = 512
_POLL_EVERY = 4096
_HAVE_HEADROOM = (ProbeKind.ACTIVATION, ProbeKind.WEIGHT)  # a scaler keeps gradients near the limit


class Prober:
    def __init__(
        self, on_weight: Callable[[Probe, Pass], bool], is_declared: Callable[[Probe], bool]
    ) -> None:
        self._is_declared = is_declared
        self._on_weight = on_weight  # says whether it has just turned non-finite
        self._readings = Readings()
        self.answers_at_once = self._readings.answers_at_once
        self._waiting: deque[tuple[Probe, Pass]] = deque()
        self.order = 0
        self.trace: Callable[[torch.Tensor], Cause | None] | None = None

    def take(self, probe: Probe, tensor: torch.Tensor, into: Pass) -> Probe:
        if self.trace is None:
            reading = self._readings.take(tensor)
        else:  # --deep waits for the device anyway, and so outlives an assert there
            reading = Reading(dtype_name(tensor), count_tensor(tensor))
        self._add(probe, tensor, reading, into)
        return probe

    def take_many(self, pairs: Sequence[tuple[Probe, torch.Tensor]], into: Pass) -> None:
        if self.trace is not None:
            for probe, tensor in pairs:
                self.take(probe, tensor, into)
            return
        readings = self._readings.take_many([tensor for _, tensor in pairs])
        for (probe, tensor), reading in zip(pairs, readings, strict=True):
            self._add(probe, tensor, reading, into)

    @property
    def devices(self) -> list[torch.device]:
        return self._readings.devices

    def next_order(self) -> int:
        self.order += 1
        return self.order

    def seal(self) -> None:
        self._readings.seal()

    def poll(self) -> None:
        if self._waiting:
            self._readings.poll()
        while self._waiting and self._waiting[0][0].reading.counts is not None:
            probe, into = self._waiting.popleft()
            into.unfolded -= 1
            self._fold(probe, into)

    def _add(self, probe: Probe, tensor: torch.Tensor, reading: Reading, into: Pass) -> None:
        probe.reading, probe.elements = reading, tensor.numel()
        if probe.order < 0:
            probe.order = self.next_order()
        if self.trace is not None:
            probe.cause = self.trace(tensor)
        if reading.counts is None or self._waiting:
            into.unfolded += 1
            self._waiting.append((probe, into))
            if not len(self._waiting) % _POLL_EVERY:  # in a call that lasts, such as generation
                self.poll()
        else:
            self._fold(probe, into)

    def _fold(self, probe: Probe, into: Pass) -> None:
        counts, kind = probe.counts, probe.kind
        if kind is ProbeKind.SCALE:
            into.loss_scale = counts.abs_max
            return
        into.elements += probe.elements
        is_news = kind is not ProbeKind.WEIGHT or self._on_weight(probe, into)
        if counts.nan or counts.posinf or counts.neginf:
            if kind is not ProbeKind.STRAY_LOSS:
                into.totals[probe.phase] = counts.plus(into.totals.get(probe.phase, Counts()))
            if is_news and self._is_declared(probe):
                if len(into.declared) < _KEPT_PER_PASS or kind not in into.declared_kinds:
                    into.declared.append(probe)
                    into.declared_kinds.add(kind)
                if probe.cause is not None and probe.phase == "input":
                    probe.cause.is_declared = True
            elif is_news and (len(into.found) < _KEPT_PER_PASS or kind not in into.kinds):
                into.found.append(probe)
                into.kinds.add(kind)
        elif kind in _HAVE_HEADROOM:
            ratio = headroom(counts.abs_max, probe.reading.dtype)
            if ratio is not None and (into.tightest is None or ratio < into.tightest[0]):
                name = probe.layer.name if probe.layer else None
                into.tightest = Tightest(
                    ratio, counts.abs_max, probe.reading.dtype, name, probe.label
                )
