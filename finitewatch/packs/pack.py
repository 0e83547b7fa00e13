"""One pack file, checked and parsed."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from finitewatch.formula.errors import FormulaError
from finitewatch.formula.parser import parse
from finitewatch.formula.tree import Node
from finitewatch.settings.yaml_file import SettingsError, Strict, read_yaml
from finitewatch.wire.columns import TEXT_COLUMNS, is_reserved
from finitewatch.wire.limits import MAX_NAME_CHARS
from finitewatch.wire.source import Variable


@dataclass(frozen=True, slots=True)
class Limits:
    """What makes a finite value impossible."""

    min: int | float | None = None
    max: int | float | None = None
    sentinels: tuple[int | float, ...] = ()

    def __bool__(self) -> bool:
        return self != Limits()

    def over(self, base: "Limits") -> "Limits":
        return Limits(
            base.min if self.min is None else self.min,
            base.max if self.max is None else self.max,
            tuple(dict.fromkeys(base.sentinels + self.sentinels)),
        )


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    formula: str
    tree: Node
    unit: str
    limits: Limits
    place: str  # file:line
    built_in: bool

    def fault(self, error: FormulaError) -> str:
        return f"{self.place}: metric {self.name}, {error.pointing_into(self.formula)}"


@dataclass(frozen=True, slots=True)
class Pack:
    architectures: tuple[str, ...]
    variables: dict[str, Variable]
    metrics: dict[str, Metric]
    counters: dict[str, Limits]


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
        if isinstance(text, str):
            return text
        raise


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


class _PackSpec(Strict):
    architectures: tuple[str, ...] = ()
    variables: dict[str, Annotated[Variable, PlainValidator(_variable)]] = Field(
        default_factory=dict
    )
    metrics: dict[_Name, _MetricSpec] = Field(default_factory=dict)
    counters: dict[_Name, _CounterSpec] = Field(default_factory=dict)


def read_pack(path: Path, *, built_in: bool = False) -> Pack:
    document = read_yaml(path)
    if isinstance(written := document.content.get("metrics"), dict):
        for keys in document.lines:
            if len(keys) == 2 and keys[0] == "metrics" and keys[1] not in written:
                raise SettingsError(f"{document.place(*keys)}: metric {keys[1]} has no expr")
    spec = document.validate(_PackSpec)
    if not (spec.metrics or spec.counters or spec.variables):
        raise SettingsError(f"{path}:1: the pack has no metrics, counters or variables")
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
    return Pack(spec.architectures, spec.variables, metrics, counters)
