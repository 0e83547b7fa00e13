"""A CSV file's header and rows, with line numbers, as profilers and spreadsheets save them."""

import codecs
import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from finitewatch.readers.decimal import Decimal
from finitewatch.readers.errors import ReadError
from finitewatch.readers.numbers import CellError, parse_column, parse_number

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 50
_CELLS_PER_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Chunk:
    lines: Sequence[int]
    columns: Sequence[Sequence[str]]


class CsvFile:
    """The header is the first line that has the column `key`, in any letter case."""

    def __init__(self, path: Path, key: str, decimal: Decimal | None) -> None:
        self.path = path
        self._decimal = decimal
        try:
            self._encoding = _encoding(path)
            with self._open() as file:
                self.header_line, self._delimiter, self.header = self._find_header(file, key)
        except OSError as error:
            raise ReadError(f"{path}: cannot be read: {error.strerror}") from None

    def find(self, name: str) -> int | None:
        if name in self.header:
            return self.header.index(name)
        folded = [column.casefold() for column in self.header]
        return folded.index(name.casefold()) if name.casefold() in folded else None

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while batch := list(islice(rows, max(1, _CELLS_PER_CHUNK // len(self.header)))):
            lines, cells = zip(*batch, strict=True)
            yield Chunk(lines, list(zip(*cells, strict=True)))

    def numbers(self, chunk: Chunk, column: int) -> pa.Array:
        try:
            return parse_column(chunk.columns[column], self._decimal, likely_point=self._is_plain)
        except CellError as error:
            raise self.fault(chunk, error.row, column, str(error)) from None

    def number(self, chunk: Chunk, row: int, column: int) -> int | float | None:
        try:
            cell = chunk.columns[column][row]
            return parse_number(cell, self._decimal, likely_point=self._is_plain)
        except ValueError as error:
            raise self.fault(chunk, row, column, str(error)) from None

    def fault(self, chunk: Chunk, row: int, column: int, cause: str) -> ReadError:
        return ReadError(f"{self.path}:{chunk.lines[row]}: column {self.header[column]}: {cause}")

    @property
    def _is_plain(self) -> bool:
        return self._delimiter == ","

    def _open(self) -> TextIO:
        return self.path.open(encoding=self._encoding, errors="replace", newline="")

    def _find_header(self, file: TextIO, key: str) -> tuple[int, str, list[str]]:
        is_empty = True
        for number in range(1, _MAX_LINES_ABOVE_HEADER + 2):
            line = file.readline(1 << 22)
            is_empty = is_empty and not line.strip()
            for delimiter in _DELIMITERS:
                try:
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                except csv.Error:
                    continue
                header = [cell.strip() for cell in cells]
                if key.casefold() in (name.casefold() for name in header):
                    while not header[-1]:
                        header.pop()
                    return number, delimiter, header
        cause = "the file is empty" if is_empty else f"found no header with a {key} column"
        raise ReadError(f"{self.path}:1: {cause}")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self.header)
        with self._open() as file:
            for _ in range(self.header_line):
                file.readline()
            reader = csv.reader(file, delimiter=self._delimiter, skipinitialspace=True)
            line = self.header_line + 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells) and cells != self.header:
                        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                            hint = "; is the file cut short?" if len(cells) < width else ""
                            raise ReadError(
                                f"{self.path}:{line}: the row has {len(cells)} cells and the "
                                f"header has {width}{hint}"
                            )
                        yield line, cells[:width]
                    line = self.header_line + reader.line_num + 1
            except (csv.Error, OSError) as error:
                raise ReadError(f"{self.path}:{line}: {error}") from None


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(1 << 22)
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"
