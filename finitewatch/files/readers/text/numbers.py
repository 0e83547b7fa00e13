"""Text cells as numbers, however a profiler or a spreadsheet spelled them.

`117.344` and `2,816` each have two readings, a factor of 1000 apart. The file's other numbers
decide between them, and where they cannot, the user must.
"""

import re
from collections.abc import Callable, Iterable

import polars as pl

from finitewatch.files.readers.decimal import Decimal

ABSENT = ["", "n/a", "na", "#n/a", "null", "none", "-"]

_NAN = r"^[+-]?([qs]?nan(\(\w*\))?|1[.,]#(ind|qnan|snan)0*|#(div/0|num|value)!)$"
_INFINITY = r"^[+-]?(inf|infinity|∞|1[.,]#inf0*)$"
_GAP = "[ '\u00a0\u202f\u2019]"
_GAPPED = rf"^[+-]?[0-9]{{1,3}}({_GAP}[0-9]{{3}})+([.,][0-9]*)?$"
_WHOLE = r"^[+-]?[0-9]+$"
_SCIENTIFIC = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)e[+-]?[0-9]+$"
_STYLES = {
    Decimal.POINT: r"^[+-]?(([1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}|[0-9]+)(\.[0-9]*)?|\.[0-9]+)$",
    Decimal.COMMA: r"^[+-]?(([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]+)(,[0-9]*)?|,[0-9]+)$",
}


class CellError(ValueError):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class Notation:
    """How one file writes its numbers."""

    def __init__(self, decimal: Decimal | None, *, likely_point: bool = False) -> None:
        """With `likely_point`, `117.344` has a decimal point unless other cells show otherwise."""
        self._given = decimal
        self._likely_point = likely_point
        self._seen: set[Decimal] = set()

    def plain(
        self, cells: pl.Series, rest_of_file: Callable[[], Iterable[pl.Series]] = tuple
    ) -> pl.Series:
        """Each cell as Python would write it, or null if it is absent."""
        cell = self._survey(cells)
        point, comma = cell["point"], cell["comma"]
        ambiguous = point & comma
        if ambiguous.any() and not (self._given or self._seen):
            for more in rest_of_file():
                self._survey(more)
                if self._seen:
                    break
        style = self._given or (next(iter(self._seen)) if len(self._seen) == 1 else None)
        if style is None:
            if self._likely_point and not self._seen:
                ambiguous = ambiguous & cell["text"].str.contains(",")
            if ambiguous.any():
                row = ambiguous.arg_true()[0]
                raise CellError(row, _ambiguity(cells[row].strip(), is_mixed=bool(self._seen)))
        fits = cell[self._given.value] if self._given else point | comma
        if (wrong := ~(fits | cell["neutral"])).any():
            row = wrong.arg_true()[0]
            wanted = f" with a decimal {self._given}" if (point | comma)[row] else ""
            raise CellError(row, f'"{cells[row]:.60}" is not a number{wanted}')
        text = pl.col("text")
        with_comma = pl.col("comma") if style is Decimal.COMMA else ~pl.col("point")
        return cell.select(
            pl.when(with_comma & ~pl.col("neutral"))
            .then(text.str.replace_all(".", "", literal=True).str.replace(",", "."))
            .when("point")
            .then(text.str.replace_all(",", ""))
            .otherwise(text.str.replace(",", "."))
        ).to_series()

    def _survey(self, cells: pl.Series) -> pl.DataFrame:
        cell = _classified(cells)
        point, comma = cell["point"], cell["comma"]
        for style, only in ((Decimal.POINT, point & ~comma), (Decimal.COMMA, comma & ~point)):
            if only.any():
                self._seen.add(style)
        return cell


def are_numbers(cells: pl.Series) -> pl.Series:
    """Null where a cell is absent."""
    is_number = pl.any_horizontal("point", "comma", "neutral")
    return _classified(cells).select(pl.when(pl.col("text").is_not_null()).then(is_number))[:, 0]


def typed(plain: pl.Series) -> pl.Series:
    """Integers if all are whole, so that timestamps keep their last digits."""
    for dtype in (pl.Int64, pl.UInt64):
        whole = plain.cast(dtype, strict=False)
        if whole.null_count() == plain.null_count():
            return whole
    return plain.cast(pl.Float64)


def _classified(cells: pl.Series) -> pl.DataFrame:
    """`neutral` cells read alike in every notation."""
    text, neutral = pl.col("text"), pl.col("neutral")
    signed_infinity = pl.when(text.str.starts_with("-")).then(pl.lit("-inf"))
    return (
        cells.to_frame("text")
        .lazy()
        .select(text.str.strip_chars().str.to_lowercase().str.replace("\u2212", "-"))
        .select(
            text=pl.when(text.is_in(ABSENT))
            .then(None)
            .when(text.str.contains(_NAN))
            .then(pl.lit("nan"))
            .when(text.str.contains(_INFINITY))
            .then(signed_infinity.otherwise(pl.lit("inf")))
            .when(text.is_in(["true", "false"]))
            .then((text == "true").cast(pl.Int8).cast(pl.String))
            .when(text.str.contains(_GAPPED))
            .then(text.str.replace_all(_GAP, ""))
            .otherwise(text)
        )
        .with_columns(
            neutral=text.str.contains(f"{_WHOLE}|{_SCIENTIFIC}|^(nan|-?inf)$").fill_null(True)
        )
        .with_columns(
            (~neutral & text.str.contains(pattern)).alias(style.value)
            for style, pattern in _STYLES.items()
        )
        .collect(engine="in-memory")
    )


def _ambiguity(cell: str, *, is_mixed: bool) -> str:
    mixed = "The file has both decimal marks; if it joins several runs, read each alone. "
    return (
        f'"{cell}" may be {cell.replace(",", ".")} or {re.sub("[.,]", "", cell)}. '
        f"{mixed * is_mixed}Pass --decimal point or --decimal comma."
    )
