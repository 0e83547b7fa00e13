"""Formulas with aggregates, taken apart so that they can be computed batch by batch.

`SUM(a) / SUM(b)` becomes the inputs `a` and `b`, computed for each record and added up, and an
outer formula that divides the two totals when someone asks.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.grammar import is_aggregate
from finitewatch.metrics.formula.tree import Branch, Call, Name, Node, Number, rewrite


@dataclass(frozen=True, slots=True)
class Part:
    """One aggregate call of a summary, such as `SUM(a)`."""

    function: str
    column: str  # the column with its input; a metric's aggregates share equal inputs
    argument: Node
    quantile: float | None = None  # 0.5 for MEDIAN
    owner: str = ""  # the metric's name, if that is built in and has several inputs

    @property
    def pooled(self) -> str:
        """The input's column, limited to the kernels that have all of the owner's inputs."""
        return f"_{self.owner}|{self.column}" if self.owner else self.column

    @property
    def name(self) -> str:
        """The name that stands for this aggregate in the outer formula."""
        return f"_{self.function if self.quantile is None else self.quantile}:{self.pooled}"


@dataclass(frozen=True, slots=True)
class Summary:
    outer: Node
    parts: tuple[Part, ...]


@dataclass(slots=True)
class Uses:
    """The names that a formula uses outside its aggregates, and inside them."""

    outer_names: dict[str, None]
    inner_names: dict[str, None]
    has_aggregate: bool = False
    has_nested: bool = False

    @property
    def names(self) -> list[str]:
        return list(self.outer_names | self.inner_names)


def uses_of(tree: Node) -> Uses:
    uses = Uses({}, {})
    outside, inside = [tree], list[Node]()
    for stack, names in ((outside, uses.outer_names), (inside, uses.inner_names)):
        while stack:
            node = stack.pop()
            if isinstance(node, Name):
                names[node.name] = None
            elif isinstance(node, Call) and is_aggregate(node):
                uses.has_aggregate = True
                uses.has_nested |= stack is inside
                inside += node.operands
            elif isinstance(node, Branch):
                stack += node.operands[::-1]
    return uses


def is_summary(uses: Uses, summaries: Container[str]) -> bool:
    """Whether a formula has one value for all records, as the metrics in `summaries` do."""
    if not (uses.has_aggregate or uses.outer_names):
        return False
    return all(name in summaries for name in uses.outer_names)


def hoist(tree: Node, prefix: str, *, outermost_too: bool) -> tuple[Node, dict[str, Node]]:
    """Replaces nested aggregates with names. Returns the new tree and each name's aggregate.

    `AVG(x / MAX(x))` becomes `AVG(x / p0)` with `p0 = MAX(x)`, for the prefix `p`. `outermost_too`
    is for formulas such as `x - AVG(x)`, which becomes `x - p0`.
    """
    names: dict[Node, str] = {}

    def named(node: Node) -> Node | None:
        if not is_aggregate(node):
            return None
        return Name(names.setdefault(node, f"{prefix}{len(names)}"), offset=node.offset)

    def named_within(node: Node) -> Node | None:
        if not isinstance(node, Call) or not is_aggregate(node):
            return None
        return replace(node, operands=tuple(rewrite(each, named) for each in node.operands))

    rest = rewrite(tree, named if outermost_too else named_within)
    return rest, {name: node for node, name in names.items()}


def split_summary(tree: Node, column_for: Callable[[Node], str], owner: str = "") -> Summary:
    parts: dict[str, Part] = {}

    def extract(node: Node) -> Node | None:
        if not isinstance(node, Call) or not is_aggregate(node):
            return None
        argument = node.operands[0]
        part = Part(node.function, column_for(argument), argument, quantile_of(node), owner)
        return Name(parts.setdefault(part.name, part).name, offset=node.offset)

    outer = rewrite(tree, extract)
    return Summary(outer, tuple(parts.values()))


def quantile_of(call: Call) -> float | None:
    if call.function != "QUANTILE":
        return 0.5 if call.function == "MEDIAN" else None
    argument = call.operands[1]
    if isinstance(argument, Number) and 0 <= argument.value <= 1:
        return float(argument.value)
    raise FormulaError("the second argument of QUANTILE must be from 0 to 1", argument.offset)
