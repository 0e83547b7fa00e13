"""Reads the loops around a line of the job from its source file."""

import ast
import linecache
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_PREFIX = r"(?:\w+\.)*(?:(?:global|train|training|total|completed|current|cur)_)?"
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
    computed: tuple[str, int] | None = None  # as in `step = epoch * n + index`, with its line

    @property
    def is_epoch(self) -> bool:
        return "epoch" in (self.index or "")


class _Function(NamedTuple):
    first_line: int  # of its body
    last_line: int
    counter: str | None  # a variable like `self.step`, with `+= 1` outside its loops


@lru_cache(maxsize=4096)
def loops_around(file: str, line: int) -> tuple[Loop, ...]:
    """The loops of the function that holds the line, outermost first. None without a source."""
    function = _function_around(file, line).first_line
    return tuple(
        loop
        for loop in _parsed(file)[0]
        if loop.function_line == function and loop.first_line <= line <= loop.last_line
    )


@lru_cache(maxsize=4096)
def counter_around(file: str, line: int) -> str | None:
    """The step counter that the function with that line raises outside its loops."""
    return _function_around(file, line).counter


def _function_around(file: str, line: int) -> _Function:
    around = (each for each in _parsed(file)[1] if each.first_line <= line <= each.last_line)
    return max(around, key=lambda each: each.first_line, default=_Function(0, 0, None))


@lru_cache(maxsize=256)
def _parsed(file: str) -> tuple[list[Loop], list[_Function]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # the file has changed since it was loaded
        return [], []
    loops, functions, waiting = [], [], [(node, 0) for node in ast.iter_child_nodes(tree)]
    while waiting:
        node, function = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, counter = node.body[0].lineno, _counter(node)
            functions.append(_Function(function, node.end_lineno or 0, counter or None))
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
            loops.append(_loop(node, function))
        elif isinstance(node, _COMPREHENSIONS):
            loops.append(Loop(node.lineno, node.end_lineno or 0, function))
        waiting += [(child, function) for child in ast.iter_child_nodes(node)]
    return sorted(loops, key=lambda loop: (loop.first_line, -loop.last_line)), functions


def _loop(node: ast.For | ast.AsyncFor | ast.While, function: int) -> Loop:
    counter = _counter(node)
    index, is_range = ("", False) if isinstance(node, ast.While) else _index(node)
    lines = node.lineno, node.body[-1].end_lineno or 0
    names = index or None, counter or None
    return Loop(*lines, function, *names, is_range, _rank(counter or index), _computed(node, index))


def _counter(node: ast.AST) -> str:
    counter = max(_incremented(node), key=lambda name: (_rank(name), "global" in name), default="")
    return counter if _rank(counter) else ""


def _computed(node: ast.For | ast.AsyncFor | ast.While, index: str) -> tuple[str, int] | None:
    for statement in node.body:
        match statement:
            case ast.Assign(targets=[target], value=ast.BinOp(op=ast.Add()) as value):
                names = (each.id for each in ast.walk(value) if isinstance(each, ast.Name))
                if _rank(_dotted(target)) and index in names:
                    return _dotted(target), statement.end_lineno or 0
    return None


def _dotted(target: ast.expr) -> str:
    """`state['step']` becomes `state.step`."""
    return re.sub(r"\['(\w+)'\]", r".\1", ast.unparse(target))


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
    """The variables with `+= 1` in a loop or a function, but not in its inner loops."""
    found = []
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.AugAssign(op=ast.Add(), value=ast.Constant(value=1)):
                found.append(_dotted(child.target))
            case ast.If() | ast.With() | ast.Try():
                found += _incremented(child)
    return found


def _rank(name: str) -> int:
    return next((i for i, pattern in enumerate(_NAMES, 1) if pattern.fullmatch(name)), 0)
