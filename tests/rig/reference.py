"""The language of docs/reference/formulas.md, one record at a time in plain Python."""

import math
import operator
import sys
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from finitewatch.metrics.formula import tree

CAUSES = ["sentinel", "bounds", "input", "zero_division", "domain", "overflow"]
_COMPARE = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FLOAT = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": lambda x, y: np.mod(x, y) + 0.0,
    "**": math.pow,
}


class Cell(NamedTuple):
    value: int | float | None
    cause: str | None = None

    @property
    def verdict(self):
        if self.value is None:
            return "absent"
        if self.cause in ("sentinel", "bounds"):
            return "out_of_range"
        if math.isnan(self.value):
            return "nan"
        return {math.inf: "posinf", -math.inf: "neginf"}.get(self.value, "finite")


ABSENT = Cell(None)


def counter(value):
    return Cell(value, None if value is None or math.isfinite(value) else "input")


def limited(cell, low=None, high=None, sentinels=()):
    if cell.verdict != "finite":
        return cell
    if cell.value in sentinels:
        return Cell(math.nan, "sentinel")
    if (low is not None and cell.value < low) or (high is not None and cell.value > high):
        return Cell(math.nan, "bounds")
    return cell


def _result(value, inputs, own=None):
    if math.isfinite(value):
        return Cell(value)
    causes = [cell.cause for cell in inputs if cell.cause]
    default = own or ("domain" if math.isnan(value) else "overflow")
    return Cell(value, min(causes, key=CAUSES.index, default=default))


def _ieee(function, *values):
    with np.errstate(all="ignore"):
        try:
            return float(function(*map(float, values)))
        except (ValueError, OverflowError):  # math.pow raises where IEEE has an answer
            return float(np.power(*(np.float64(value) for value in values)))


def _arithmetic(symbol, a, b):
    x, y = a.value, b.value
    if x is None or y is None:
        return ABSENT
    if isinstance(x, int) and isinstance(y, int) and symbol in "+-*":
        return Cell({"+": x + y, "-": x - y, "*": x * y}[symbol])
    by_zero = (symbol in "/%" and y == 0) or (symbol == "**" and x == 0)
    return _result(_ieee(_FLOAT[symbol], x, y), [a, b], "zero_division" if by_zero else None)


def _extreme(pick, cells):
    values = [cell.value for cell in cells]
    return _result(math.nan if any(map(math.isnan, values)) else pick(values), cells)


def _all(truths):
    return False if False in truths else None if None in truths else True


def _truth(cell):
    return None if cell.value is None else cell.value != 0


def _from_truth(truth):
    return Cell(None if truth is None else int(truth))


def _link(symbol, left, right):
    (a, x), (b, y) = left, right
    if symbol in ("==", "!=") and tree.Absent() in (a, b):
        return (x.value is None and y.value is None) == (symbol == "==")
    if x.value is None or y.value is None:
        return None
    return getattr(operator, _COMPARE[symbol])(x.value, y.value)


def _call(name, cells):
    first, x = cells[0], cells[0].value
    present = [cell for cell in cells if cell.value is not None]
    if name == "COALESCE":
        return present[0] if present else ABSENT
    if name == "SUM_PRESENT":
        return _result(sum(cell.value for cell in present), present) if present else ABSENT
    if x is None:
        return ABSENT
    if name == "NOISE_CLAMP":
        return Cell(0.0) if -math.inf < x < 0 else first
    if name == "NAN_TO_NUM":
        defaults = [Cell(0.0), Cell(sys.float_info.max), Cell(-sys.float_info.max)]
        choices = cells[1:] + defaults[len(cells) - 1 :]
        chosen = dict(zip(("nan", "inf", "-inf"), choices, strict=True)).get(repr(x), first)
        return ABSENT if chosen.value is None else _result(chosen.value, cells)
    if len(present) < len(cells):
        return ABSENT
    match name:
        case "MIN" | "MAX":
            return _extreme(min if name == "MIN" else max, cells)
        case "CLAMP":
            return _result(_extreme(min, [_extreme(max, cells[:2]), cells[2]]).value, cells)
        case "MOD":
            return _arithmetic("%", *cells)
        case "ABS":
            return _result(abs(x), cells)
        case "SQRT":
            return _result(_ieee(np.sqrt, x), cells)
        case "LOG":
            return _result(_ieee(np.log, x), cells, "domain" if x <= 0 else None)
        case "TO_INT":
            return _result(_ieee(np.trunc, x) + 0.0, cells)
        case "ROUND":
            return _result(_ieee(np.rint, x), cells)
    raise AssertionError(name)


def evaluate(node, cells):
    """`cells` maps a name to its Cell."""
    match node:
        case tree.Number(value):
            return _result(value, [])
        case tree.Name(name):
            return cells.get(name, ABSENT)
        case tree.Absent():
            return ABSENT
    operands = [evaluate(operand, cells) for operand in node.operands]
    match node:
        case tree.Conditional():
            return {True: operands[0], False: operands[2], None: ABSENT}[_truth(operands[1])]
        case tree.Comparison():
            pairs = pairwise(zip(node.operands, operands, strict=True))
            return _from_truth(
                _all([_link(s, *p) for s, p in zip(node.operators, pairs, strict=True)])
            )
        case tree.Call():
            return _call(node.function, operands)
        case tree.Unary(operator="not"):
            return ABSENT if operands[0].value is None else Cell(int(not _truth(operands[0])))
        case tree.Unary():
            return _arithmetic("*", Cell(int(f"{node.operator}1")), operands[0])
        case tree.Binary(operator="and"):
            return _from_truth(_all([_truth(cell) for cell in operands]))
        case tree.Binary(operator="or"):
            neither = _all([None if c.value is None else not _truth(c) for c in operands])
            return _from_truth(None if neither is None else not neither)
    return _arithmetic(node.operator, *operands)
