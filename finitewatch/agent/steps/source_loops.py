"""Reads the loops around a line of the job from its source file."""

import ast
import linecache
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache

_PREFIX = r"(?:\w+\.)?(?:(?:global|train|training|total|completed|current|cur)_)?"
# The usual names of a step's number. A later one is likelier to be the number in the job's log.
_NAMES = [
    re.compile(rf"{_PREFIX}(?:{name})(?:s|_num|_idx|_count)?")
    for name in ("update", "it|itr|iter|iteration", "step")
]
_RANGES = ("range", "trange")
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    first_line: int
    last_line: int
    function_line: int  # of the innermost `def` around it, or 0
    index: str | None = None  # the variable that `range`, `enumerate` or `count` sets
    counter: str | None = None  # a variable like `global_step` or `self.step`, with `+= 1`
    is_range: bool = False  # it repeats a number of times, and does not walk over data
    name_rank: int = 0  # how much its counter or index is named like a step; 0 if not at all

    @property
    def is_epoch(self) -> bool:
        return "epoch" in (self.index or "")


@lru_cache(maxsize=4096)
def loops_around(file: str, line: int) -> tuple[Loop, ...]:
    """The loops of the function that holds the line, outermost first. None without a source."""
    loops, functions = _parsed(file)
    function = max((first for first, last in functions if first <= line <= last), default=0)
    return tuple(
        loop
        for loop in loops
        if loop.function_line == function and loop.first_line <= line <= loop.last_line
    )


@lru_cache(maxsize=256)
def _parsed(file: str) -> tuple[list[Loop], list[tuple[int, int]]]:
    """The loops, and the first and last line of each function's body."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # the file has changed since it was loaded
        return [], []
    loops, functions, waiting = [], [], [(node, 0) for node in ast.iter_child_nodes(tree)]
    while waiting:
        node, function = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            functions.append((function := node.body[0].lineno, node.end_lineno or 0))
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
            loops.append(_loop(node, function))
        elif isinstance(node, _COMPREHENSIONS):
            loops.append(Loop(node.lineno, node.end_lineno or 0, function))
        waiting += [(child, function) for child in ast.iter_child_nodes(node)]
    return sorted(loops, key=lambda loop: (loop.first_line, -loop.last_line)), functions


def _loop(node: ast.For | ast.AsyncFor | ast.While, function: int) -> Loop:
    counter = max(_incremented(node), key=lambda name: (_rank(name), "global" in name), default="")
    counter = counter if _rank(counter) else ""
    index, is_range = ("", False) if isinstance(node, ast.While) else _index(node)
    lines = node.lineno, node.body[-1].end_lineno or 0
    return Loop(*lines, function, index or None, counter or None, is_range, _rank(counter or index))


def _index(node: ast.For | ast.AsyncFor) -> tuple[str, bool]:
    calls = {
        ast.unparse(call.func).rpartition(".")[2]: len(call.args)
        for call in ast.walk(node.iter)
        if isinstance(call, ast.Call)
    }
    is_range = any(calls.get(name) in (1, 2) for name in _RANGES)  # a stride walks over data
    target = node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target
    name = target.id if isinstance(target, ast.Name) else ""
    is_counted = is_range or "enumerate" in calls or "count" in calls
    has_stride = not is_range and any(each in calls for each in _RANGES)
    is_overwritten = any(
        isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store)
        for statement in node.body
        for each in ast.walk(statement)
    )
    is_index = (is_counted or (_rank(name) and not has_stride)) and not is_overwritten
    return name if is_index else "", is_range


def _incremented(node: ast.AST) -> list[str]:
    """The variables with `+= 1` in a loop, but not in its inner loops."""
    found = []
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.AugAssign(op=ast.Add(), value=ast.Constant(value=1)):
                found.append(ast.unparse(child.target))
            case ast.If() | ast.With() | ast.Try():
                found += _incremented(child)
    return found


def _rank(name: str) -> int:
    return next((i for i, pattern in enumerate(_NAMES, 1) if pattern.fullmatch(name)), 0)
