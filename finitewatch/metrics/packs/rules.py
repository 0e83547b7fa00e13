"""Packs merged into the rules that hold for one GPU architecture."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter

import polars as pl

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.compiler import Compiler
from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.program import Program
from finitewatch.metrics.formula.summaries import (
    Summary,
    Uses,
    hoist,
    is_summary,
    split_summary,
    uses_of,
)
from finitewatch.metrics.formula.values import NOTHING, Type, Value
from finitewatch.metrics.packs.pack import Limits, Metric, Pack
from finitewatch.protocol.kernel_records import QUANTITIES, TEXT_COLUMNS, is_reserved
from finitewatch.protocol.source import Variable
from finitewatch.yaml_file import SettingsError


@dataclass(slots=True, eq=False)
class Rules:
    variables: dict[str, Variable] = field(default_factory=dict)  # a sender's own values win
    limits: dict[str, Limits] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)  # in dependency order
    listed: list[str] = field(default_factory=list)  # in the order of the packs
    uses: dict[str, list[str]] = field(default_factory=dict)  # the names in each formula
    summaries: dict[str, Summary] = field(default_factory=dict)  # one value for all records
    not_streamable: dict[str, str] = field(default_factory=dict)  # metric -> why
    # The extra passes over the records that each metric needs: 1 for `x - AVG(x)`.
    rounds: dict[str, int] = field(default_factory=dict)

    def with_dependencies(
        self, names: Iterable[str], *, through_summaries: bool = True
    ) -> set[str]:
        """`names`, and all the metrics and counters that they depend on."""
        found = set(names)
        stack = [name for name in found if name in self.uses]
        while stack:
            for used in self.uses[stack.pop()]:
                if used not in found:
                    found.add(used)
                    if used in self.uses and (through_summaries or used not in self.summaries):
                        stack.append(used)
        return found

    def only(self, names: Iterable[str]) -> "Rules":
        """Keeps these metrics, streamable or not. For a caller that has all the records."""
        kept = set(names)
        return replace(
            self,
            metrics={name: metric for name, metric in self.metrics.items() if name in kept},
            summaries={name: each for name, each in self.summaries.items() if name in kept},
            not_streamable={},
        )


def merge(packs: Sequence[Pack]) -> Rules:
    """A later pack's metric replaces an earlier one of the same name."""
    rules = Rules()
    metrics: dict[str, Metric] = {}
    for pack in packs:
        rules.variables |= pack.variables
        metrics |= pack.metrics
        for name, limits in pack.counters.items():
            rules.limits[name] = limits.merged_onto(rules.limits.get(name, Limits()))
    rules.listed = list(metrics)
    uses = {name: uses_of(metric.tree) for name, metric in metrics.items()}
    ordered = [metrics[name] for name in _dependency_order(metrics, uses)]
    # Panels have thousands of formulas, so those are checked only when they are compiled.
    if not all(metric.is_optional for metric in ordered):
        check_types(metric for metric in ordered if metric.cell is None)
    columns: dict[str, dict[tree.Node, str]] = {}
    for written in ordered:
        if written.limits:
            base = rules.limits.get(written.name, Limits())
            rules.limits[written.name] = written.limits.merged_onto(base)
        for metric, its_uses in _hoisted(written, uses[written.name], rules):
            try:
                _add(rules, metric, its_uses, columns.setdefault(metric.label, {}))
            except FormulaError as error:
                raise SettingsError(written.describe_error(error)) from None
    return rules


def _is_summary(metric: Metric, uses: Uses, rules: Rules) -> bool:
    is_constant_cell = metric.cell is not None and not uses.outer_names
    return is_constant_cell or is_summary(uses, rules.summaries)


def _hoisted(metric: Metric, uses: Uses, rules: Rules) -> Iterator[tuple[Metric, Uses]]:
    """Yields a hidden metric for each aggregate that the records need, and then the rest."""
    is_mixed = uses.has_aggregate and not _is_summary(metric, uses, rules)
    if is_mixed or uses.has_nested:
        rest, inner = hoist(metric.tree, f"{metric.name}#", outermost_too=is_mixed)
        for name, node in inner.items():
            hidden = replace(metric, name=name, tree=node, limits=Limits(), owner=metric.label)
            yield from _hoisted(hidden, uses_of(node), rules)
        metric, uses = replace(metric, tree=rest), uses_of(rest)
    yield metric, uses


def _add(rules: Rules, metric: Metric, uses: Uses, columns: dict[tree.Node, str]) -> None:
    name, is_scalar = metric.name, _is_summary(metric, uses, rules)
    per_record = uses.inner_names if is_scalar else uses.outer_names
    scalars = [used for used in per_record if used in rules.summaries]
    if name in QUANTITIES and (is_scalar or scalars or any(map(rules.rounds.get, per_record))):
        raise SettingsError(
            f"{metric.place}: {name} is a quantity of one launch, and cannot use aggregates"
        )
    rules.metrics[name], rules.uses[name] = metric, uses.names
    rules.rounds[name] = max(
        (rules.rounds[used] + (used in scalars) for used in uses.names if used in rules.rounds),
        default=0,
    )
    why = next((f"it uses {used}" for used in uses.names if used in rules.not_streamable), None)
    if is_scalar:
        owner = name if metric.built_in and len(uses.inner_names) > 1 else ""
        summary = split_summary(metric.tree, partial(_column_for, metric, columns), owner)
        rules.summaries[name] = summary
        for part in summary.parts:
            if scalars and set(tree.names(part.argument)) & set(scalars):
                why = f"it has an aggregate inside {part.function}"
            elif part.quantile is not None:
                why = f"{part.function} cannot be merged across batches"
    elif scalars:
        own = next(used for used in per_record if used not in rules.summaries)
        why = f"it mixes an aggregate with each record's {own}"
    if why or metric.owner:
        rules.not_streamable[name] = why or f"it is a part of {metric.owner}"


def _column_for(metric: Metric, columns: dict[tree.Node, str], argument: tree.Node) -> str:
    if metric.built_in and isinstance(argument, tree.Name):
        return argument.name  # so that its invalid values count once, under its own name
    return columns.setdefault(argument, f"_{metric.label}#{len(columns)}")


def _dependency_order(metrics: Mapping[str, Metric], uses: Mapping[str, Uses]) -> list[str]:
    graph = {name: [used for used in uses[name].names if used in metrics] for name in metrics}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        circle = list(reversed(error.args[1]))
        blamed = min((metrics[name] for name in circle), key=lambda metric: metric.built_in)
        raise SettingsError(
            f"{blamed.place}: metric {blamed.name} depends on itself: {' -> '.join(circle)}. "
            "A metric needs a name that differs from its counters'."
        ) from None


def check_types(metrics: Iterable[Metric]) -> None:
    """Compile each formula as if every counter were there, to find its faults at start-up."""
    values: dict[str, Value] = {}

    def resolve(node: tree.Name | tree.Variable) -> Value:
        if isinstance(node, tree.Variable):
            return NOTHING
        if is_reserved(node.name):
            raise FormulaError("a counter's name does not start with _ or ^", node.offset)
        kind = values[node.name].type if node.name in values else Type.NUMBER
        if kind is Type.NOTHING:
            return NOTHING
        is_text = kind is Type.TEXT or node.name in TEXT_COLUMNS
        return compiler.column(node.name, pl.String() if is_text else pl.Float64())

    compiler = Compiler(Program(), resolve)
    for metric in metrics:
        try:
            value = values[metric.name] = compiler.compile(metric.tree)
            if value.type is Type.TEXT and (metric.limits or metric.name in QUANTITIES):
                raise FormulaError("the result is text, but this metric must be a number", 0)
        except FormulaError as error:
            raise SettingsError(metric.describe_error(error)) from None
