"""The value of each metric over a window, from the sums of its records."""

from collections.abc import Mapping

import polars as pl

from finitewatch.formula.errors import FormulaError
from finitewatch.formula.summaries import Part
from finitewatch.formula.values import Type
from finitewatch.packs.rules import Rules
from finitewatch.stages.filter import non_finite_kind
from finitewatch.stages.scope import Scope
from finitewatch.wire.columns import QUANTITIES
from finitewatch.wire.source import Variable


def metric_values(
    sums: pl.DataFrame, rules: Rules, variables: Mapping[str, Variable]
) -> pl.DataFrame:
    """For each row of `sums` and each metric, a struct of its `value` and its `kind` if invalid.

    A formula without aggregates gives the mean of its finite values.
    """
    parts = [part for summary in rules.summaries.values() for part in summary.parts]
    parts = [part for part in parts if _statistic(part) in sums]
    finished = sums.with_columns(_finish(part).alias(part.name) for part in parts)
    scope = Scope(finished.schema, rules.variables | dict(variables), rules.limits)
    outputs = []
    for name in rules.metrics:
        if name in rules.summaries:
            try:
                value = scope.compiler.compile(rules.summaries[name].outer)
            except FormulaError:  # a variable is text where the formula needs a number
                continue
            if value.type is not Type.NUMBER:
                continue
            raw = scope.define(name, value)
            result = scope.lookup(name).expr
        elif f"sum:{name}" in sums and name not in QUANTITIES:
            count = pl.col(f"n:{name}")
            raw = result = pl.when(count > 0).then(pl.col(f"sum:{name}") / count)
        else:
            continue
        kind = (
            pl.when(result.is_null() | result.is_finite())
            .then(None)
            .when(raw.is_finite())
            .then(pl.lit("out_of_range"))
            .otherwise(non_finite_kind(raw))
        )
        outputs.append(pl.struct(value=result, kind=kind).alias(name))
    return scope.program.run(finished, outputs) if outputs else pl.DataFrame()


def without_metrics(window: pl.DataFrame) -> pl.DataFrame:
    """Sums of other formulas must not be mixed with new ones. The roofline's quantities stay."""
    return window.select(c for c in window.columns if c.partition(":")[2] in ("", *QUANTITIES))


def _statistic(part: Part) -> str:
    prefix = {"MIN": "min", "MAX": "max", "STD": "m2"}.get(part.function, "sum")
    return f"{prefix}:{part.name}"


def _finish(part: Part) -> pl.Expr:
    count, statistic = pl.col(f"n:{part.name}"), pl.col(_statistic(part))
    if part.function == "STD":
        return pl.when(count > 1).then((statistic / (count - 1)).sqrt())
    return pl.when(count > 0).then(statistic / count if part.function == "AVG" else statistic)
