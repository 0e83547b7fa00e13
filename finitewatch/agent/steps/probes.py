"""One look at one tensor, and where the looks of a pass are gathered.

A GPU answers later, so a probe is folded into its pass when its counts arrive. Only probes that
found something are kept after that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from finitewatch.agent.census.counts import Counts, Reading

_NEAR_OVERFLOW = 1e30
_UNREAD = Reading("", Counts())


class ProbeKind(Enum):
    ACTIVATION = auto()
    LOSS = auto()
    INFERRED_LOSS = auto()  # a scalar of the job's, which counts if no backward pass follows
    GRADIENT = auto()  # of an activation
    WEIGHT_GRADIENT = auto()
    REDUCED_GRADIENT = auto()
    SENT = auto()  # to one rank
    CONTRIBUTED = auto()  # to a collective
    RECEIVED = auto()
    WEIGHT = auto()
    SCALE = auto()
    COPY = auto()  # invalid if tensors were copied for a closer look


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    name: str | None  # None for a loss, and for what belongs to no model
    type: str
    model: str
    is_safe_builtin: bool = False  # its backward pass makes no NaN or Inf, short of an overflow
    takes_masks: bool = False
    is_bounded: bool = False  # its output is finite if its input is, and no larger or small
    may_write_input: bool = True
    model_id: int = 0
    is_compiled: bool = False  # it stands for a graph that this module calls
    is_model: bool = True  # it, or a module that holds it, has parameters
    doubt: str | None = None  # why a fault that it is blamed for may have begun in another module


@dataclass(slots=True)
class Cause:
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
    is_declared: bool  # an input is known to be only once a module is given it
    doubt: str | None = None  # why it may be wrong
    explains_only_neginf: bool = False  # of a rerun, whose result had nothing worse
    reads_bad_input: bool = False  # in a rerun, its operator was given an invalid argument


@dataclass(slots=True, eq=False)
class Call:
    """One call of a module."""

    layer: Layer
    depth: int
    scope: Layer | None  # the innermost module, from this one out, that has code of its own
    phase: str
    first_order: int
    graph_call: int | None = None  # its number, if it stands for a compiled graph
    only_input: "Probe | None" = None  # of a bounded module
    has_input_gradient: bool = False
    outputs: list["Probe"] = field(default_factory=list)
    output_taps: list["GradientTap"] = field(default_factory=list)
    args: tuple[Any, ...] | None = None  # what a replay gives it in place of the job's


@dataclass(slots=True, eq=False)
class GradientTap:
    """An activation whose gradient is probed."""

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
    subject: Any = None  # the calls that took an activation, a gradient's tap, a weight's slot
    reading: Reading = _UNREAD
    elements: int = 0
    order: int = -1  # set when it is taken, unless it stands for an earlier moment
    cause: Cause | None = None
    is_conditional: bool = False  # read only if another tensor was invalid
    graph_result: "GraphResult | None" = None  # if compiled code made the tensor
    argument_of: int | None = None  # the call of a compiled function that was given it
    doubt: str | None = None  # why the tensor's module may not be the one that made the values

    @property
    def counts(self) -> Counts:
        return self.reading.counts or Counts()

    @property
    def is_read(self) -> bool:
        return self.elements > 0 and not (self.is_conditional and self.counts == Counts())


class GraphResult(NamedTuple):
    """A tensor that has left compiled code. Only a rerun of that code can tell its cause."""

    call: int  # numbers the calls of compiled graphs
    label: str  # of an output, or the phase for any other tensor
    graph: Any


class MinHeadroom(NamedTuple):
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
    kinds: set[ProbeKind] = field(default_factory=set)  # of all that were found, kept or not
    declared_kinds: set[ProbeKind] = field(default_factory=set)
    elements: int = 0
    min_headroom: MinHeadroom | None = None
    damaged: int | None = None  # weights and buffers, if they were looked at
    damaged_buffers: str | None = None  # their names, a line each, if that is all the damage
    loss_scale: float | None = None
    pending_probes: int = 0
    in_training_mode: bool = False
    follows_a_model: bool = False  # so its inputs may be that one's outputs
    graph: list[Callable[[], object]] = field(default_factory=list)  # weak references into it
    is_reached: bool = False  # by a backward pass
    has_loss: bool = False
    has_backward: bool = False
    is_functional: bool = False  # its weights were given to `functional_call`
    # For each `GraphResult`'s call and label, the cause or why there is none.
    reruns: dict[tuple[int, str], Cause | str] = field(default_factory=dict)
    # For each replay of a CUDA graph, its reading for each that was taken during the capture.
    replayed: list[dict[Reading, Reading]] = field(default_factory=list)
    unread: list[Probe] = field(default_factory=list)  # outputs that waited for the loss
    recorded: list[Any] = field(default_factory=list)  # for `--capture`

    @property
    def is_near_overflow(self) -> bool:
        """In float16, or with values of a hundred million. Only the CPU answers in time to tell."""
        return self.min_headroom is not None and self.min_headroom.headroom < _NEAR_OVERFLOW

    @property
    def is_abandoned(self) -> bool:
        return not self.is_reached and all(reference() is None for reference in self.graph)
