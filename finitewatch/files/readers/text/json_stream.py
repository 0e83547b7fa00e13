"""Walks a JSON document that is too large to hold, one member or element at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Progress, text_blocks

_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_VALUE_CHARS = 256 << 20
# Kineto leaves control characters unescaped, and has written a bare N/A.
_DECODER = json.JSONDecoder(strict=False)
_BARE = "N/A"


class JsonStream:
    def __init__(self, path: Path, progress: Progress | None) -> None:
        self.path = path
        self._pieces = codecs.iterdecode(text_blocks(path, progress), "utf-8", errors="replace")
        self._text, self._at = "", 0
        self._line, self._counted_to = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if self._text.startswith(_BARE, error.pos):
                    self._text = f"{self._text[: error.pos]}NaN{self._text[error.pos + 3 :]}"
                    continue
                is_cut_off = error.pos > len(self._text) - 16 or error.msg.startswith(
                    "Unterminated"
                )
                if is_cut_off and self._read_more():
                    continue
                self._at = error.pos
                cause = "it ends early; is it cut short?" if is_cut_off else error.msg
                raise self.error(f"not valid JSON: {cause}") from None
            except (RecursionError, ValueError):
                raise self.error("a value is too deep or too long") from None
            if end < len(self._text) - 2 or not self._read_more():  # a number may be cut off
                self._at = end
                return value

    def elements(self) -> Iterator[None]:
        """Stops before each element of a list, for the caller to read it."""
        self._expect("[")
        while self.peek() != "]":
            yield
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")

    def members(self) -> Iterator[Any]:
        """Gives each key of an object, for the caller to read its value."""
        self._expect("{")
        while self.peek() != "}":
            key = self.value()
            self._expect(":")
            yield key
            if self.peek() != "}":
                self._expect(",")
        self._expect("}")

    def error(self, cause: str) -> ReadError:
        return ReadError(f"{self.path}:{self.line}: {cause}")

    def _expect(self, mark: str) -> None:
        found = self.peek()
        if found != mark:
            cause = f"expected {mark!r}" if found else "it ends early; is it cut short?"
            raise self.error(f"not valid JSON: {cause}")
        self._at += 1

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long value is parsed only a few times."""
        rest = len(self._text) - self._at
        if rest > _MAX_VALUE_CHARS:
            raise self.error(f"a value is longer than {_MAX_VALUE_CHARS:,} characters")
        pieces, size = [], 0
        while size <= min(rest, _MAX_VALUE_CHARS - rest) and (piece := next(self._pieces, None)):
            pieces.append(piece)
            size += len(piece)
        if not pieces:
            return False
        self._line = self.line
        self._text, self._at, self._counted_to = "".join([self._text[self._at :], *pieces]), 0, 0
        return True
