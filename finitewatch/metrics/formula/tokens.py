"""Splits a formula into tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.grammar import KEYWORDS, NON_FINITE


class Kind(Enum):
    NUMBER = auto()
    TEXT = auto()
    NAME = auto()
    QUOTED_NAME = auto()
    VARIABLE = auto()
    SYMBOL = auto()  # operators, punctuation and keywords
    END = auto()


@dataclass(frozen=True, slots=True)
class Token:
    kind: Kind
    text: str  # without quotes, escapes or `$`
    offset: int


_NAME = r"[A-Za-z_]\w*(?:\.\w+|\[\d+\])*"
_TOKEN = re.compile(
    rf"""
      (?P<SPACE>\s+)
    | (?P<NUMBER>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)
    | (?P<NAME>{_NAME})
    | (?P<VARIABLE>\$[A-Za-z_]\w*)
    | (?P<TEXT>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    | (?P<QUOTED_NAME>`(?:[^`\\]|\\.)+`)
    | (?P<SYMBOL>\*\*|[=!<>]=|[-+*/%<>(),])
    """,
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_PLAIN_NAME = re.compile(_NAME, re.ASCII)
_WORD_TAIL = re.compile(r"[\w.]+")
_ESCAPE = re.compile(r"""\\(["'`\\])""")

_HINTS = {
    "=": "write == to compare",
    "&": "write `and`",
    "|": "write `or`",
    "!": "write `not`, or != to compare",
    "^": "write ** for a power",
    "?": "write A if C else B",
    "$": "a variable's name must follow",
    "[": "an index is a whole number right behind a name, as in TCC_HIT[3]",
    '"': "the text is never closed",
    "'": "the text is never closed",
    "`": "the quoted name is empty or never closed",
}


def is_plain_name(name: str) -> bool:
    """Whether `name` reads as a name without backticks."""
    return (
        _PLAIN_NAME.fullmatch(name) is not None
        and name not in KEYWORDS
        and name.lower() not in NON_FINITE
    )


def tokenize(formula: str) -> Iterator[Token]:
    offset = 0
    while offset < len(formula):
        match = _TOKEN.match(formula, offset)
        if match is None:
            char = formula[offset]
            if char.isspace():  # such as a no-break space, pasted from a web page
                offset += 1
                continue
            hint = f": {_HINTS[char]}" if char in _HINTS else ""
            raise FormulaError(f"unexpected {char!r}{hint}", offset)
        if match.lastgroup != "SPACE":
            yield _token(match)
        offset = match.end()
    yield Token(Kind.END, "", len(formula))


def _token(match: re.Match[str]) -> Token:
    kind, text, offset = Kind[str(match.lastgroup)], match[0], match.start()
    if kind is Kind.NUMBER and (tail := _WORD_TAIL.match(match.string, match.end())):
        raise FormulaError(f"{text + tail[0]!r:.60} is not a number", offset)
    # A whole word is matched first, so `info` and `nanos` never get here as literals.
    if kind is Kind.NAME and text.lower() in NON_FINITE:
        return Token(Kind.NUMBER, NON_FINITE[text.lower()], offset)
    if kind is Kind.NAME and text in KEYWORDS:
        return Token(Kind.SYMBOL, text, offset)
    if kind in (Kind.TEXT, Kind.QUOTED_NAME):
        return Token(kind, _ESCAPE.sub(r"\1", text[1:-1]), offset)
    return Token(kind, text.removeprefix("$"), offset)
