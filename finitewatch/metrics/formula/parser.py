"""Parses a formula into a syntax tree, by precedence climbing."""

from finitewatch.metrics.formula import grammar
from finitewatch.metrics.formula.errors import FormulaError, suggestion
from finitewatch.metrics.formula.grammar import COMPARISONS, FUNCTIONS, INFIX, PREFIX, Precedence
from finitewatch.metrics.formula.tokens import Kind, Token, tokenize
from finitewatch.metrics.formula.tree import (
    Absent,
    Binary,
    Branch,
    Call,
    Comparison,
    Conditional,
    Name,
    Node,
    Number,
    Text,
    Unary,
    Variable,
)

_TOO_DEEP = f"the formula nests more than {grammar.MAX_DEPTH} deep; split it into several metrics"


def parse(formula: str) -> Node:
    if len(formula) > grammar.MAX_CHARS:
        raise FormulaError(
            f"the formula is longer than {grammar.MAX_CHARS} characters", grammar.MAX_CHARS
        )
    tree = _Parser(formula).parse()
    _check_depth(tree)
    return tree


def _check_depth(tree: Node) -> None:
    """A long sum is a deep tree although the parser never recursed into it."""
    level = [tree]
    for _ in range(grammar.MAX_DEPTH):
        level = [child for node in level if isinstance(node, Branch) for child in node.operands]
        if not level:
            return
    raise FormulaError(_TOO_DEEP, level[0].offset)


class _Parser:
    def __init__(self, formula: str) -> None:
        self._tokens = list(tokenize(formula))
        self._index = 0
        self._depth = 0

    def parse(self) -> Node:
        tree = self._expression(Precedence.CONDITIONAL)
        if self._next.kind is not Kind.END:
            raise self._unexpected("an operator")
        return tree

    @property
    def _next(self) -> Token:
        return self._tokens[self._index]

    @property
    def _symbol(self) -> str | None:
        return self._next.text if self._next.kind is Kind.SYMBOL else None

    def _take(self) -> Token:
        self._index += 1
        return self._tokens[self._index - 1]

    def _expect(self, symbol: str, wanted: str) -> None:
        if self._symbol != symbol:
            raise self._unexpected(wanted)
        self._take()

    def _unexpected(self, wanted: str) -> FormulaError:
        token = self._next
        found = "the end" if token.kind is Kind.END else f"{token.text!r:.60}"
        hint = suggestion(token.text, grammar.KEYWORDS) if token.kind is Kind.NAME else ""
        return FormulaError(f"expected {wanted}, found {found}{hint}", token.offset)

    def _expression(self, min_precedence: int) -> Node:
        self._depth += 1
        if self._depth > grammar.MAX_DEPTH:
            raise FormulaError(_TOO_DEEP, self._next.offset)
        left = self._operand(min_precedence)
        while True:
            symbol, offset = self._symbol, self._next.offset
            if symbol in INFIX and INFIX[symbol] >= min_precedence:
                self._take()
                right = self._expression(grammar.operand_precedences(symbol)[1])
                left = Binary((left, right), symbol, offset=offset)
            elif symbol in COMPARISONS and min_precedence <= Precedence.COMPARISON:
                left = self._comparison(left)
            elif symbol == "if" and min_precedence <= Precedence.CONDITIONAL:
                self._take()
                condition = self._expression(Precedence.OR)
                self._expect("else", "'else' (write `else None` where the metric does not apply)")
                otherwise = self._expression(Precedence.CONDITIONAL)
                left = Conditional((left, condition, otherwise), offset=offset)
            else:
                self._depth -= 1
                return left

    def _comparison(self, first: Node) -> Node:
        offset, operands, operators = self._next.offset, [first], []
        while self._symbol in COMPARISONS:
            operators.append(self._take().text)
            operands.append(self._expression(Precedence.SUM))
        return Comparison(tuple(operands), tuple(operators), offset=offset)

    def _operand(self, min_precedence: int) -> Node:
        symbol, token = self._symbol, self._next
        if symbol in PREFIX and PREFIX[symbol] >= min_precedence:
            self._take()
            return Unary((self._expression(PREFIX[symbol]),), symbol, offset=token.offset)
        if symbol == "(":
            self._take()
            inner = self._expression(Precedence.CONDITIONAL)
            self._expect(")", f"')' to close the '(' at column {token.offset + 1}")
            return inner
        if token.kind is Kind.END or symbol not in (None, "None"):
            raise self._unexpected("a number, a name or '('")
        self._take()
        if token.kind is Kind.NAME and self._symbol == "(":
            return self._call(token)
        return _leaf(token)

    def _call(self, name: Token) -> Node:
        if name.text not in FUNCTIONS:
            hint = suggestion(name.text, FUNCTIONS) or f"; there are {', '.join(FUNCTIONS)}"
            raise FormulaError(f"unknown function {name.text}{hint}", name.offset)
        self._take()
        arguments = [] if self._symbol == ")" else [self._expression(Precedence.CONDITIONAL)]
        while self._symbol == ",":
            self._take()
            arguments.append(self._expression(Precedence.CONDITIONAL))
        self._expect(")", f"',' or the ')' that closes {name.text}")
        fewest, most = FUNCTIONS[name.text]
        if len(arguments) < fewest or (most is not None and len(arguments) > most):
            wanted = f"{fewest} or more" if most is None else f"{fewest} to {most}"
            wanted = str(fewest) if fewest == most else wanted
            raise FormulaError(
                f"{name.text} takes {wanted} argument{'s' * (most != 1)}, not {len(arguments)}",
                name.offset,
            )
        return Call(tuple(arguments), name.text, offset=name.offset)


def _leaf(token: Token) -> Node:
    match token.kind:
        case Kind.NUMBER:
            return Number(_number(token.text), offset=token.offset)
        case Kind.TEXT:
            return Text(token.text, offset=token.offset)
        case Kind.VARIABLE:
            return Variable(token.text, offset=token.offset)
        case Kind.NAME | Kind.QUOTED_NAME:
            return Name(token.text, offset=token.offset)
        case _:
            return Absent(offset=token.offset)


def _number(text: str) -> int | float:
    if text.isdigit() and len(text) <= 20 and int(text) <= grammar.MAX_INTEGER:
        return int(text)
    return float(text)
