"""Formula errors, which carry their position in the text, and spelling suggestions."""

from collections.abc import Iterable
from difflib import get_close_matches

_CONTEXT_CHARS = 50


class FormulaError(ValueError):
    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(f"column {offset + 1}: {cause}")
        self.cause = cause
        self.offset = offset

    def pointing_into(self, formula: str) -> str:
        """The message, then the formula with a caret under the fault."""
        start = max(0, self.offset - _CONTEXT_CHARS)
        end = self.offset + _CONTEXT_CHARS
        lead, tail = "..." * (start > 0), "..." * (end < len(formula))
        shown = "".join(char if char.isprintable() else " " for char in formula[start:end])
        return f"{self}\n    {lead}{shown}{tail}\n    {' ' * (len(lead) + self.offset - start)}^"


def nearest(name: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    near = nearest(name, known)
    return "" if near is None else f"; did you mean {near}?"
