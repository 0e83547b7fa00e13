"""Packs merged into the rules that hold for one GPU architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

import polars as pl

from finitewatch.formula import tree
from finitewatch.formula.compiler import Compiler
from finitewatch.formula.errors import FormulaError
from finitewatch.formula.program import Program
from finitewatch.formula.summaries import NotStreamableError, Summary, has_aggregate, split_summary
from finitewatch.formula.values import NOTHING, Type, Value
from finitewatch.packs.pack import Limits, Metric, Pack
from finitewatch.settings.yaml_file import SettingsError
from finitewatch.wire.columns import QUANTITIES, TEXT_COLUMNS, is_reserved
from finitewatch.wire.source import Variable


@dataclass(slots=True, eq=False)
class Rules:
    variables: dict[str, Variable] = field(default_factory=dict)  # a sender's own values win
    limits: dict[str, Limits] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)  # each after those that it uses
    summaries: dict[str, Summary] = field(default_factory=dict)  # the metrics with aggregates
    not_streamable: dict[str, str] = field(default_factory=dict)  # metric -> why


def merge(packs: Sequence[Pack]) -> Rules:
    """A later pack's metric replaces an earlier one of the same name."""
    rules = Rules()
    metrics: dict[str, Metric] = {}
    for pack in packs:
        rules.variables |= pack.variables
        metrics |= pack.metrics
        for name, limits in pack.counters.items():
            rules.limits[name] = limits.over(rules.limits.get(name, Limits()))
    rules.metrics = {name: metrics[name] for name in _dependency_order(metrics)}
    _check_types(rules.metrics)
    for name, metric in rules.metrics.items():
        if metric.limits:
            rules.limits[name] = metric.limits.over(rules.limits.get(name, Limits()))
        if has_aggregate(metric.tree, rules.summaries.keys() | rules.not_streamable.keys()):
            _add_summary(rules, metric)
    return rules


def _add_summary(rules: Rules, metric: Metric) -> None:
    if metric.name in QUANTITIES:
        raise SettingsError(
            f"{metric.place}: {metric.name} is a quantity of one launch, and cannot use aggregates"
        )
    try:
        for used in tree.names(metric.tree):
            if used in rules.not_streamable:
                raise NotStreamableError(f"it uses {used}")
        prefix = f"_{metric.name}#"
        rules.summaries[metric.name] = split_summary(metric.tree, prefix, rules.summaries)
    except NotStreamableError as error:
        rules.not_streamable[metric.name] = str(error)


def _dependency_order(metrics: Mapping[str, Metric]) -> list[str]:
    uses = {
        name: [used for used in tree.names(metric.tree) if used in metrics]
        for name, metric in metrics.items()
    }
    try:
        return list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        circle = list(reversed(error.args[1]))
        blamed = min((metrics[name] for name in circle), key=lambda metric: metric.built_in)
        raise SettingsError(
            f"{blamed.place}: metric {blamed.name} depends on itself: {' -> '.join(circle)}. "
            "A metric needs a name that differs from its counters'."
        ) from None


def _check_types(metrics: Mapping[str, Metric]) -> None:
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
    for name, metric in metrics.items():
        try:
            values[name] = compiler.compile(metric.tree)
            if values[name].type is Type.TEXT and (metric.limits or name in QUANTITIES):
                raise FormulaError("the result is text, but this metric must be a number", 0)
        except FormulaError as error:
            raise SettingsError(metric.fault(error)) from None
