"""A tree to text that parses to the same tree, with no more brackets than that needs."""

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.grammar import INFIX, PREFIX, Power, operand_powers
from finitewatch.metrics.formula.tokens import is_plain_name


def show(node: tree.Node, least: int = Power.CONDITIONAL) -> str:
    text, power = _bare(node)
    return text if power >= least else f"({text})"


def _bare(node: tree.Node) -> tuple[str, int]:
    match node:
        case tree.Number(value):
            return repr(value), Power.ATOM
        case tree.Text(value):
            return _quote(value, '"'), Power.ATOM
        case tree.Absent():
            return "None", Power.ATOM
        case tree.Name(name):
            return name if is_plain_name(name) else _quote(name, "`"), Power.ATOM
        case tree.Variable(name):
            return f"${name}", Power.ATOM
        case tree.Unary((operand,), operator):
            gap = " " if operator == "not" else ""
            return f"{operator}{gap}{show(operand, PREFIX[operator])}", PREFIX[operator]
        case tree.Binary((left, right), operator):
            before, after = operand_powers(operator)
            return f"{show(left, before)} {operator} {show(right, after)}", INFIX[operator]
        case tree.Comparison(operands, operators):
            text = show(operands[0], Power.SUM)
            for operator, operand in zip(operators, operands[1:], strict=True):
                text += f" {operator} {show(operand, Power.SUM)}"
            return text, Power.COMPARISON
        case tree.Conditional((then, condition, otherwise)):
            text = f"{show(then, Power.OR)} if {show(condition, Power.OR)} else {show(otherwise)}"
            return text, Power.CONDITIONAL
        case tree.Call(operands, function):
            return f"{function}({', '.join([show(operand) for operand in operands])})", Power.ATOM
    raise TypeError(f"not a formula: {node!r}")


def _quote(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, f"\\{mark}") + mark
