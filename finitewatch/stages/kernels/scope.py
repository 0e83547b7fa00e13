"""Resolves the names in formulas to Polars expressions, for records with one schema."""

import math
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.compiler import Compiler
from finitewatch.metrics.formula.operators import shared
from finitewatch.metrics.formula.program import Program
from finitewatch.metrics.formula.values import NOTHING, Cause, Type, Value
from finitewatch.metrics.packs.pack import Limits
from finitewatch.protocol.source import Variable


def _in_single_precision(limits: Limits) -> Limits:
    """Rounds the limits as a float32 column was rounded, so that -999.9 still matches."""
    low, high, *sentinels = pl.Series(
        [limits.min, limits.max, *limits.sentinels], dtype=pl.Float32, strict=False
    )
    return Limits(low, high, tuple(sentinels))


class Scope:
    def __init__(
        self,
        schema: Mapping[str, pl.DataType],
        variables: Mapping[str, Variable],
        limits: Mapping[str, Limits],
        *,
        trace: bool = False,
    ) -> None:
        self.program = Program()
        self.compiler = Compiler(self.program, self._resolve, trace=trace)
        self._schema = schema
        self._variables = variables
        self._limits = limits
        self._values: dict[str, Value] = {}

    def define(self, name: str, value: Value) -> pl.Expr:
        """Let later formulas use `value`. Returns it as it was, before its limits are applied."""
        if value.type is not Type.NOTHING:
            value = shared(self.program, value)
        limits = self._limits.get(name)
        if limits and self._schema.get(name) == pl.Float32:
            limits = _in_single_precision(limits)
        is_number = value.type is Type.NUMBER
        self._values[name] = self._limited(value, limits) if limits and is_number else value
        return value.expr

    def lookup(self, name: str) -> Value:
        """As formulas see it: NaN where it is out of range."""
        if name not in self._values and name in self._schema:
            self.define(name, self.compiler.column(name, self._schema[name]))
        return self._values.get(name, NOTHING)

    def _resolve(self, node: tree.Name | tree.Variable) -> Value:
        if isinstance(node, tree.Name):
            return self.lookup(node.name)
        if node.name in self._variables:
            return self.compiler.literal(self._variables[node.name])
        return NOTHING

    def _limited(self, value: Value, limits: Limits) -> Value:
        def sides(limit: int | float, *, exactly: bool) -> tuple[pl.Expr, pl.Expr]:
            # The sentinels of 64-bit integers are too close together for a float to tell apart.
            whole = abs(limit) < 2**64 and limit == int(limit)
            if value.exact and whole and (exactly or abs(limit) >= 2**53):
                return value.exact.expr, pl.lit(int(limit), pl.Int128)
            return value.expr, pl.lit(float(limit))

        def finite_and(tests: list[pl.Expr]) -> pl.Expr:
            if not tests:
                return pl.lit(False)
            found = pl.any_horizontal(tests)
            is_whole = value.exact is not None and value.exact.nan_mask is None
            return self.program.bind(found if is_whole else value.expr.is_finite() & found)

        hits = [pl.Expr.eq(*sides(sentinel, exactly=True)) for sentinel in limits.sentinels]
        bounds = ((pl.Expr.lt, limits.min), (pl.Expr.gt, limits.max))
        beyond = [test(*sides(limit, exactly=False)) for test, limit in bounds if limit is not None]
        is_sentinel, is_out = finite_and(hits), finite_and(hits + beyond)
        exact = value.exact
        if exact is not None:
            otherwise = 0.0 if exact.nan_mask is None else exact.nan_mask
            exact = replace(exact, nan_mask=pl.when(is_out).then(math.nan).otherwise(otherwise))
        cause = (
            pl.when(is_sentinel)
            .then(Cause.SENTINEL.expr)
            .when(is_out)
            .then(Cause.BOUNDS.expr)
            .otherwise(value.cause)
        )
        real = pl.when(is_out).then(math.nan).otherwise(value.expr)
        return shared(self.program, Value(Type.NUMBER, real, exact, cause))
