"""One pack file, checked and parsed."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.parser import parse
from finitewatch.metrics.formula.tree import Node
from finitewatch.protocol.kernel_records import LEVELS, PRECISIONS, TEXT_COLUMNS, is_reserved
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import Variable
from finitewatch.yaml_file import Document, SettingsError, Strict


@dataclass(frozen=True, slots=True)
class Limits:
    """The finite values that count as invalid. The repr goes into `Catalog.fingerprint`."""

    min: int | float | None = None
    max: int | float | None = None
    sentinels: tuple[int | float, ...] = ()

    def __bool__(self) -> bool:
        return self != Limits()

    def merged_onto(self, base: "Limits") -> "Limits":
        return Limits(
            base.min if self.min is None else self.min,
            base.max if self.max is None else self.max,
            tuple(dict.fromkeys(base.sentinels + self.sentinels)),
        )


@dataclass(frozen=True, slots=True)
class Cell:
    """Where a metric stands in one of rocprof-compute's panels."""

    table: int
    title: str
    number: str  # as in 2.1.0
    row: str
    column: str

    @property
    def label(self) -> str:
        return f"{self.table}:{self.row}"


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    formula: str
    tree: Node
    unit: str
    limits: Limits
    place: str  # file:line
    built_in: bool
    cell: Cell | None = None
    owner: str | None = None  # for a hoisted aggregate, the label of the metric it came from

    @property
    def label(self) -> str:
        """The name under which invalid values are counted. A panel row's columns share one."""
        return self.owner or (self.cell.label if self.cell else self.name)

    @property
    def is_optional(self) -> bool:
        """Whether missing counters are normal, and so are neither counted nor warned about."""
        return self.built_in or self.cell is not None

    def describe_error(self, error: FormulaError) -> str:
        return f"{self.place}: metric {self.name}, {error.pointing_into(self.formula)}"


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    names: tuple[str, ...]
    chip_ids: tuple[int, ...]
    cu_per_gpu: int | None
    bandwidth: dict[str, float]
    compute: dict[str, float]
    source: str
    built_in: bool


@dataclass(frozen=True, slots=True)
class Pack:
    architectures: tuple[str, ...]
    variables: dict[str, Variable]
    metrics: dict[str, Metric]
    counters: dict[str, Limits]
    gpus: tuple[Gpu, ...] = ()
    built_in: bool = False


# Such as 2,5 or 1 000, but not a version such as 6.4.1.
_NUMBER_AS_TYPED = re.compile(
    r"(?!\d+(\.\d+){2,}$)[+\-\u2212]?[\d,'\s\u2019.]*\d([eE][+-]?\d+)?\s*%?"
)


def _number(text: Any) -> int | float:
    if not isinstance(text, str):
        raise ValueError(f"expected a number, found {text!r:.60}")
    try:
        if re.fullmatch(r"[+-]?(0[xX][0-9a-fA-F]+|[0-9_]{1,30})", text):
            whole = int(text, 16 if "x" in text.lower() else 10)
            return whole if abs(whole) < 2**64 else float(whole)
        value = float(re.sub(r"(?i)\.(?=inf$)", "", text))  # YAML spells it .inf
    except (ValueError, OverflowError):
        raise ValueError(f"expected a number, found {text!r:.60}") from None
    if math.isnan(value):
        raise ValueError("NaN is always invalid, and cannot be a limit")
    return value


def _variable(text: Any) -> Variable:
    try:
        return _number(text)
    except ValueError:
        if isinstance(text, str) and not _NUMBER_AS_TYPED.fullmatch(text):
            return text
        raise ValueError(
            f"expected a word, or a number with a decimal point and no grouping, found {text!r:.60}"
        ) from None


def _name(name: str) -> str:
    if is_reserved(name) or len(name) > MAX_NAME_CHARS:
        raise ValueError(
            f"a name has 1 to {MAX_NAME_CHARS} characters, and does not start with _ or ^"
        )
    if name in TEXT_COLUMNS:
        raise ValueError(f"{name} is a text column of every record; choose another name")
    return name


_Number = Annotated[int | float, PlainValidator(_number)]
_Name = Annotated[str, AfterValidator(_name)]


class _CounterSpec(Strict):
    min: _Number | None = None
    max: _Number | None = None
    sentinels: tuple[_Number, ...] = ()

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self

    @property
    def limits(self) -> Limits:
        return Limits(self.min, self.max, self.sentinels)


class _MetricSpec(_CounterSpec):
    expr: str
    unit: str = ""
    description: str = ""


def _one_of(known: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise ValueError(f"expected one of {', '.join(known)}")
        return name

    return AfterValidator(check)


_Rate = Annotated[float, Field(ge=1, le=1e30)]


class _GpuSpec(Strict):
    names: tuple[str, ...] = ()
    chip_ids: tuple[int, ...] = ()
    cu_per_gpu: int | None = None
    bandwidth: dict[Annotated[str, _one_of(LEVELS)], _Rate] = Field(default_factory=dict)
    compute: dict[Annotated[str, _one_of(PRECISIONS)], _Rate] = Field(default_factory=dict)
    source: str = ""

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if not (self.bandwidth or self.compute):
            raise ValueError("a GPU needs a rate under `bandwidth` or `compute`")
        return self


class _PackSpec(Strict):
    architectures: tuple[str, ...] = ()
    variables: dict[str, Annotated[Variable, PlainValidator(_variable)]] = Field(
        default_factory=dict
    )
    metrics: dict[_Name, _MetricSpec] = Field(default_factory=dict)
    counters: dict[_Name, _CounterSpec] = Field(default_factory=dict)
    gpus: dict[str, _GpuSpec] = Field(default_factory=dict)


PACK_KEYS = frozenset(_PackSpec.model_fields)


def read_pack(document: Document, *, built_in: bool = False) -> Pack:
    if isinstance(written := document.content.get("metrics"), dict):
        for keys in document.lines:
            if len(keys) == 2 and keys[0] == "metrics" and keys[1] not in written:
                raise SettingsError(f"{document.place(*keys)}: metric {keys[1]} has no expr")
    spec = document.validate(_PackSpec)
    if not (spec.metrics or spec.counters or spec.variables or spec.gpus):
        raise SettingsError(f"{document.path}:1: the pack has no metrics, counters or variables")
    metrics = {}
    for name, metric in spec.metrics.items():
        place = document.place("metrics", name, "expr")
        try:
            tree = parse(metric.expr)
        except FormulaError as error:
            cause = error.pointing_into(metric.expr)
            raise SettingsError(f"{place}: metric {name}, {cause}") from None
        metrics[name] = Metric(name, metric.expr, tree, metric.unit, metric.limits, place, built_in)
    counters = {name: counter.limits for name, counter in spec.counters.items()}
    gpus = tuple(Gpu(name, **dict(gpu), built_in=built_in) for name, gpu in spec.gpus.items())
    return Pack(spec.architectures, spec.variables, metrics, counters, gpus, built_in)
