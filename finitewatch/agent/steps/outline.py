"""Lists a model's layers in order, with only those that hold the origin opened up."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby

from finitewatch.protocol.layer_outline import Line, Mark, encode_outline
from finitewatch.protocol.tensor_records import MAX_TEXT_CHARS

_NAME_CHARS = 32
_NEIGHBOURS = (8, 4, 2, 1, 0)  # on each side of the origin; the first number that fits is used

_Tree = dict[str, "_Tree"]


def outline(names: Iterable[str], origin: str | None, invalid: Collection[str]) -> str | None:
    """`names` are dotted paths. A name that occurs twice keeps its first place."""
    layers, bad, path = _tree(names), _tree(invalid), origin.split(".") if origin else []
    texts = (encode_outline(_lines(layers, bad, path, 0, each)) for each in _NEIGHBOURS)
    return next((text for text in texts if 0 < len(text) <= MAX_TEXT_CHARS), None)


def _tree(names: Iterable[str]) -> _Tree:
    root: _Tree = {}
    for name in filter(None, names):
        node = root
        for part in name.split("."):
            node = node.setdefault(part, {})
    return root


def _lines(layers: _Tree, bad: _Tree, path: list[str], depth: int, reach: int) -> Iterator[Line]:
    names = list(layers)
    own = path[0] if path and path[0] in layers else None
    centre = 0 if own is None else names.index(own)

    def is_shown(index: int) -> bool:
        return abs(index - centre) <= reach or index in (0, len(names) - 1)

    for shown, indices in groupby(range(len(names)), is_shown):
        run = [names[index] for index in indices]
        if not shown and run[1:]:
            mark = Mark.INVALID if any(name in bad for name in run) else Mark.NONE_SEEN
            yield Line(depth, mark, len(run), "")
            continue
        for name in run:
            mark = Mark.INVALID if name in bad else Mark.NONE_SEEN
            if name == own:
                mark = Mark.PARENT if path[1:] else Mark.ORIGIN
            yield Line(depth, mark, 1, " ".join(name[:_NAME_CHARS].split()))
            if mark is Mark.PARENT:
                yield from _lines(layers[name], bad.get(name, {}), path[1:], depth + 1, reach)
