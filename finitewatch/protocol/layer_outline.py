"""A model's layers around the origin of a fault, as the text of an origin's `layers` column.

Each line is a depth, a mark, a count and a name, with tabs between them. A count above 1 stands
for that many layers that are left out, and then there is no name.
"""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Mark(StrEnum):
    ORIGIN = "o"
    PARENT = "p"  # it holds the origin, and its children follow
    INVALID = "i"  # in the same pass, it or a layer inside it had an invalid value
    NONE_SEEN = "-"


class Line(NamedTuple):
    depth: int
    mark: Mark
    layers: int
    name: str


_LINE = re.compile(rf"^([0-9]{{1,2}})\t([{''.join(Mark)}])\t([0-9]{{1,9}})\t(.*)$", re.MULTILINE)


def encode_outline(lines: Iterable[Line]) -> str:
    return "\n".join("\t".join(map(str, line)) for line in lines)


def decode_outline(text: str) -> list[Line]:
    """Skips a line that it does not understand, which a later client may have written."""
    return [
        Line(int(depth), Mark(mark), int(layers), name)
        for depth, mark, layers, name in _LINE.findall(text)
    ]
