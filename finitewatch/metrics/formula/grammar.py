"""The words, operators and functions of the language. Precedence is Python's."""

from enum import IntEnum

from finitewatch.metrics.formula.tree import Call, Node

MAX_CHARS = 32_768
MAX_DEPTH = 200
MAX_INTEGER = 2**64 - 1

KEYWORDS = frozenset({"if", "else", "and", "or", "not", "None"})
NON_FINITE = {"inf": "inf", "inff": "inf", "infinity": "inf", "nan": "nan"}  # in any letter case
COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">="})


class Precedence(IntEnum):
    """How tightly a construct binds."""

    CONDITIONAL = 0
    OR = 1
    AND = 2
    NOT = 3
    COMPARISON = 4
    SUM = 5
    PRODUCT = 6
    SIGN = 7
    EXPONENT = 8
    ATOM = 9


PREFIX = {"not": Precedence.NOT, "-": Precedence.SIGN, "+": Precedence.SIGN}
INFIX = {
    "or": Precedence.OR,
    "and": Precedence.AND,
    "+": Precedence.SUM,
    "-": Precedence.SUM,
    "*": Precedence.PRODUCT,
    "/": Precedence.PRODUCT,
    "%": Precedence.PRODUCT,
    "**": Precedence.EXPONENT,
}

# The fewest and the most arguments.
FUNCTIONS: dict[str, tuple[int, int | None]] = {
    "ABS": (1, 1),
    "AVG": (1, 1),
    "CLAMP": (3, 3),
    "COALESCE": (1, None),
    "CONCAT": (2, None),
    "LOG": (1, 1),
    "MAX": (1, None),
    "MEDIAN": (1, 1),
    "MIN": (1, None),
    "MOD": (2, 2),
    "NAN_TO_NUM": (1, 4),
    "NOISE_CLAMP": (2, 2),
    "QUANTILE": (2, 2),
    "ROUND": (1, 2),
    "SQRT": (1, 1),
    "STD": (1, 1),
    "SUM": (1, 1),
    "SUM_PRESENT": (1, None),
    "TO_INT": (1, 1),
}


def operand_precedences(operator: str) -> tuple[int, int]:
    """The lowest precedence that each operand of an infix operator may have without brackets."""
    if operator == "**":
        return Precedence.ATOM, Precedence.SIGN
    return INFIX[operator], INFIX[operator] + 1


def is_aggregate(node: Node) -> bool:
    """MIN and MAX run over records with one argument, and within a record with several."""
    if not isinstance(node, Call):
        return False
    if node.function in ("MIN", "MAX"):
        return len(node.operands) == 1
    return node.function in ("AVG", "SUM", "STD", "MEDIAN", "QUANTILE")
