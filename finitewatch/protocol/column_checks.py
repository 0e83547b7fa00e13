"""The checks of a batch's columns that all record types share."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.protocol import limits
from finitewatch.protocol.batches import is_text
from finitewatch.protocol.refusals import at_most

# Takes a valid Arrow table and the length of its stream. Raises RefusedError for a bad value.
CheckValues = Callable[[pa.Table, int], None]

_VALUE_BYTES = 8


def decoded_bytes(table: pa.Table) -> int:
    """The table's size without its text, once each column has a buffer of its own.

    The stream can be far smaller, because columns can share a buffer and null columns have none.
    """
    return int(table.num_rows * table.num_columns * _VALUE_BYTES)


def check_text_sizes(table: pa.Table, names: Iterable[str]) -> None:
    room = limits.MAX_DECODED_BYTES - decoded_bytes(table)
    for name in names:
        size = sum(_text_bytes(name, chunk) for chunk in table[name].chunks)
        at_most(size, room, f"bytes of {name} text when decoded")
        room -= size


def _text_bytes(name: str, chunk: pa.Array) -> int:
    """Counts a dictionary's entries at each use, and refuses a value that is too long."""
    is_plain = is_text(chunk.type) and not chunk.null_count
    if is_plain and (size := chunk.get_total_buffer_size()) <= limits.MAX_KERNEL_BYTES:
        return int(size)  # no value in it can be too long
    if pa.types.is_null(chunk.type):
        return 0
    if pa.types.is_dictionary(chunk.type):
        lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
    else:
        lengths = pc.binary_length(chunk)
    at_most(pc.max(lengths).as_py() or 0, limits.MAX_KERNEL_BYTES, f"bytes in one {name}")
    return pc.sum(lengths).as_py() or 0
