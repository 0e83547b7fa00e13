"""The syntax tree. Equality ignores a node's position in the text.

The nodes' repr goes into `Catalog.fingerprint`, so do not rename these classes or their fields.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Node:
    offset: int = field(default=0, compare=False, kw_only=True, repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class Number(Node):
    """Never negative: a sign is an operator."""

    value: int | float

    # By repr, so that NaN equals NaN and the integer 1 differs from 1.0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True, slots=True)
class Text(Node):
    value: str


@dataclass(frozen=True, slots=True)
class Absent(Node):
    """`None`."""


@dataclass(frozen=True, slots=True)
class Name(Node):
    name: str


@dataclass(frozen=True, slots=True)
class Variable(Node):
    name: str


@dataclass(frozen=True, slots=True)
class Branch(Node):
    operands: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Unary(Branch):
    operator: str


@dataclass(frozen=True, slots=True)
class Binary(Branch):
    operator: str


@dataclass(frozen=True, slots=True)
class Comparison(Branch):
    """`a < b <= c`: one operator between each two operands."""

    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Conditional(Branch):
    """`A if C else B`, with its operands in that order."""


@dataclass(frozen=True, slots=True)
class Call(Branch):
    function: str


def walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, Branch):
            stack.extend(reversed(node.operands))


def names(root: Node) -> list[str]:
    return list(dict.fromkeys(node.name for node in walk(root) if isinstance(node, Name)))


def rewrite(node: Node, rule: Callable[[Node], Node | None]) -> Node:
    """Replace, from the top down, each subtree for which `rule` gives a replacement."""
    if (replacement := rule(node)) is not None:
        return replacement
    if isinstance(node, Branch):
        return replace(node, operands=tuple([rewrite(child, rule) for child in node.operands]))
    return node
