"""Reads a file in blocks or lines, gzipped or not, and finds a table's header in it."""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finitewatch.files.readers.errors import ReadError

Progress = Callable[[int], None]  # takes the number of bytes read since the last call

GZIP = b"\x1f\x8b"
_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 32 << 20
MARK = "\ufeff"  # of byte order. Files that were joined have one in the middle
_DELIMITERS = ",;\t|"


@dataclass(frozen=True, slots=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]

    def find(self, *names: str) -> int | None:
        """The first of `names` that is a column, in any letter case."""
        folded = [cell.casefold() for cell in self.cells]
        return next((folded.index(n.casefold()) for n in names if n.casefold() in folded), None)

    def has(self, *names: str) -> bool:
        return all(self.find(name) is not None for name in names)


class Head:
    """The start of a file, from which its format is detected."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes = next(text_blocks(path, size=_HEAD_BYTES), b"")
        self.text = decode(self.bytes)

    def header(self, *keys: str) -> Header | None:
        """The first line that has one of the columns `keys`."""
        return next(self.headers(*keys), None)

    def headers(self, *keys: str) -> Iterator[Header]:
        lines = enumerate(self.text.split("\n"), 1)
        return iter(lambda: find_header(lines, keys), None)


def find_header(lines: Iterable[tuple[int, str]], keys: Iterable[str]) -> Header | None:
    wanted = {key.casefold() for key in keys}
    for number, line in lines:
        folded = line.casefold()
        if any(key in folded for key in wanted):
            splits = {delimiter: split(line, delimiter) for delimiter in _DELIMITERS}
            fitting = [d for d, cells in splits.items() if wanted & set(map(str.casefold, cells))]
            if fitting:
                delimiter = max(fitting, key=lambda each: len(splits[each]))
                cells = splits[delimiter]
                while not cells[-1]:
                    cells.pop()
                return Header(number, delimiter, cells)
    return None


def split(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\r\n").lstrip(MARK)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip(" \t\r\ufeff") for cell in cells]


def decode(text: bytes, note: Callable[[int, str], None] | None = None) -> str:
    """`note` takes how many lines precede the first that is not UTF-8, and what was done."""
    try:
        return codecs.utf_8_decode(text)[0]  # leaves out a last character that was cut short
    except UnicodeDecodeError as error:
        is_from_excel = text.decode(errors="ignore").isascii()
        if note:
            done = (
                "is read as Windows-1252" if is_from_excel else "its bad bytes are read as \ufffd"
            )
            note(text.count(b"\n", 0, error.start), done)
        return text.decode("cp1252" if is_from_excel else "utf-8", errors="replace")


def blocks(path: Path, progress: Progress | None = None, size: int = 0) -> Iterator[bytes]:
    """Unpacks gzip, and converts UTF-16, which PowerShell's `>` writes, to UTF-8."""
    line, reported = 1, 0
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(GZIP)
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
            if (encoding := json.detect_encoding(stream.peek(4))).startswith("utf-16"):
                stream = codecs.EncodedFile(stream, "utf-8", encoding, errors="replace")
            while block := stream.read(size or _BLOCK_BYTES):
                line += block.count(b"\n") if is_gzipped else 0
                if progress:
                    progress(file.tell() - reported)
                    reported = file.tell()
                yield block
    except EOFError:
        raise ReadError(f"{path}:{line}: the gzip stream ends early; is it cut short?") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ReadError(f"{path}:{line}: the gzip stream is damaged: {error}") from None
    except OSError as error:
        raise ReadError(f"{path}: cannot be read: {error.strerror}") from None


def text_blocks(path: Path, progress: Progress | None = None, size: int = 0) -> Iterator[bytes]:
    """Without a byte-order mark. A block may end anywhere, even within a character."""
    has_cr_lines = None  # as in Excel's "CSV (Macintosh)"
    for block in blocks(path, progress, size):
        if has_cr_lines is None:
            block = block.removeprefix(codecs.BOM_UTF8)
            has_cr_lines = b"\n" not in block and b"\r" in block
        yield block.replace(b"\r", b"\n") if has_cr_lines else block


def whole_lines(
    path: Path, pieces: Iterable[bytes], *, quoted: bool = False, line: int = 1
) -> Iterator[bytes]:
    """Cuts the pieces again at line ends. With `quoted`, never inside double quotes.

    `line` is the number of the first line.
    """
    rest = b""
    for piece in pieces:
        if len(rest) > MAX_LINE_BYTES:
            raise ReadError(f"{path}:{line}: the line is longer than {MAX_LINE_BYTES >> 20} MiB")
        end = piece.rfind(b"\n") + 1
        if quoted and (rest.count(b'"') + piece.count(b'"', 0, end)) % 2:
            before = piece.rfind(b"\n", 0, max(0, piece.rfind(b'"', 0, end))) + 1
            end = before if piece.count(b'"', before, end) % 2 else end  # or it is a stray quote
        if end:
            lines, rest = b"".join((rest, memoryview(piece)[:end])), piece[end:]
            del piece
            line += lines.count(b"\n")
            yield lines
        else:
            rest += piece
    if rest:
        yield rest


def find_sibling(path: Path, name: str) -> Path | None:
    """The file `name` in the folder of `path`, in any letter case, gzipped or not."""
    return next((found for found in files_in(path.parent) if plain_name(found) == name), None)


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted((found for found in folder.iterdir() if found.is_file()), key=natural_order)
    except OSError as error:
        raise ReadError(f"{folder}: cannot be read: {error.strerror}") from None


def plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def natural_order(path: Path) -> list[str]:
    """A sort key that puts pass_2 before pass_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
