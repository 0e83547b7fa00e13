"""Everything about evaluating one shape of batch that can be worked out before its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from finitewatch.formula import tree
from finitewatch.formula.errors import FormulaError, nearest, suggestion
from finitewatch.formula.values import NOTHING, Type
from finitewatch.packs.pack import Metric
from finitewatch.packs.rules import Rules
from finitewatch.stages import names
from finitewatch.stages.scope import Scope
from finitewatch.stages.traits import traits_expr
from finitewatch.wire.columns import FLOPS_BY_PRECISION, QUANTITIES, TEXT_COLUMNS
from finitewatch.wire.source import Variable

_MAX_HINTS = 20
_ALIKE = 0.8  # stricter than for syntax errors: most jobs lack most counters on purpose


@dataclass(frozen=True, slots=True)
class Output:
    """A computed column: a metric, or the input of one of a metric's aggregates."""

    metric: Metric
    formula: tree.Node
    function: str | None = None


class Plan:
    def __init__(
        self, rules: Rules, schema: Mapping[str, pl.DataType], variables: Mapping[str, Variable]
    ) -> None:
        self.rules = rules
        self.variables = rules.variables | dict(variables)
        self.faults: dict[str, str] = {}  # metric -> why it cannot be computed here
        self._schema = {name: dtype for name, dtype in schema.items() if not name.startswith("_")}
        self.scope = Scope(self._schema, self.variables, rules.limits)
        self.outputs: dict[str, Output] = {}
        self.exprs: dict[str, pl.Expr] = {}
        self._compile(self.scope, self.outputs, self.exprs)

        self.renamed = {name: names.own(name) for name in self.outputs if name in self._schema}
        counters = [n for n in self._schema if n not in TEXT_COLUMNS and n not in self.outputs]
        self.counted = [*counters, *self.outputs]
        numbers = [n for n in self.outputs if self.scope.lookup(n).type is Type.NUMBER]
        # An integer without limits cannot be invalid, and profilers send those by the thousand.
        self.checked = [
            *(name for name in counters if self._schema[name].is_float() or name in rules.limits),
            *numbers,
        ]
        self.checks = [
            (~self.scope.lookup(name).expr.is_finite()).fill_null(False).alias(names.invalid(name))
            for name in self.checked
        ]
        self.aggregated = list(
            dict.fromkeys(
                [
                    *(name for name in counters if name in QUANTITIES or name in rules.metrics),
                    *numbers,
                ]
            )
        )
        self.public = [
            *(name for name in self._schema if name not in self.outputs),
            *(name for name, output in self.outputs.items() if output.function is None),
        ]
        self.traits = self._traits()

    @cached_property
    def tracing(self) -> Scope:
        """The same formulas, compiled to give causes."""
        scope = Scope(self._schema, self.variables, self.rules.limits, trace=True)
        self._compile(scope, {}, {})
        return scope

    @cached_property
    def hints(self) -> dict[str, str]:
        """For each of the user's metrics and limits that seems to miss by mistake, the mistake."""
        hints = {name: f"it is absent. {fault}" for name, fault in self.faults.items()}
        absent = [
            output.metric
            for name, output in self.outputs.items()
            if self.scope.lookup(name).type is Type.NOTHING
        ]
        for metric in absent[:_MAX_HINTS]:
            if error := self._likely_mistake(metric):
                hints.setdefault(metric.name, f"it is absent. {metric.fault(error)}")
        unused = self.rules.limits.keys() - self._schema.keys() - self.rules.metrics.keys()
        for name in sorted(unused - set(QUANTITIES))[:_MAX_HINTS]:
            if near := nearest(name, self._schema.keys() - self.rules.limits.keys(), _ALIKE):
                hints[name] = f"its limits apply to nothing in these records; did you mean {near}?"
        return hints

    def label(self, column: str) -> str:
        """The name that a column's invalid and absent values are counted under."""
        return self.outputs[column].metric.name if column in self.outputs else column

    def _compile(self, scope: Scope, outputs: dict[str, Output], exprs: dict[str, pl.Expr]) -> None:
        for name, output in self._wanted().items():
            try:
                value = scope.compiler.compile(output.formula)
                if value.type is Type.TEXT and (output.function or name in QUANTITIES):
                    raise FormulaError(
                        "a number is needed, and this is text", output.formula.offset
                    )
            except FormulaError as error:  # a variable is text where the formula needs a number
                self.faults[output.metric.name] = output.metric.fault(error)
                value = NOTHING
            if name in self._schema:
                # What a record brings along wins, and the formula fills its gaps.
                if value.type is not Type.NUMBER:
                    continue
                own = scope.compiler.column(names.own(name), self._schema[name])
                value = scope.compiler.coalesce([own, value])
            elif value.type is Type.NOTHING and output.metric.built_in:
                continue
            outputs[name], exprs[name] = output, scope.define(name, value)

    def _wanted(self) -> dict[str, Output]:
        wanted = {}
        for name, metric in self.rules.metrics.items():
            if name in self.rules.summaries:
                for part in self.rules.summaries[name].parts:
                    wanted[part.name] = Output(metric, part.argument, part.function)
            elif name not in self.rules.not_streamable:
                wanted[name] = Output(metric, metric.tree)
        return wanted

    def _traits(self) -> pl.Expr:
        countable = [key for key, name in FLOPS_BY_PRECISION.items() if name in self.rules.metrics]
        if not any(name in self.outputs for name in FLOPS_BY_PRECISION.values()):
            countable = []
        arrived = {name: self.renamed.get(name, name) for name in self._schema}
        return traits_expr(arrived, self.outputs, countable).alias(names.TRAITS)

    def _likely_mistake(self, metric: Metric) -> FormulaError | None:
        known = (self._schema.keys() | self.rules.metrics.keys()) - {metric.name}
        used = set(tree.names(metric.tree))
        for node in tree.walk(metric.tree):
            if (
                isinstance(node, tree.Variable)
                and node.name not in self.variables
                and used <= known
            ):
                hint = suggestion(f"${node.name}", (f"${name}" for name in self.variables))
                return FormulaError(f"the sender gave no ${node.name}{hint}", node.offset)
            if isinstance(node, tree.Name) and node.name not in known:
                # A name that the formula also uses is a sibling, not a correction.
                near = nearest(node.name, known - used, _ALIKE)
                if near is not None:
                    cause = f"these records have no {node.name}; did you mean {near}?"
                    return FormulaError(cause, node.offset)
        return None
