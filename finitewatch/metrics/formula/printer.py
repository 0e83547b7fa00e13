"""Prints a syntax tree as text that parses to the same tree, with the fewest brackets."""

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.grammar import INFIX, PREFIX, Precedence, operand_precedences
from finitewatch.metrics.formula.tokens import is_plain_name


def show(node: tree.Node, min_precedence: int = Precedence.CONDITIONAL) -> str:
    text, precedence = _unbracketed(node)
    return text if precedence >= min_precedence else f"({text})"


def _unbracketed(node: tree.Node) -> tuple[str, int]:
    match node:
        case tree.Number(value):
            return repr(value), Precedence.ATOM
        case tree.Text(value):
            return _quote(value, '"'), Precedence.ATOM
        case tree.Absent():
            return "None", Precedence.ATOM
        case tree.Name(name):
            return name if is_plain_name(name) else _quote(name, "`"), Precedence.ATOM
        case tree.Variable(name):
            return f"${name}", Precedence.ATOM
        case tree.Unary((operand,), operator):
            gap = " " if operator == "not" else ""
            return f"{operator}{gap}{show(operand, PREFIX[operator])}", PREFIX[operator]
        case tree.Binary((left, right), operator):
            before, after = operand_precedences(operator)
            return f"{show(left, before)} {operator} {show(right, after)}", INFIX[operator]
        case tree.Comparison(operands, operators):
            text = show(operands[0], Precedence.SUM)
            for operator, operand in zip(operators, operands[1:], strict=True):
                text += f" {operator} {show(operand, Precedence.SUM)}"
            return text, Precedence.COMPARISON
        case tree.Conditional((then, condition, otherwise)):
            text = f"{show(then, Precedence.OR)} if {show(condition, Precedence.OR)}"
            return f"{text} else {show(otherwise)}", Precedence.CONDITIONAL
        case tree.Call(operands, function):
            return f"{function}({', '.join([show(each) for each in operands])})", Precedence.ATOM
    raise TypeError(f"not a formula: {node!r}")


def _quote(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, f"\\{mark}") + mark
