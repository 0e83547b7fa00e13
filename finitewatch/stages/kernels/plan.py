"""The compiled formulas for batches with one schema and one set of variables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.errors import FormulaError, nearest, suggestion
from finitewatch.metrics.formula.program import Prepared
from finitewatch.metrics.formula.values import NOTHING, Type, Value
from finitewatch.metrics.packs.pack import Metric
from finitewatch.metrics.packs.rules import Rules
from finitewatch.protocol.kernel_records import (
    DURATION,
    FLOPS_BY_PRECISION,
    LAUNCHES,
    QUANTITIES,
    ROOFLINE_COLUMNS,
    TEXT_COLUMNS,
)
from finitewatch.protocol.source import Variable
from finitewatch.stages import column_names
from finitewatch.stages.kernels.scope import Scope
from finitewatch.stages.kernels.traits import Traits
from finitewatch.stages.totals.grouping import Indices

_MAX_HINTS = 20
_TRACED_AT_ONCE = 20_000  # rows. Tracing keeps several columns for each operator
_ALIKE = 0.8  # stricter than for syntax errors: most jobs lack most counters on purpose


@dataclass(frozen=True, slots=True)
class Output:
    """A computed column: a metric, or the input of one of a metric's aggregates."""

    metric: Metric
    formula: tree.Node
    is_input: bool = False


class Plan:
    def __init__(
        self,
        rules: Rules,
        schema: Mapping[str, pl.DataType],
        variables: Mapping[str, Variable],
        averaged: Iterable[str] = (),
    ) -> None:
        """`averaged` names counters to aggregate even if no formula uses them."""
        self.rules = rules
        self.variables = rules.variables | dict(variables)
        self.faults: dict[str, str] = {}  # metric -> why it cannot be computed here
        self._schema = {name: dtype for name, dtype in schema.items() if not name.startswith("_")}
        self.scope = Scope(self._schema, self.variables, rules.limits)
        self.outputs: dict[str, Output] = {}
        self.exprs: dict[str, pl.Expr] = {}
        # For each column whose sums are kept, the aggregates that are asked of it.
        self._functions: dict[str, set[str]] = defaultdict(set)
        self._functions[DURATION].add("STD")  # to tell a change of time from noise
        self._compile()

        self.renamed = {
            name: column_names.own(name) for name in self.outputs if name in self._schema
        }
        counters = [n for n in self._schema if n not in TEXT_COLUMNS and n not in self.outputs]
        self.counted = [*counters, *self.outputs]
        numbers = [n for n in self.outputs if self.scope.lookup(n).type is Type.NUMBER]
        self.texts = [n for n in self.outputs if self.scope.lookup(n).type is Type.TEXT]
        # An integer without limits cannot be invalid, and profilers send those by the thousand.
        checked = [
            *(name for name in counters if self._schema[name].is_float() or name in rules.limits),
            *numbers,
        ]
        self.limited = {
            column_names.limited(name): self.scope.lookup(name).expr
            for name in checked
            if name in rules.limits
        }
        # For each column that can be invalid, the column to test with is_finite.
        self.checked = {n: column_names.limited(n) if n in rules.limits else n for n in checked}
        # Counter sets rotate, so a quantity may have to be worked out from its counters' means.
        averaged = {
            *averaged,
            *rules.with_dependencies(ROOFLINE_COLUMNS),
            *rules.metrics,
            *self._functions,
        }
        self.aggregated = {
            name: self._functions.get(name, set())
            for name in (*(name for name in counters if name in averaged), *numbers)
        }
        self.public = [
            *({LAUNCHES} & schema.keys()),
            *(name for name in self._schema if name not in self.outputs),
            *(name for name, output in self.outputs.items() if not output.is_input),
        ]
        self.traits = self._traits()
        self._tracing = Scope(self._schema, self.variables, rules.limits, trace=True)
        self._traced: set[str] = set()
        self._last_traced: tuple[tuple[str, ...], Prepared] = (), self._tracing.program.prepare([])

    def causes(
        self, records: pl.DataFrame, rows: Indices, columns: Iterable[str]
    ) -> dict[str, pl.Series]:
        """The Cause in each of `rows`, or 0. A counter without limits is left out: it is INPUT."""
        names = [name for name in columns if name in self.outputs or name in self.rules.limits]
        if not names:
            return {}
        if tuple(names) != self._last_traced[0]:
            no_cause = pl.lit(0, pl.UInt8)
            outputs = [pl.coalesce(self._cause(name), no_cause).alias(name) for name in names]
            self._last_traced = tuple(names), self._tracing.program.prepare(outputs)
        run = self._last_traced[1].run
        if len(rows) == records.height:
            parts = list(map(run, records.iter_slices(_TRACED_AT_ONCE)))
        else:
            starts = range(0, len(rows), _TRACED_AT_ONCE)
            chosen = pl.Series(rows.astype(np.uint32))
            parts = [run(records, chosen.slice(start, _TRACED_AT_ONCE)) for start in starts]
        return (pl.concat(parts) if parts[1:] else parts[0]).to_dict()

    @cached_property
    def formulas(self) -> Prepared:
        """Computes the outputs, and each column that has limits as formulas see it."""
        outputs = [expr.alias(name) for name, expr in (self.exprs | self.limited).items()]
        return self.scope.program.prepare(outputs)

    @cached_property
    def hints(self) -> dict[str, str]:
        """Says why a user's metric or limit does not apply, where that looks like a mistake."""
        hints = {name: f"it is absent. {fault}" for name, fault in self.faults.items()}
        absent = [
            output.metric
            for name, output in self.outputs.items()
            if self.scope.lookup(name).type is Type.NOTHING
        ]
        for metric in absent[:_MAX_HINTS]:
            if error := self._likely_mistake(metric):
                hints.setdefault(metric.name, f"it is absent. {metric.describe_error(error)}")
        unused = self.rules.limits.keys() - self._schema.keys() - self.rules.metrics.keys()
        for name in sorted(unused - set(QUANTITIES))[:_MAX_HINTS]:
            if near := nearest(name, self._schema.keys() - self.rules.limits.keys(), _ALIKE):
                hints[name] = f"its limits apply to nothing in these records; did you mean {near}?"
        return hints

    def label(self, column: str) -> str:
        """The name that a column's invalid and absent values are counted under."""
        return self.outputs[column].metric.label if column in self.outputs else column

    def _cause(self, name: str) -> pl.Expr | None:
        """Few columns are ever invalid, so each is compiled on demand."""
        if name in self.outputs and name not in self._traced:
            self._traced.add(name)
            for used in tree.names(self.outputs[name].formula):
                self._cause(used)
            self._tracing.define(name, self._value(self._tracing, name, self.outputs[name]))
        return self._tracing.lookup(name).cause

    def _compile(self) -> None:
        for name, output in self._wanted().items():
            # A guard's `else 0` must not stand in for a counter that a panel needs.
            if output.metric.cell and any(map(self._lacks, tree.names(output.formula))):
                continue
            value = self._value(self.scope, name, output)
            if name in self._schema and value.type is not Type.NUMBER:
                continue
            if value.type is not Type.NOTHING or not output.metric.is_optional:
                self.outputs[name], self.exprs[name] = output, self.scope.define(name, value)

    def _lacks(self, name: str) -> bool:
        return name not in self._schema and name not in self.outputs

    def _value(self, scope: Scope, name: str, output: Output) -> Value:
        try:
            value = scope.compiler.compile(output.formula)
            if value.type is Type.TEXT and (output.is_input or name in QUANTITIES):
                raise FormulaError("a number is needed, and this is text", output.formula.offset)
        except FormulaError as error:  # a variable is text where the formula needs a number
            self.faults[output.metric.name] = output.metric.describe_error(error)
            return NOTHING
        if name in self._schema and value.type is Type.NUMBER:
            # A value in the record itself wins. The formula is used where that is null.
            own = scope.compiler.column(column_names.own(name), self._schema[name])
            return scope.compiler.coalesce([own, value])
        return value

    def _wanted(self) -> dict[str, Output]:
        wanted = {}
        for name, metric in self.rules.metrics.items():
            if name in self.rules.not_streamable:
                continue
            if name not in self.rules.summaries:
                wanted[name] = Output(metric, metric.tree)
                continue
            for part in self.rules.summaries[name].parts:
                self._functions[part.column].add(part.function)
                if part.column.startswith("_"):
                    wanted.setdefault(part.column, Output(metric, part.argument, is_input=True))
        return wanted

    def _traits(self) -> Traits:
        countable = [key for key, name in FLOPS_BY_PRECISION.items() if name in self.rules.metrics]
        if not any(name in self.outputs for name in FLOPS_BY_PRECISION.values()):
            countable = []
        arrived = {name: self.renamed.get(name, name) for name in self._schema}
        return Traits(arrived, self.outputs, countable)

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
                # Do not suggest a name that the formula already uses.
                near = nearest(node.name, known - used, _ALIKE)
                if near is not None:
                    cause = f"these records have no {node.name}; did you mean {near}?"
                    return FormulaError(cause, node.offset)
        return None
