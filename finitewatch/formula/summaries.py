"""Formulas with aggregates, taken apart so that a stream can compute them.

`SUM(a) / SUM(b)` becomes the parts `a` and `b`, computed for each record and added up batch by
batch, and an outer formula that divides the two totals when someone asks.
"""

from collections.abc import Collection
from dataclasses import dataclass

from finitewatch.formula.grammar import is_aggregate
from finitewatch.formula.tree import Call, Name, Node, names, rewrite, walk


class NotStreamableError(ValueError):
    """The formula needs all of its records at once."""


@dataclass(frozen=True, slots=True)
class Part:
    name: str  # what the outer formula calls it
    function: str
    argument: Node


@dataclass(frozen=True, slots=True)
class Summary:
    outer: Node
    parts: tuple[Part, ...]


def has_aggregate(tree: Node, summaries: Collection[str]) -> bool:
    return any(map(is_aggregate, walk(tree))) or any(name in summaries for name in names(tree))


def split_summary(tree: Node, prefix: str, summaries: Collection[str]) -> Summary:
    """`summaries` are the names of other metrics that have aggregates."""
    parts: dict[Node, Part] = {}

    def extract(node: Node) -> Node | None:
        if isinstance(node, Name) and node.name not in summaries:
            raise NotStreamableError(f"it mixes an aggregate with each record's {node.name}")
        if not isinstance(node, Call) or not is_aggregate(node):
            return None
        if node.function in ("MEDIAN", "QUANTILE"):
            raise NotStreamableError(f"{node.function} cannot be merged across batches")
        if has_aggregate(node.operands[0], summaries):
            raise NotStreamableError(f"it has an aggregate inside {node.function}")
        part = Part(f"{prefix}{len(parts)}", node.function, node.operands[0])
        return Name(parts.setdefault(node, part).name, offset=node.offset)

    return Summary(rewrite(tree, extract), tuple(parts.values()))
