"""The data that a framework collects during a pass: probes, and the module calls around them.

A GPU's counts arrive late, so a probe is added to its pass only when it has them. The pass keeps
the probes that found invalid values, and only totals of the others.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.steps.places import Place
from finitewatch.protocol.tensor_records import KnownCause

_NEAR_OVERFLOW = 1e30
_UNREAD = Reading("", Counts())


class ProbeKind(Enum):
    ACTIVATION = auto()
    LOSS = auto()
    INFERRED_LOSS = auto()  # a scalar in the job's variables; counts if no backward pass follows
    GRADIENT = auto()  # of an activation
    WEIGHT_GRADIENT = auto()
    REDUCED_GRADIENT = auto()
    SENT = auto()  # to one rank
    CONTRIBUTED = auto()  # this rank's input to a collective
    RECEIVED = auto()
    WEIGHT = auto()
    CHANGED_GRADIENT = auto()  # read after the job has changed the gradients, or is their norm
    FIGURE = auto()  # the magnitude of a scalar, such as the loss scale; its label says which
    COPY = auto()  # no tensor, but a flag that reads as invalid if a conditional copy was made


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """What is known about a module, without a reference to the module."""

    name: str | None  # None for a loss, and for a module outside any model
    type: str
    model: str
    is_safe_builtin: bool = False  # its backward pass makes NaN or Inf only by overflow
    takes_masks: bool = False
    is_bounded: bool = False  # like ReLU: finite in, finite out, and not much larger
    may_write_input: bool = True
    model_id: int = 0
    is_compiled: bool = False  # stands for a compiled graph that the named module calls
    is_model: bool = True  # this module, or the outermost one around it, has parameters
    doubt: str | None = None  # why a fault blamed on this module may have begun in another


@dataclass(slots=True)
class Cause:
    """The operator that first made an invalid value, as `--deep` or a rerun found it."""

    op: str
    file: str | None
    line: int | None
    layer: Layer | None
    phase: str
    counts: Counts
    dtype: str
    elements: int
    order: int
    is_mask: bool
    is_declared: bool  # for an input, set only when a module receives the tensor
    doubt: str | None = None  # why this cause may be wrong
    explains_only_neginf: bool = False  # the rerun's result had -Inf, but no NaN or +Inf
    reads_bad_input: bool = False  # in a rerun, the operator was given an invalid argument


@dataclass(slots=True, eq=False)
class Call:
    """One call of a module."""

    layer: Layer
    depth: int
    scope: Layer | None  # the innermost enclosing module that is no safe built-in; may be this one
    phase: str
    first_order: int
    graph_call: int | None = None  # the call's number, if it is a call of a compiled graph
    only_input: "Probe | None" = None  # of a bounded module, whose output reuses this probe
    has_input_gradient: bool = False
    outputs: list["Probe"] = field(default_factory=list)
    output_taps: list["GradientTap"] = field(default_factory=list)
    args: tuple[Any, ...] | None = None  # the arguments that a replay substitutes for the job's


@dataclass(slots=True, eq=False)
class GradientTap:
    """An activation with a hook that probes its gradient in the backward pass."""

    of_pass: "Pass"
    scope: Layer | None
    consumers: list[Call] = field(default_factory=list)
    is_reached: bool = False
    reading: Reading | None = None


@dataclass(slots=True, eq=False)
class Probe:
    kind: ProbeKind
    phase: str
    layer: Layer | None
    label: str
    subject: Any = None  # by kind: an activation's consuming calls, a GradientTap or a WeightSlot
    reading: Reading = _UNREAD
    elements: int = 0
    order: int = -1  # assigned when the tensor is read, or earlier if the read is deferred
    cause: Cause | None = None
    is_conditional: bool = False  # read only if another tensor was invalid
    graph_result: "GraphResult | None" = None  # if compiled code made the tensor
    argument_of: int | None = None  # the number of the compiled call that took the tensor as input
    doubt: str | None = None  # why the values may come from another module
    known_cause: KnownCause | None = None
    parameter: str | None = None  # the weight that an origin leads to first, or that it reads
    is_first_read: bool = False  # of a weight, since it was made or loaded
    may_be_later: bool = False  # it was read after the call, which may have written it

    @property
    def counts(self) -> Counts:
        return self.reading.counts or Counts()

    @property
    def is_read(self) -> bool:
        return self.elements > 0 and not (self.is_conditional and self.counts == Counts())


class GraphResult(NamedTuple):
    """Marks a tensor that compiled code returned. Only a rerun of that code can find its cause."""

    call: int  # the number of the compiled call
    label: str  # the label of an output, or the phase for any other tensor
    graph: Any


class Series(NamedTuple):
    """A tensor whose largest magnitude is followed from step to step."""

    layer: Layer | None
    label: str
    is_weight: bool = False


class MinHeadroom(NamedTuple):
    """Holds values, not the probe: that would be a reference cycle, and some jobs disable `gc`."""

    headroom: float
    abs_max: float
    dtype: str
    module: str | None
    tensor: str


@dataclass(slots=True, eq=False)
class Pass:
    """One call of an outermost module, and everything that follows up to the next such call."""

    site: int | None  # a hash of the job's call stack at the call
    first_order: int
    # The probes with invalid values. Declared ones have their own list and size limit.
    found: list[Probe] = field(default_factory=list)
    declared: list[Probe] = field(default_factory=list)
    totals: dict[str, Counts] = field(default_factory=dict)  # by phase
    kinds: set[ProbeKind] = field(default_factory=set)  # of all invalid probes, kept or not
    declared_kinds: set[ProbeKind] = field(default_factory=set)
    elements: int = 0
    min_headroom: MinHeadroom | None = None
    damaged: int | None = None  # how many weights and buffers are damaged; None if none was checked
    damaged_buffers: str | None = None  # their names, one per line, if only buffers are damaged
    never_finite: list[Probe] | None = None  # those weights, if a check has changed the list
    figures: dict[str, float] = field(default_factory=dict)  # by the label of a FIGURE probe
    magnitudes: dict[Series, float] = field(default_factory=dict)
    pending_probes: int = 0  # whose counts have not arrived
    in_training_mode: bool = False
    follows_a_model: bool = False  # if so, the inputs may be the earlier model's outputs
    graph: list[Callable[[], object]] = field(default_factory=list)  # weak references into autograd
    is_reached: bool = False  # by a backward pass
    has_loss: bool = False
    has_backward: bool = False
    is_functional: bool = False  # the weights were given to `functional_call`
    # By a `GraphResult`'s call and label: the cause, or a message that says why there is none.
    reruns: dict[tuple[int, str], Cause | str] = field(default_factory=dict)
    # For each CUDA graph replay, a map from the capture's readings to the replay's.
    replayed: list[dict[Reading, Reading]] = field(default_factory=list)
    unread: list[Probe] = field(default_factory=list)  # large outputs, read only if the loss is bad
    recorded: list[Any] = field(default_factory=list)  # for `--capture`
    place: Place = ()
    began_at: float = field(default_factory=time.time)
    is_survey: bool = False  # reads the tensors of built-in modules too
    # For a call outside training:
    callee: Layer | None = None  # the outermost module, if it is a model
    outputs: list[Probe] = field(default_factory=list)
    bad_rows: Callable[[], str | None] | None = None  # names the rows of the outputs with NaN
    step: int = 0
    has_raised: bool = False
    is_fully_read: bool = True
    doubt: str | None = None

    @property
    def is_near_overflow(self) -> bool:
        """True in float16, or for float32 values above 3e8. Only CPU counts arrive in time."""
        return self.min_headroom is not None and self.min_headroom.headroom < _NEAR_OVERFLOW

    @property
    def reads_everything(self) -> bool:
        return self.is_survey or self.is_near_overflow

    @property
    def is_call(self) -> bool:
        """Whether a model was called, but not to be trained."""
        is_trained = self.is_reached or (self.graph and self.in_training_mode)
        return self.callee is not None and not is_trained

    @property
    def is_abandoned(self) -> bool:
        """Whether the autograd graph was freed without a backward pass."""
        return not self.is_reached and all(reference() is None for reference in self.graph)
