"""One look at one tensor, and where the looks of a pass are gathered.

A GPU answers later, so a probe is folded into its pass when its counts arrive. Only probes that
found something are kept after that.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from finitewatch.tensors.counts import Counts, headroom
from finitewatch.tensors.of_torch import count_tensor
from finitewatch.tensors.readings import Reading, Readings
from finitewatch.tensors.torch_layouts import dtype_name
from finitewatch.watching.names import Layer

if TYPE_CHECKING:
    from finitewatch.watching.deep import Cause

_KEPT_PER_PASS = 512
_POLL_EVERY = 4096
_NEAR_OVERFLOW = 1e30
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_UNREAD = Reading("", Counts())


class Sort(Enum):
    ACTIVATION = auto()
    LOSS = auto()
    STRAY_LOSS = auto()  # a scalar of the job's, which counts if no backward pass follows
    GRADIENT = auto()  # of an activation
    WEIGHT_GRADIENT = auto()
    REDUCED_GRADIENT = auto()
    SENT = auto()  # to one rank
    CONTRIBUTED = auto()  # to a collective
    RECEIVED = auto()
    WEIGHT = auto()
    SCALE = auto()


_HAVE_HEADROOM = (Sort.ACTIVATION, Sort.WEIGHT)  # a scaler keeps gradients near the limit


@dataclass(slots=True, eq=False)
class Call:
    """One call of a module."""

    layer: Layer
    depth: int
    scope: Layer | None  # the innermost module, from this one out, that has code of its own
    phase: str
    first_order: int
    only_input: "Probe | None" = None  # of a bounded module
    has_input_gradient: bool = False
    outputs: list["Probe"] = field(default_factory=list)
    output_taps: list["Tap"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Tap:
    """An activation whose gradient is probed."""

    of_pass: "Pass"
    scope: Layer | None
    consumers: list[Call] = field(default_factory=list)
    is_reached: bool = False
    reading: Reading | None = None


@dataclass(slots=True, eq=False)
class Probe:
    sort: Sort
    phase: str
    layer: Layer | None
    label: str
    subject: Any = None  # the calls that took an activation, a gradient's tap, a weight's slot
    reading: Reading = _UNREAD
    elements: int = 0
    order: int = -1  # set when it is taken, unless it stands for an earlier moment
    cause: "Cause | None" = None

    @property
    def counts(self) -> Counts:
        return self.reading.counts or Counts()


class Tightest(NamedTuple):
    """Not the probe itself, which leads back to its pass. Some jobs turn the collector off."""

    headroom: float
    abs_max: float
    dtype: str
    module: str | None
    tensor: str


@dataclass(slots=True, eq=False)
class Pass:
    """One call of an outermost module, with all that follows it up to the next."""

    site: int | None  # where in the job's code it was called from
    first_order: int
    found: list[Probe] = field(default_factory=list)
    declared: list[Probe] = field(default_factory=list)  # apart, so that they crowd out no fault
    totals: dict[str, Counts] = field(default_factory=dict)  # by phase
    sorts: set[Sort] = field(default_factory=set)  # of all that were found, kept or not
    declared_sorts: set[Sort] = field(default_factory=set)
    elements: int = 0
    tightest: Tightest | None = None
    damaged: int | None = None  # weights and buffers, if they were looked at
    damaged_buffers: str | None = None  # their names, a line each, if that is all the damage
    loss_scale: float | None = None
    unfolded: int = 0
    in_training_mode: bool = False
    follows_a_model: bool = False  # so its inputs may be that one's outputs
    graph: list[Callable[[], object]] = field(default_factory=list)  # weak references into it
    is_reached: bool = False  # by a backward pass
    has_loss: bool = False
    has_backward: bool = False

    @property
    def is_near_overflow(self) -> bool:
        """In float16, or with values of a hundred million. Only the CPU answers in time to tell."""
        return self.tightest is not None and self.tightest[0] < _NEAR_OVERFLOW

    @property
    def is_abandoned(self) -> bool:
        return not self.is_reached and all(reference() is None for reference in self.graph)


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
        counts, sort = probe.counts, probe.sort
        if sort is Sort.SCALE:
            into.loss_scale = counts.abs_max
            return
        into.elements += probe.elements
        is_news = sort is not Sort.WEIGHT or self._on_weight(probe, into)
        if counts.nan or counts.posinf or counts.neginf:
            if sort is not Sort.STRAY_LOSS:
                into.totals[probe.phase] = counts.plus(into.totals.get(probe.phase, Counts()))
            if is_news and self._is_declared(probe):
                if len(into.declared) < _KEPT_PER_PASS or sort not in into.declared_sorts:
                    into.declared.append(probe)
                    into.declared_sorts.add(sort)
                if probe.cause is not None and probe.phase == "input":
                    probe.cause.is_declared = True
            elif is_news and (len(into.found) < _KEPT_PER_PASS or sort not in into.sorts):
                into.found.append(probe)
                into.sorts.add(sort)
        elif sort in _HAVE_HEADROOM:
            ratio = headroom(counts.abs_max, probe.reading.dtype)
            if ratio is not None and (into.tightest is None or ratio < into.tightest[0]):
                name = probe.layer.name if probe.layer else None
                into.tightest = Tightest(
                    ratio, counts.abs_max, probe.reading.dtype, name, probe.label
                )


def readable(value: Any) -> torch.Tensor | None:
    """The tensor that holds this rank's values, if there are any that can be NaN."""
    if type(value) not in _PLAIN:
        value = getattr(value, "_local_tensor", value) if isinstance(value, torch.Tensor) else None
        if value is None or isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
            return None
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None  # a fake tensor, or a wrapper that runs code of its own
    dtype = value.dtype
    if dtype not in _DTYPES and not (dtype.is_complex or "float8" in str(dtype)):
        return None
    if not (value.is_cpu or value.is_cuda) or value._is_zerotensor():
        return None
    if value.layout is not torch.strided or value.is_nested:
        return value
    # FSDP frees the memory of a tensor and leaves its shape.
    has_memory = torch._C._has_storage(value) and value.untyped_storage().nbytes()
    return value if has_memory and value.numel() else None
