"""Reads tensors, and adds each probe's counts to its pass when they arrive."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from finitewatch.agent.census.copies import Copy
from finitewatch.agent.census.counts import Counts, Reading, headroom
from finitewatch.agent.census.of_torch import count_tensor
from finitewatch.agent.census.readings import Readings
from finitewatch.agent.census.torch_layouts import dtype_name
from finitewatch.agent.steps.probes import Cause, MinHeadroom, Pass, Probe, ProbeKind, Series

_KEPT_PER_PASS = 512
_POLL_EVERY = 4096
_NO_COUNTS = Counts()
_LOSSES = (ProbeKind.LOSS, ProbeKind.INFERRED_LOSS)
_NOT_COUNTED = (ProbeKind.INFERRED_LOSS, ProbeKind.CHANGED_GRADIENT)
_HAVE_HEADROOM = (ProbeKind.ACTIVATION, ProbeKind.WEIGHT)  # a scaler keeps gradients near the limit


class Prober:
    def __init__(
        self, on_weight: Callable[[Probe, Pass], bool], is_declared: Callable[[Probe], bool]
    ) -> None:
        self._is_declared = is_declared
        self._on_weight = on_weight  # returns whether the weight has just become invalid
        self.readings = Readings()
        self.answers_at_once = self.readings.answers_at_once
        self._waiting: deque[tuple[Probe, Pass]] = deque()
        self.order = 0
        self.read_ahead: tuple[torch.Tensor, Reading] | None = None  # earlier in the same event
        self.trace: Callable[[torch.Tensor], Cause | None] | None = None
        # While a CUDA graph is captured, probes go to this function instead of their pass.
        self.record: Callable[[Probe], None] | None = None
        # The pass's losses and gradients, which are the triggers of conditional reads and copies.
        self.losses: list[Reading] = []
        self.gradients: list[Reading] = []

    def take(self, probe: Probe, tensor: torch.Tensor, into: Pass) -> Probe:
        if self.read_ahead is not None and self.read_ahead[0] is tensor:
            reading = self.read_ahead[1]
        elif self.trace is None or self.record:
            reading = self.readings.take(tensor)
        else:  # --deep synchronises anyway, and counts read now survive a device-side assert
            reading = Reading(dtype_name(tensor), count_tensor(tensor))
        self._add_taken(probe, tensor, reading, into)
        return probe

    def take_many(
        self,
        pairs: Sequence[tuple[Probe, torch.Tensor]],
        into: Pass,
        only_if: Sequence[Reading] | None = None,
    ) -> None:
        """With `only_if`, the tensors are read only if one of those readings is invalid."""
        if self.trace is not None:
            for probe, tensor in pairs:
                self.take(probe, tensor, into)
        elif pairs:
            readings = self.readings.take_many([tensor for _, tensor in pairs], only_if)
            for (probe, tensor), reading in zip(pairs, readings, strict=True):
                probe.is_conditional = only_if is not None
                if not (probe.is_conditional and reading.counts == _NO_COUNTS):
                    self._add_taken(probe, tensor, reading, into)

    def when_copied(self, copy: Copy, then: Callable[[Pass], None], into: Pass) -> None:
        """Calls `then` if the copy turns out to have been made, before its turn is reported."""
        self.add(Probe(ProbeKind.COPY, "", None, "", then, copy.flag), into)

    def add(self, probe: Probe, into: Pass) -> None:
        """Adds a probe that already has a reading, whose counts may still be pending."""
        if self.record is not None:
            self.record(probe)
        elif probe.reading.counts is None or self._waiting:
            into.pending_probes += 1
            self._waiting.append((probe, into))
            if not len(self._waiting) % _POLL_EVERY:  # for a long call, such as generation
                self.poll(is_between_passes=False)
        else:
            self._accumulate(probe, into)

    def next_order(self) -> int:
        self.order += 1
        return self.order

    def clear_triggers(self) -> None:
        self.losses, self.gradients = [], []

    def seal(self) -> None:
        self.readings.seal()

    @property
    def has_copy(self) -> bool:
        """Whether the oldest waiting probe is a completed copy, which waits for the pass to end."""
        probe = self._waiting[0][0] if self._waiting else None
        return bool(probe and probe.kind is ProbeKind.COPY and probe.counts.invalid)

    def poll(self, *, is_between_passes: bool) -> None:
        """Handles copies only between passes: a rerun needs the memory that activations hold."""
        if self._waiting:
            self.readings.poll()
        while self._waiting and self._waiting[0][0].reading.counts is not None:
            if not is_between_passes and self.has_copy:
                return
            probe, into = self._waiting.popleft()
            into.pending_probes -= 1
            self._accumulate(probe, into)

    def _add_taken(self, probe: Probe, tensor: torch.Tensor, reading: Reading, into: Pass) -> None:
        probe.reading, probe.elements = reading, tensor.numel()
        if probe.order < 0:
            probe.order = self.next_order()
        if self.trace is not None:
            probe.cause = self.trace(tensor)
        if probe.phase == "backward":
            self.gradients.append(reading)
        elif probe.kind in _LOSSES:
            self.losses.append(reading)
        self.add(probe, into)

    def _accumulate(self, probe: Probe, into: Pass) -> None:
        counts, kind = probe.counts, probe.kind
        if kind is ProbeKind.FIGURE:
            if not counts.invalid:
                into.figures[probe.label] = counts.abs_max
            return
        if kind is ProbeKind.COPY:
            if counts.invalid:
                probe.subject(into)
            return
        if probe.is_conditional and counts == _NO_COUNTS:
            return
        into.elements += probe.elements
        is_new = kind is not ProbeKind.WEIGHT or self._on_weight(probe, into)
        if counts.nan or counts.posinf or counts.neginf:
            if kind not in _NOT_COUNTED:
                into.totals[probe.phase] = counts.plus(into.totals.get(probe.phase, Counts()))
            if is_new and self._is_declared(probe):
                if len(into.declared) < _KEPT_PER_PASS or kind not in into.declared_kinds:
                    into.declared.append(probe)
                    into.declared_kinds.add(kind)
                if probe.cause is not None and probe.phase == "input":
                    probe.cause.is_declared = True
            elif is_new and (len(into.found) < _KEPT_PER_PASS or kind not in into.kinds):
                into.found.append(probe)
                into.kinds.add(kind)
        elif kind in _HAVE_HEADROOM:
            ratio = headroom(counts.abs_max, probe.reading.dtype)
            least, is_weight = into.min_headroom, kind is ProbeKind.WEIGHT
            if ratio is not None and probe.layer and not (is_weight and probe.subject.is_buffer):
                into.magnitudes[Series(probe.layer, probe.label, is_weight)] = counts.abs_max
            if ratio is not None and (least is None or ratio < least.headroom):
                name = probe.layer.name if probe.layer else None
                into.min_headroom = MinHeadroom(
                    ratio, counts.abs_max, probe.reading.dtype, name, probe.label
                )
        elif kind in _LOSSES and probe.elements == 1:
            into.figures["loss"] = counts.abs_max
