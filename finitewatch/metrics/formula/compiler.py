"""Compiles a syntax tree to Polars expressions.

A formula is compiled twice. The plain form computes values for every record. The tracing form
keeps each intermediate value, to say why a result is invalid, and runs only on the invalid records.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import polars as pl

from finitewatch.metrics.formula import functions, operators, tree
from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.grammar import is_aggregate
from finitewatch.metrics.formula.program import Program
from finitewatch.metrics.formula.summaries import quantile_of
from finitewatch.metrics.formula.values import (
    NOTHING,
    Cause,
    Exact,
    Type,
    Value,
    first_cause,
    number,
    truth_value,
)

Resolver = Callable[[tree.Name | tree.Variable], Value]

_NO_CAUSE = pl.lit(None, pl.UInt8)
_ONE = tree.Number(1)
_MAX_ROUND_DIGITS = 15


class Compiler:
    def __init__(self, program: Program, resolve: Resolver, *, trace: bool = False) -> None:
        self._program = program
        self._resolve = resolve
        self._trace = trace

    def literal(self, value: int | float | str) -> Value:
        if isinstance(value, str):
            return Value(Type.TEXT, pl.lit(value, pl.String))
        real = number(self._program.constant(float(value)))
        if isinstance(value, int):
            exact = Exact(pl.lit(value, pl.Int128), value.bit_length(), negated=value < 0)
            return replace(real, exact=exact)
        return real if math.isfinite(value) else self._traced(real, [])

    def column(self, name: str, dtype: pl.DataType) -> Value:
        column = pl.col(name)
        if dtype == pl.String:
            return Value(Type.TEXT, column)
        real = number(self._program.bind(column.cast(pl.Float64)))
        if dtype.is_integer():
            return replace(real, exact=Exact(column.cast(pl.Int128), 64))
        return self._traced(real, [], Cause.INPUT.expr)

    def compile(self, node: tree.Node) -> Value:
        match node:
            case tree.Number(value) | tree.Text(value):
                return self.literal(value)
            case tree.Name() | tree.Variable():
                return self._resolve(node)
            case tree.Branch():
                operands = []
                for operand in node.operands:
                    operands.append(self.compile(operand))
                return self._branch(node, operands)
        return NOTHING

    def coalesce(self, values: Sequence[Value]) -> Value:
        """The first value that is not absent."""
        present = [self._shared(value) for value in values if value.type is not Type.NOTHING]
        result = present.pop() if present else NOTHING
        for value in reversed(present):
            result = self._choose(value.expr.is_not_null(), value, result)
        return result

    def _branch(self, node: tree.Branch, operands: list[Value]) -> Value:
        match node:
            case tree.Conditional():
                then, condition, otherwise = operands
                _require_number(node.operands[1], condition, "a condition")
                _require_same_type(node, [then, otherwise], "the two sides of if/else")
                if condition.type is Type.NOTHING:
                    return NOTHING
                return self._choose(operators.is_true(condition), then, otherwise)
            case tree.Comparison():
                return self._comparison(node, operands)
            case tree.Call(function="COALESCE"):
                _require_same_type(node, operands, "the arguments of COALESCE")
                return self.coalesce(operands)
            case tree.Call(function="CONCAT"):
                if _any_absent(operands):
                    return NOTHING
                return Value(Type.TEXT, functions.concat([self._shared(v) for v in operands]))
            case tree.Call(function=name) | tree.Unary(operator=name) | tree.Binary(operator=name):
                for child, operand in zip(node.operands, operands, strict=True):
                    _require_number(child, operand, name if name.isupper() else repr(name))
                if name == "/" and node.operands[1] == _ONE and not _any_absent(operands):
                    return replace(operands[0], exact=None)  # most AMD formulas end in `/ 1`
                if isinstance(node, tree.Call):
                    return self._call(node, [self._shared(operand) for operand in operands])
                return self._operator(name, operands)
        raise TypeError(f"not a formula: {node!r}")

    def _operator(self, symbol: str, operands: Sequence[Value]) -> Value:
        if symbol in ("and", "or"):
            all_absent = all(operand.type is Type.NOTHING for operand in operands)
            return NOTHING if all_absent else operators.logic(symbol, *operands)
        if _any_absent(operands):
            return NOTHING
        if len(operands) == 1:
            if symbol == "not":
                return truth_value(~operators.is_true(operands[0]))
            if symbol == "+":
                return operands[0]
            return self._traced(operators.negate(self._program, operands[0]), operands)
        left, right = operands
        by_zero = None
        if symbol in ("/", "%"):
            by_zero = right.expr == 0.0
        elif symbol == "**":
            by_zero = left.expr == 0.0
        own = None if by_zero is None else pl.when(by_zero).then(Cause.ZERO_DIVISION.expr)
        return self._traced(operators.arithmetic(self._program, symbol, left, right), operands, own)

    def _comparison(self, node: tree.Comparison, operands: Sequence[Value]) -> Value:
        sides = zip(node.operands, [self._shared(operand) for operand in operands], strict=True)
        links = []
        for symbol, ((a, left), (b, right)) in zip(node.operators, pairwise(sides), strict=True):
            _require_same_type(node, [left, right], f"the two sides of {symbol}")
            if symbol in ("==", "!=") and tree.Absent() in (a, b):
                other = (right if a == tree.Absent() else left).expr
                links.append(other.is_null() if symbol == "==" else other.is_not_null())
            elif _any_absent([left, right]):
                links.append(pl.lit(None, pl.Boolean))
            elif left.type is Type.TEXT:
                links.append(operators.compare_text(symbol, left, right))
            else:
                links.append(operators.compare_numbers(symbol, left, right))
        return truth_value(reduce(pl.Expr.and_, links))

    def _call(self, node: tree.Call, values: list[Value]) -> Value:
        name, program, x = node.function, self._program, values[0]
        digits = _digits(node) if name == "ROUND" else 0
        quantile = quantile_of(node) or 0.0
        if name == "SUM_PRESENT":
            values = [value for value in values if value.type is not Type.NOTHING]
            if not values:
                return NOTHING
            return self._traced(functions.sum_present(program, values), values)
        if _any_absent([x] if name in ("NAN_TO_NUM", "NOISE_CLAMP") else values):
            return NOTHING
        if is_aggregate(node):
            return self._traced(functions.aggregate(program, name, x, quantile), [])
        match name:
            case "MOD":
                return self._operator("%", values)
            case "MIN" | "MAX":
                return self._traced(functions.extreme(name, values), values)
            case "CLAMP":
                floored = self._shared(functions.extreme("MAX", values[:2]))
                return self._traced(functions.extreme("MIN", [floored, values[2]]), values)
            case "NAN_TO_NUM":
                return self._traced(functions.nan_to_num(program, values), values)
            case "LOG":
                own = pl.when(x.expr <= 0.0).then(Cause.DOMAIN.expr)
                return self._traced(number(x.expr.log()), [x], own)
            case "SQRT":
                return self._traced(number(x.expr.sqrt()), [x])
            case "ABS":
                return self._traced(functions.absolute(x), [x])
            case "ROUND":
                return self._traced(functions.rounded(x, digits), [x])
            case "TO_INT":
                return self._traced(functions.to_int(program, x), [x])
            case "NOISE_CLAMP":
                return self._traced(functions.noise_clamp(program, x), [x])
        raise TypeError(f"{name} has no implementation")

    def _choose(self, condition: pl.Expr, then: Value, otherwise: Value) -> Value:
        sides = [side for side in (then, otherwise) if side.type is not Type.NOTHING]
        if not sides:
            return NOTHING
        condition = self._program.bind(condition)

        def pick(part: Callable[[Value], pl.Expr | None], default: pl.Expr) -> pl.Expr:
            a, b = (None if s.type is Type.NOTHING else part(s) for s in (then, otherwise))
            a, b = (default if side is None else side for side in (a, b))
            return pl.when(condition).then(a).when(~condition).then(b)

        exact = None
        exacts = [side.exact for side in sides if side.exact]
        if len(exacts) == len(sides):
            has_nan_mask = any(each.nan_mask is not None for each in exacts)
            exact = Exact(
                pick(lambda side: side.exact.expr if side.exact else None, pl.lit(None, pl.Int128)),
                max(each.bits for each in exacts),
                pick(lambda s: s.exact.nan_mask if s.exact else None, pl.lit(0.0))
                if has_nan_mask
                else None,
                any(each.negated for each in exacts),
            )
        absent = pl.lit(None, pl.String if sides[0].type is Type.TEXT else pl.Float64)
        result = Value(sides[0].type, pick(lambda side: side.expr, absent), exact)
        if not self._trace:
            return result
        return self._shared(replace(result, cause=pick(lambda side: side.cause, _NO_CAUSE)))

    def _traced(self, result: Value, inputs: Sequence[Value], own: pl.Expr | None = None) -> Value:
        """When tracing, attaches the cause: an invalid input's, or else this operation's `own`."""
        if not self._trace:
            return result
        x = self._program.bind(result.expr)
        by_default = pl.when(x.is_nan()).then(Cause.DOMAIN.expr).otherwise(Cause.OVERFLOW.expr)
        blamed = [first_cause(value.cause for value in inputs), own, by_default]
        cause = pl.coalesce([expr for expr in blamed if expr is not None])
        return self._shared(replace(result, expr=x, cause=pl.when(~x.is_finite()).then(cause)))

    def _shared(self, value: Value) -> Value:
        return value if value.type is Type.NOTHING else operators.shared(self._program, value)


def _any_absent(values: Sequence[Value]) -> bool:
    return any(value.type is Type.NOTHING for value in values)


def _require_number(node: tree.Node, value: Value, needed_by: str) -> None:
    if value.type is Type.TEXT:
        hint = "; CONCAT joins text" if needed_by == "'+'" else ""
        raise FormulaError(f"{needed_by} needs a number, and this is text{hint}", node.offset)


def _require_same_type(node: tree.Node, values: Sequence[Value], what: str) -> None:
    if {Type.TEXT, Type.NUMBER} <= {value.type for value in values}:
        raise FormulaError(f"{what} mix text and numbers", node.offset)


def _digits(call: tree.Call) -> int:
    match call.operands[1:]:
        case ():
            return 0
        case (tree.Number(int(digits)),) if digits <= _MAX_ROUND_DIGITS:
            return digits
    raise FormulaError(
        f"the digits of ROUND must be a whole number from 0 to {_MAX_ROUND_DIGITS}",
        call.operands[1].offset,
    )
