"""A dispatch's duration from its two timestamps, which a spreadsheet may have rounded."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.files.readers.capture import ReadContext

_SPREADSHEET_DIGITS = 15
_SURE_ZEROS = 4  # among all timestamps together


def durations(
    start: pa.ChunkedArray, end: pa.ChunkedArray, path: Path, context: ReadContext
) -> pa.ChunkedArray:
    is_exact = pa.types.is_integer(end.type) and pa.types.is_integer(start.type)
    # Timestamps pass 2**53, so subtract before casting to float. Wrapping keeps it exact.
    kind = pa.int64() if is_exact else pa.float64()
    start, end = start.cast(kind, safe=False), end.cast(kind, safe=False)
    times = np.concatenate([each.drop_null().to_numpy()[:1000] for each in (start, end)])
    if zeros := _lost_digits(times[np.isfinite(times) & (times >= 1e9)].tolist()):
        size, unit = 10 ** (zeros % 3), ("ns", "us", "ms", "s")[zeros // 3]
        context.remark_once(
            path,
            f"the timestamps all end in {'0' * zeros}, since a spreadsheet keeps at most "
            f"{_SPREADSHEET_DIGITS} digits, so durations are good to {size} {unit} only. Read the "
            "profiler's own file.",
        )
    return pc.subtract(end, start)


def _lost_digits(times: list[float]) -> int:
    """Integers lose the digits past a spreadsheet's, and a number such as 8.1097E+14 more."""
    if not times:
        return 0
    is_rounded = isinstance(times[0], float)
    texts = [f"{Decimal(repr(time)):.0f}" for time in times]
    zeros = min(len(text) - len(text.rstrip("0")) for text in texts)
    lost = zeros if is_rounded else max(map(len, texts)) - _SPREADSHEET_DIGITS
    return min(lost, 11) if zeros >= lost > 0 and lost * len(times) >= _SURE_ZEROS else 0
