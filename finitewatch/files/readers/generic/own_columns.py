"""Checks a plain table, gives it our own column names, and leaves out columns without numbers."""

from collections.abc import Callable, Iterable
from pathlib import Path

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.counter_names import canonical, names_problem
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.generic.spelled_columns import DoubtError, spelled_columns
from finitewatch.files.readers.text.headings import KERNEL_HEADINGS
from finitewatch.files.readers.text.numbers import CellError, Notation, are_numbers, typed
from finitewatch.files.readers.text.total_rows import TotalRows
from finitewatch.protocol import kernel_records
from finitewatch.protocol.kernel_records import LAUNCHES, MAX_LAUNCHES


class OwnColumns:
    def __init__(self, path: Path, context: ReadContext) -> None:
        self._path, self._context = path, context
        self._notation = Notation(context.decimal, likely_point=True)
        self._left_out: set[str] = set()
        self._counters: set[str] = set()
        self._totals = TotalRows(path, context)
        self._is_spelled = False  # whether even the kernel's column has another name

    def column_names(self, names: Iterable[str], line: int = 1) -> dict[int, str]:
        """Canonical names by position, without the daemon's own `_` columns of an export."""
        kept = {i: canonical(name) for i, name in enumerate(names) if name.strip()}
        kept = {i: name for i, name in kept.items() if name[0] != "_" or name == LAUNCHES}
        folded = {name.casefold(): index for index, name in kept.items()}
        key = next((name for name in KERNEL_HEADINGS if name in folded), kernel_records.KERNEL)
        if key != kernel_records.KERNEL:
            kept[folded[key]], self._is_spelled = kernel_records.KERNEL, True
        found = list(kept.values())
        text = [name for name in kernel_records.TEXT_COLUMNS if found.count(name) == 1]
        if kernel_records.KERNEL not in found:
            raise ReadError(f"{self._path}:{line}: there is no kernel column, only {found!r:.200}")
        if found.count(LAUNCHES) > 1:
            raise ReadError(f"{self._path}:{line}: there are several columns {LAUNCHES}")
        if problem := names_problem(name for name in found if name not in (*text, LAUNCHES)):
            raise ReadError(f"{self._path}:{line}: {problem}")
        return kept

    def is_left_out(self, name: str, holds_only_words: Callable[[], bool]) -> bool:
        """A column that has had a number stays, so that a word in it is an error."""
        is_undecided = name not in self._left_out and name not in self._counters
        if (
            is_undecided
            and name not in (*kernel_records.QUANTITIES, LAUNCHES)
            and holds_only_words()
        ):
            self._context.remark(f"{self._path}: column {name} holds no numbers, and is left out")
            self._left_out.add(name)
        return name in self._left_out

    def records(self, frame: pl.DataFrame, locate: Callable[[int], str]) -> pa.Table:
        """`frame` has the names from `column_names`. `locate` gives a row's place for an error."""
        kept = []
        for column in frame:
            try:
                if (checked := self._checked(column)) is not None:
                    kept.append(checked.alias(column.name))
            except CellError as error:
                raise ReadError(f"{locate(error.row)}: column {column.name}: {error}") from None
        frame = pl.DataFrame(self._totals.without(pl.DataFrame(kept).to_arrow()))
        try:
            frame = self._with_spelled_columns(frame)
        except DoubtError as error:
            if self._is_spelled:
                raise ReadError(f"{self._path}: {error}") from None
            self._context.remark(f"{self._path}: {error}")
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())

    def _with_spelled_columns(self, frame: pl.DataFrame) -> pl.DataFrame:
        spelled = spelled_columns(frame.columns)
        frame = frame.with_columns(value.alias(name) for name, (_, value) in spelled.items())
        if LAUNCHES in spelled:
            frame = frame.filter(pl.col(LAUNCHES).ne_missing(0))  # kernels that never ran
            try:
                frame = frame.with_columns(_launch_counts(frame[LAUNCHES]))
            except CellError as error:
                raise DoubtError(f"column {spelled[LAUNCHES][0]}: {error}") from None
        # In a table with our own names, a user's pack may have a formula for any column.
        return frame.drop(source for source, _ in spelled.values()) if self._is_spelled else frame

    def _checked(self, column: pl.Series) -> pl.Series | None:
        name, dtype = column.name, column.dtype
        if name in kernel_records.TEXT_COLUMNS:
            if dtype.is_nested() or dtype == pl.Binary:
                raise CellError(0, f"it must hold text, not {dtype}")
            return _text(name, column.cast(pl.String).str.strip_chars())
        if dtype == pl.Duration:
            column = column.dt.total_nanoseconds()
        elif dtype in (pl.Decimal, pl.Float16, pl.Int128):
            column = column.cast(pl.Float64)
        elif dtype in (pl.String, pl.Categorical, pl.Enum):
            cells = column.cast(pl.String)
            if self.is_left_out(name, lambda: set(are_numbers(cells).drop_nulls()) == {False}):
                return None
            column = typed(self._notation.plain(cells))
        elif not (dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)):
            if self.is_left_out(name, lambda: True):
                return None
            raise CellError(0, f"it must hold numbers, not {dtype}")
        if name == LAUNCHES:
            return _launch_counts(column)
        if column.count():
            self._counters.add(name)
        return None if name in self._left_out else column


def _launch_counts(cells: pl.Series) -> pl.Series:
    counts = cells.cast(pl.Float64)
    if (wrong := ~counts.is_between(1, MAX_LAUNCHES) | (counts != counts.floor())).any():
        row = wrong.arg_true()[0]
        raise CellError(row, f"{cells[row]} is no number of launches; it must be 1 or more")
    return counts.cast(pl.Int64)


def _text(name: str, cells: pl.Series) -> pl.Series:
    cells = cells.replace("", None)
    if name == kernel_records.KERNEL and cells.has_nulls():
        raise CellError(cells.is_null().arg_true()[0], "the name is missing")
    if allowed := kernel_records.ALLOWED_TEXT.get(name):
        cells = cells.str.to_lowercase().replace("n/a", None)
        if (wrong := ~cells.is_in(allowed)).any():
            row = wrong.arg_true()[0]
            raise CellError(row, f"{cells[row]!r:.60} is none of {', '.join(allowed)}")
    return cells
