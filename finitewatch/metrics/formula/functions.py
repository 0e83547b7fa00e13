"""The language's numeric functions. The compiler has checked types and shared the arguments."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import polars as pl

from finitewatch.metrics.formula.operators import arithmetic
from finitewatch.metrics.formula.program import Program
from finitewatch.metrics.formula.values import Exact, Value, from_exact, number, unpoisoned_exacts


def extreme(function: str, values: Sequence[Value]) -> Value:
    """MIN or MAX within a record. An absent or NaN operand propagates, unlike in Polars."""
    pick = pl.min_horizontal if function == "MIN" else pl.max_horizontal
    present = pl.all_horizontal([value.expr.is_not_null() for value in values])
    if exacts := unpoisoned_exacts(values):
        result = pl.when(present).then(pick([exact.expr for exact in exacts]))
        return from_exact(Exact(result, max(exact.bits for exact in exacts)))
    any_nan = pl.any_horizontal([value.expr.is_nan() for value in values])
    picked = pl.when(any_nan).then(float("nan")).otherwise(pick([value.expr for value in values]))
    return number(pl.when(present).then(picked))


def absolute(value: Value) -> Value:
    exact = value.exact and replace(value.exact, expr=value.exact.expr.abs())
    return replace(number(value.expr.abs()), exact=exact)


def to_int(program: Program, value: Value) -> Value:
    """Truncates. The result stays a float, so that NaN and Inf are still reported."""
    return value if value.exact else number(value.expr.truncate() + program.constant(0.0))


def rounded(value: Value, digits: int) -> Value:
    return value if value.exact else number(value.expr.round(digits, mode="half_to_even"))


def nan_to_num(program: Program, values: Sequence[Value]) -> Value:
    defaults = (0.0, sys.float_info.max, -sys.float_info.max)
    x, *given = (value.expr for value in values)
    nan, posinf, neginf = (*given, *map(program.constant, defaults[len(given) :]))
    return number(
        pl.when(x.is_nan())
        .then(nan)
        .when(x == float("inf"))
        .then(posinf)
        .when(x == float("-inf"))
        .then(neginf)
        .otherwise(x)
    )


def noise_clamp(program: Program, difference: Value) -> Value:
    """Clamps a negative difference to 0. -Inf is not measurement noise, so it is kept."""
    x = difference.expr
    return number(pl.when((x < 0) & x.is_finite()).then(program.constant(0.0)).otherwise(x))


def sum_present(program: Program, values: Sequence[Value]) -> Value:
    def or_zero(value: Value) -> Value:
        exact = value.exact
        if exact is not None:
            missing = value.expr.is_null()
            nan_mask = exact.nan_mask
            nan_mask = None if nan_mask is None else pl.when(missing).then(0.0).otherwise(nan_mask)
            exact = replace(exact, expr=exact.expr.fill_null(0), nan_mask=nan_mask)
        return replace(number(value.expr.fill_null(0.0)), exact=exact)

    total = reduce(lambda a, b: arithmetic(program, "+", a, b), map(or_zero, values))
    present = pl.any_horizontal([value.expr.is_not_null() for value in values])
    exact = total.exact and replace(total.exact, expr=pl.when(present).then(total.exact.expr))
    return replace(number(pl.when(present).then(total.expr)), exact=exact)


def concat(values: Sequence[Value]) -> pl.Expr:
    def as_text(value: Value) -> pl.Expr:
        if value.exact is None:
            return value.expr.cast(pl.String)
        digits = value.exact.expr.cast(pl.String)
        return pl.when(value.expr.is_nan()).then(pl.lit("NaN")).otherwise(digits)

    return pl.concat_str([as_text(value) for value in values])


_AGGREGATES: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "AVG": pl.Expr.mean,
    "MIN": pl.Expr.min,
    "MAX": pl.Expr.max,
    "MEDIAN": pl.Expr.median,
    "STD": pl.Expr.std,
    "SUM": lambda x: pl.when(x.count() > 0).then(x.sum()),
}


def aggregate(program: Program, function: str, value: Value, quantile: float) -> Value:
    """Aggregates the finite values of the whole frame. Absent if there are too few."""
    x = value.expr.filter(value.expr.is_finite())
    if function == "QUANTILE":
        return number(program.broadcast(x.quantile(quantile, interpolation="linear")))
    return number(program.broadcast(_AGGREGATES[function](x)))
