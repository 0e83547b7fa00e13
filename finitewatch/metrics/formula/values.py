"""A compiled subformula: its type, its Polars expression, and why it may be invalid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum

import polars as pl

from finitewatch.metrics.formula.program import ONES

MAX_EXACT_BITS = 126  # what Int128 holds with room for a sign and a carry
NO_NUMBER = pl.lit(None, pl.Float64)


class Cause(IntEnum):
    """Why a value is invalid. If several apply, the lowest wins as the likeliest root cause."""

    SENTINEL = 1
    BOUNDS = 2
    INPUT = 3
    ZERO_DIVISION = 4
    DOMAIN = 5
    OVERFLOW = 6

    @property
    def expr(self) -> pl.Expr:
        return pl.lit(int(self), pl.UInt8)


class Type(Enum):
    NUMBER = "a number"
    TEXT = "text"
    NOTHING = "absent"  # absent in every record, so it may stand for a number or text


@dataclass(frozen=True, slots=True)
class Exact:
    """The same number as an Int128, for as long as it is known to be whole."""

    expr: pl.Expr
    bits: int
    # An integer cannot be NaN, so this is NaN where the value is invalid, and 0 elsewhere.
    nan_mask: pl.Expr | None = None
    negated: bool = False  # may be negative, so a sum can cancel and must be computed exactly

    @property
    def real(self) -> pl.Expr:
        real = self.expr.cast(pl.Float64) * ONES
        return real if self.nan_mask is None else real + self.nan_mask


@dataclass(frozen=True, slots=True)
class Value:
    """Null in `expr` means absent. Numbers are Float64, and truth values are 0 and 1."""

    type: Type
    expr: pl.Expr = field(default_factory=lambda: NO_NUMBER)
    exact: Exact | None = None
    cause: pl.Expr | None = None  # a Cause where `expr` is not finite; only set when tracing


NOTHING = Value(Type.NOTHING)


def number(expr: pl.Expr) -> Value:
    return Value(Type.NUMBER, expr)


def from_exact(exact: Exact) -> Value:
    return Value(Type.NUMBER, exact.real, exact)


def truth_value(condition: pl.Expr) -> Value:
    return Value(
        Type.NUMBER, condition.cast(pl.Float64) * ONES, Exact(condition.cast(pl.Int128), 1)
    )


def unpoisoned_exacts(values: Sequence[Value]) -> list[Exact] | None:
    """The exact forms of the values, if every value has one that is never invalid."""
    exacts = [value.exact for value in values if value.exact and value.exact.nan_mask is None]
    return exacts if len(exacts) == len(values) else None


def first_cause(causes: Iterable[pl.Expr | None]) -> pl.Expr | None:
    known = [cause for cause in causes if cause is not None]
    return pl.min_horizontal(known) if known else None
