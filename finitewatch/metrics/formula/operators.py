"""Arithmetic, comparisons and logic, with IEEE 754 results and exact integers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from finitewatch.metrics.formula.program import Program
from finitewatch.metrics.formula.values import (
    MAX_EXACT_BITS,
    Exact,
    Value,
    from_exact,
    number,
    truth_value,
    unpoisoned_exacts,
)

_Operation = Callable[[pl.Expr, pl.Expr], pl.Expr]
_ADD_SUBTRACT_MULTIPLY: dict[str, _Operation] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
}
_COMPARE: dict[str, _Operation] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def shared(program: Program, value: Value) -> Value:
    """Binds the value to columns, so that it is computed once however often it is used."""
    exact = value.exact
    if exact is not None:
        nan_mask = None if exact.nan_mask is None else program.bind(exact.nan_mask)
        exact = replace(exact, expr=program.bind(exact.expr), nan_mask=nan_mask)
    cause = None if value.cause is None else program.bind(value.cause)
    return Value(value.type, program.bind(value.expr), exact, cause)


def negate(program: Program, value: Value) -> Value:
    if value.exact is None:
        return number(value.expr * program.constant(-1.0))
    negative = pl.lit(0, pl.Int128) - value.exact.expr
    return from_exact(replace(value.exact, expr=negative, negated=True))


def arithmetic(program: Program, symbol: str, left: Value, right: Value) -> Value:
    if symbol == "/":
        return number(left.expr / right.expr)
    if symbol == "**":
        return number(left.expr.pow(right.expr))
    if symbol == "%":
        return _remainder(program, left, right)
    apply = _ADD_SUBTRACT_MULTIPLY[symbol]
    real = apply(left.expr, right.expr)
    a, b = left.exact, right.exact
    if a is None or b is None:
        return number(real)
    bits = a.bits + b.bits if symbol == "*" else max(a.bits, b.bits) + 1
    if bits > MAX_EXACT_BITS:
        return number(real)
    nan_masks = [nan_mask for nan_mask in (a.nan_mask, b.nan_mask) if nan_mask is not None]
    nan_mask = sum(nan_masks[1:], nan_masks[0]) if nan_masks else None
    exact = Exact(apply(a.expr, b.expr), bits, nan_mask, symbol == "-" or a.negated or b.negated)
    if exact.negated:
        # Timestamps pass 2**53, so subtract before casting to float.
        return from_exact(exact)
    # Int128 is slow, so the exact form is computed only if an enclosing subtraction needs it.
    if symbol == "*":
        real = real + program.constant(0.0)  # whole numbers have no -0.0
    return replace(number(real), exact=exact)


def _remainder(program: Program, left: Value, right: Value) -> Value:
    if exacts := unpoisoned_exacts([left, right]):
        dividend, divisor = (program.bind(exact.expr) for exact in exacts)
        by_zero = (divisor == 0) & dividend.is_not_null()
        nan_mask = pl.when(by_zero).then(float("nan")).otherwise(0.0)
        safe = pl.when(divisor == 0).then(pl.lit(1, pl.Int128)).otherwise(divisor)
        return from_exact(Exact(dividend % safe, exacts[1].bits, nan_mask))
    operands = [program.bind(left.expr), program.bind(right.expr)]
    return number(pl.map_batches(operands, _exact_remainder, pl.Float64, is_elementwise=True))


def _exact_remainder(operands: Sequence[pl.Series]) -> pl.Series:
    # Polars computes a - b * floor(a / b), which is wrong for large a and for infinite b.
    left, right = operands
    with np.errstate(all="ignore"):
        result = pl.Series(np.mod(left.to_numpy(), right.to_numpy()) + 0.0)  # never -0.0
    return pl.select(pl.when(left.is_not_null() & right.is_not_null()).then(result)).to_series()


def compare_text(symbol: str, left: Value, right: Value) -> pl.Expr:
    return _COMPARE[symbol](left.expr, right.expr)


def compare_numbers(symbol: str, left: Value, right: Value) -> pl.Expr:
    """Both operands must be shared. Polars sorts NaN above all numbers; IEEE has it unordered."""
    a, b = left.exact, right.exact
    pair = (left.expr, right.expr) if a is None or b is None else (a.expr, b.expr)
    result = _COMPARE[symbol](*pair)
    if unpoisoned_exacts([left, right]):
        return result
    unordered = (left.expr.is_nan() | right.expr.is_nan()) & result.is_not_null()
    return pl.when(unordered).then(pl.lit(symbol == "!=")).otherwise(result)


def is_true(value: Value) -> pl.Expr:
    return value.expr != 0.0


def logic(symbol: str, left: Value, right: Value) -> Value:
    """Absent stands for "unknown": `absent and 0` is 0, and `absent and 1` is absent."""
    a, b = is_true(left), is_true(right)
    return truth_value(a & b if symbol == "and" else a | b)
