"""A CSV table in chunks, with line numbers, as profilers and spreadsheets save it.

Arrow reads each block of the file. A block with anything unusual is read again row by row, in order
to skip empty rows and repeated headers, and to give the line number of an error.
"""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from finitewatch.files.readers import files
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.decimal import Decimal
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.text.numbers import CellError, Notation, are_numbers, typed

_BLOCK_BYTES = 32 << 20
_WIDE_COLUMNS = 100
_ARROW_BLOCK_BYTES = 4 << 20
_CELLS_PER_SLOW_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Chunk:
    lines: Sequence[int]
    columns: Sequence[pa.ChunkedArray]  # text, or numbers where Arrow could tell
    as_text: Callable[[], Sequence[pa.ChunkedArray]]

    def text(self, column: int) -> pa.ChunkedArray:
        is_text = pa.types.is_string(self.columns[column].type)
        return pc.utf8_trim_whitespace((self.columns if is_text else self.as_text())[column])


class CsvFile:
    def __init__(
        self,
        path: Path,
        keys: Sequence[str],
        context: ReadContext,
        text: Sequence[str] = (),
        *,
        header: files.Header | None = None,
        among_others: bool = False,
    ) -> None:
        """The header is the first line with one of the columns `keys`, which hold text.

        With `among_others`, the file may also hold lines of prose and other tables.
        """
        head = files.Head(path)
        header = header or head.header(*keys)
        self._among_others, self._is_in_other_table = among_others, False
        if header is None:
            cause = f"found no header with a {keys[0]} column"
            raise ReadError(f"{path}:1: {cause if head.text.strip() else 'the file is empty'}")
        self.path, self.header, self._context = path, header, context
        self.key = header.find(*keys) or 0
        self._text = {self.key} | {i for name in text if (i := header.find(name)) is not None}
        is_comma_separated = header.delimiter == ","
        self._infers_types = is_comma_separated and context.decimal is not Decimal.COMMA
        self._notation = Notation(context.decimal, likely_point=is_comma_separated)

    def chunks(self) -> Iterator[Chunk]:
        is_empty = True
        for chunk in self._chunks(self._context):
            is_empty = False
            yield chunk
        if is_empty:
            raise self.header_error("there is a header but no row under it")

    def numbers(self, chunk: Chunk, columns: Sequence[int]) -> list[pa.ChunkedArray]:
        found = [chunk.columns[column] for column in columns]
        if all(_is_numeric(array) for array in found):
            return found
        cells = self._stacked(chunk, columns)
        rest = (self._stacked(other, columns) for other in copy(self)._chunks(ReadContext()))
        rows = len(chunk.lines)
        try:
            plain = self._notation.plain(cells, lambda: rest)
        except CellError as error:
            column, row = divmod(error.row, rows)
            raise self.cell_error(chunk, row, columns[column], str(error)) from None
        pieces = (typed(plain.slice(start, rows)) for start in range(0, len(plain), rows))
        return [pa.chunked_array([piece.to_arrow()]) for piece in pieces]

    def names(self, chunk: Chunk, column: int) -> pa.ChunkedArray:
        """A text column in which an empty cell is an error."""
        names = chunk.text(column)
        if (row := pc.index(names, "").as_py()) >= 0:
            raise self.cell_error(chunk, row, column, "the name is missing")
        return names

    def holds_only_words(self, chunk: Chunk, column: int) -> bool:
        if _is_numeric(chunk.columns[column]):
            return False
        found = are_numbers(pl.Series(chunk.text(column))).drop_nulls()
        return found.len() > 0 and not found.any()

    def location(self, chunk: Chunk, row: int) -> str:
        return f"{self.path}:{chunk.lines[row]}"

    def cell_error(self, chunk: Chunk, row: int, column: int, cause: str) -> ReadError:
        name = self.header.cells[column]
        return ReadError(f"{self.location(chunk, row)}: column {name}: {cause}")

    def header_error(self, cause: str) -> ReadError:
        return ReadError(f"{self.path}:{self.header.line}: {cause}")

    def _stacked(self, chunk: Chunk, columns: Sequence[int]) -> pl.Series:
        """The columns end to end, as text: Arrow may have misread 1.234 where it means 1234."""
        text = chunk.as_text()
        return pl.Series(pa.chunked_array([part for i in columns for part in text[i].chunks]))

    def _chunks(self, context: ReadContext) -> Iterator[Chunk]:
        line, self._is_in_other_table = self.header.line + 1, False
        # Each column of each block has a fixed cost, so a wide table gets larger blocks.
        size = _BLOCK_BYTES // (1 if len(self.header.cells) > _WIDE_COLUMNS else 4)
        pieces = files.text_blocks(self.path, context.progress, size)
        for block in files.whole_lines(
            self.path, self._below_header(pieces), quoted=True, line=line
        ):
            lines = range(line, line + block.count(b"\n") + (not block.endswith(b"\n")))
            columns = self._parse_with_arrow(block, infer=self._infers_types)
            is_odd = self._is_in_other_table or files.MARK.encode() in block
            if columns and not is_odd and self._is_ordinary(columns, len(lines)):
                again = partial(self._parse_with_arrow, block, infer=False)
                yield Chunk(lines, columns, again if self._infers_types else columns.copy)
            else:
                yield from self._parse_by_rows(context.decode(self.path, block, line), line)
            line = lines.stop
            if not block.endswith(b"\n"):
                context.note_missing_newline(self.path, line - 1)

    def _below_header(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        above = self.header.line
        for piece in pieces:
            *lines, rest = piece.split(b"\n", above)
            if not (above := above - len(lines)):
                yield rest

    def _parse_with_arrow(self, block: bytes, *, infer: bool) -> list[pa.ChunkedArray]:
        names = [str(index) for index in range(len(self.header.cells))]
        text = [names[index] for index in self._text] if infer else names
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=_ARROW_BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(delimiter=self.header.delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(text, pa.string()), null_values=["", "N/A", "n/a"]
                ),
            )
        except pa.ArrowInvalid:
            return []
        # Arrow accepts an unclosed quote, and reads a quote after a space as part of the text.
        has_open_quote = block.count(b'"', block.rfind(b"\n", 0, -1) + 1) % 2
        has_space_before_quote = pc.any(pc.starts_with(table.column(self.key), ' "')).as_py()
        return [] if has_open_quote or has_space_before_quote else table.columns

    def _is_ordinary(self, columns: Sequence[pa.ChunkedArray], lines: int) -> bool:
        keys = pc.utf8_lower(pc.utf8_trim_whitespace(pc.unique(columns[self.key])))
        odd = pa.array(["", self.header.cells[self.key].lower()])
        return (
            len(columns[0]) == lines
            and not pc.any(pc.is_in(keys, odd)).as_py()
            and not any(pa.types.is_binary(column.type) for column in columns)
        )

    def _parse_by_rows(self, text: str, first_line: int) -> Iterator[Chunk]:
        rows = self._rows(text.replace(files.MARK, ""), first_line)
        size = max(1, _CELLS_PER_SLOW_CHUNK // len(self.header.cells))
        while batch := list(islice(rows, size)):
            lines, cells = zip(*batch, strict=True)
            columns = [pa.chunked_array([each], pa.string()) for each in zip(*cells, strict=True)]
            yield Chunk(lines, columns, columns.copy)

    def _rows(self, text: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
        header, line = self.header, first_line
        width = len(header.cells)
        # The added NUL line ends up within the last cell if that cell's quote is never closed.
        lines = io.StringIO(text.removesuffix("\n") + "\n\0", newline="\n")
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if cells[-1:] != ["\0"] and cells and cells[-1].endswith("\n\0"):
                    raise csv.Error("a quote is never closed; is the file cut short?")
                given = [cell.strip(" \t\r\0\ufeff") for cell in cells]
                if self._is_row(given):
                    if header.cells[self.key] in given and not any(c[:1].isdigit() for c in given):
                        raise csv.Error("a second header with other columns; save it apart")
                    if len(cells) < width or any(given[width:]):
                        hint = "; is the file cut short?" * (len(cells) < width)
                        raise csv.Error(
                            f"the row has {len(cells)} cells and the header has {width}{hint}"
                        )
                    yield line, cells[:width]
                line = first_line + reader.line_num
        except csv.Error as error:
            raise ReadError(f"{self.path}:{line}: {error}") from None

    def _is_row(self, cells: list[str]) -> bool:
        """False for an empty row, a repeated header, and what lies between tables."""
        filled = [cell for cell in cells if cell]
        if cells[: len(self.header.cells)] == self.header.cells:
            self._is_in_other_table = False
            return False
        if self._among_others and not any(cell[0].isdigit() for cell in filled):
            if _without_units(filled) == _without_units(self.header.cells):
                raise csv.Error("a second header with other units; save it apart")
            self._is_in_other_table |= (
                len(filled) > 3 and all(cells[: len(filled)]) and cells[self.key :][:1] != [""]
            )
            return False
        return bool(filled) and not self._is_in_other_table


def _without_units(cells: list[str]) -> list[str]:
    return [cell.partition("(")[0] for cell in cells]


def _is_numeric(column: pa.ChunkedArray) -> bool:
    kind = column.type
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_null(kind))
