"""A column of CSV cells as numbers, however a profiler or a spreadsheet spelled them."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.readers.decimal import Decimal


class CellError(ValueError):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


_ABSENT = {"", "n/a", "na", "#n/a", "null", "none", "-"}
_NAN = re.compile(r"[+-]?(nan(\(\w*\))?|1[.,]#(ind|qnan|snan)0*)")
_INFINITY = re.compile(r"[+-]?(inf|infinity|∞|1[.,]#inf0*)")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED_GROUPS = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}(?!\d))")
_STYLES = {
    Decimal.POINT: re.compile(r"[+-]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[+-]?\d+)?"),
    Decimal.COMMA: re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?"),
}


def parse_column(cells: Sequence[str], decimal: Decimal | None, *, likely_point: bool) -> pa.Array:
    """Integers if all are whole, so that timestamps keep their last digits.

    `likely_point` says that `117.344` needs no `decimal`, as in a file that commas divide.
    """
    text = pa.array(cells, pa.string())
    plain_types = [pa.int64(), pa.uint64()]
    if decimal is Decimal.POINT or (decimal is None and likely_point):
        plain_types.append(pa.float64())
    if not pc.any(pc.match_substring(text, "x", ignore_case=True)).as_py():  # Arrow reads hex
        for dtype in plain_types:
            try:
                return text.cast(dtype)
            except pa.ArrowInvalid:
                continue
    values = []
    for row, cell in enumerate(cells):
        try:
            values.append(parse_number(cell, decimal, likely_point=likely_point))
        except ValueError as error:
            raise CellError(row, str(error)) from None
    if all(v is None or (isinstance(v, int) and abs(v) < 2**63) for v in values):
        return pa.array(values, pa.int64())
    return pa.array([None if value is None else float(value) for value in values], pa.float64())


def holds_only_words(cells: Sequence[str]) -> bool:
    given = {cell.strip().lower() for cell in cells} - _ABSENT
    return bool(given) and not any(
        re.match(r"[+-]?[.,]?\d[^a-df-z]*$", text)
        or _NAN.fullmatch(text)
        or _INFINITY.fullmatch(text)
        for text in given
    )


def parse_number(cell: str, decimal: Decimal | None, *, likely_point: bool) -> int | float | None:
    text = _SPACED_GROUPS.sub("", cell.strip().lower().replace("\u2212", "-"))
    if text in _ABSENT:
        return None
    if _NAN.fullmatch(text):
        return math.nan
    if _INFINITY.fullmatch(text):
        return -math.inf if text.startswith("-") else math.inf
    if decimal is None and _AMBIGUOUS.fullmatch(text) and not (likely_point and "." in text):
        raise ValueError(
            f'"{cell}" may be {text.replace(",", ".")} or {re.sub("[.,]", "", text)}. '
            "Pass --decimal point or --decimal comma."
        )
    for style in Decimal if decimal is None else [decimal]:
        if _STYLES[style].fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            grouping, mark = ",." if style is Decimal.POINT else ".,"
            plain = text.replace(grouping, "").replace(mark, ".")
            return int(plain) if re.fullmatch(r"[+-]?\d{1,20}", plain) else float(plain)
    wanted = f"a number with a decimal {decimal}" if decimal else "a number"
    raise ValueError(f'"{cell:.60}" is not {wanted}')
