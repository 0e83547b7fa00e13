"""Whether some bytes are a batch of records that the stages can take."""

import struct
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from finitewatch.protocol import kernel_records, limits
from finitewatch.protocol.batches import decode_batch, is_text, open_batch, schema_digest
from finitewatch.protocol.ipc_headers import check_headers
from finitewatch.protocol.messages import MessageType, Reason, RefusedError
from finitewatch.protocol.tensor_checks import check_tensor_records, is_plainly_good, is_usual

_VALUE_BYTES = 8
_REMEMBERED_SCHEMAS = 256


@dataclass(frozen=True, slots=True)
class _GoodSchema:
    text_columns: list[str]
    has_usual_tensors: bool


class BatchChecker:
    def __init__(self) -> None:
        self._good_schemas: dict[tuple[MessageType, bytes], _GoodSchema] = {}

    def count_rows(self, stream: bytes, kind: MessageType = MessageType.KERNELS) -> int:
        """The number of records in a good batch. Raises RefusedError for any other."""
        at_most(len(stream), limits.MAX_BATCH_BYTES, "bytes")
        try:
            if stream.startswith(b"ARROW1"):
                raise ValueError("this is the IPC file format")
            schema = self._check_schema(stream, kind)
            check_headers(stream)
            table = decode_batch(stream)
            at_most(table.num_rows, limits.MAX_ROWS, "rows")
            # Columns can share a buffer, and nulls have none, so the frame's size says little.
            size = table.num_rows * table.num_columns * _VALUE_BYTES
            at_most(size, limits.MAX_DECODED_BYTES, "bytes when decoded")
            table.validate(full=True)
            is_small = len(stream) <= limits.MAX_KERNEL_BYTES  # so no text in it can be too long
            if is_small and schema.has_usual_tensors and is_plainly_good(table):
                return int(table.num_rows)
            for name in schema.text_columns:
                size += _check_text(name, table[name], limits.MAX_DECODED_BYTES - size)
            if kind is MessageType.TENSORS:
                check_tensor_records(table)
        except (pa.ArrowException, OSError, ValueError, struct.error) as error:
            raise RefusedError(
                Reason.NOT_ARROW, f"the batch is not a valid Arrow IPC stream: {error!s:.200}"
            ) from None
        return int(table.num_rows)

    def _check_schema(self, stream: bytes, kind: MessageType) -> _GoodSchema:
        if (key := (kind, schema_digest(stream))) not in self._good_schemas:
            schema = open_batch(stream).schema
            if kind is MessageType.TENSORS:
                good = _GoodSchema(_check_flat(schema), is_usual(schema))
            else:
                good = _GoodSchema(_check_fields(schema), has_usual_tensors=False)
            if len(self._good_schemas) >= _REMEMBERED_SCHEMAS:
                self._good_schemas.clear()
            self._good_schemas[key] = good
        return self._good_schemas[key]


def at_most(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise RefusedError(
            Reason.TOO_LARGE, f"the batch has {found} {what}; the limit is {limit}. Split it."
        )


def _check_flat(schema: pa.Schema) -> list[str]:
    """Returns the text columns."""
    at_most(len(schema), limits.MAX_COLUMNS, "columns")
    names = Counter(schema.names)
    for field in schema:
        dtype = field.type
        is_flat = is_text(dtype) or pa.types.is_primitive(dtype) or pa.types.is_null(dtype)
        if not is_flat or names[field.name] > 1:
            raise RefusedError(
                Reason.BAD_COLUMN,
                f"column {field.name!r:.80} must occur once and hold plain text or numbers",
            )
    return [field.name for field in schema if is_text(field.type)]


def _check_fields(schema: pa.Schema) -> list[str]:
    """Returns the text columns."""
    at_most(len(schema), limits.MAX_COLUMNS, "columns")
    names = Counter(schema.names)
    if kernel_records.KERNEL not in names:
        raise RefusedError(
            Reason.NO_KERNEL,
            f"the batch has no `kernel` column; its columns are {list(names)!r:.200}",
        )
    for field in schema:
        name = field.name
        if names[name] > 1:
            fault = "occurs more than once"
        elif kernel_records.is_reserved(name) or len(name) > limits.MAX_NAME_CHARS:
            fault = (
                f"needs another name: 1 to {limits.MAX_NAME_CHARS} characters, "
                "not * and not starting with _ or ^"
            )
        else:
            fault = _type_fault(name, field.type)
        if fault:
            raise RefusedError(Reason.BAD_COLUMN, f"column {name!r:.80} {fault}")
    return [name for name in kernel_records.TEXT_COLUMNS if name in names]


def _type_fault(name: str, dtype: pa.DataType) -> str:
    types = pa.types
    holds_text = is_text(dtype.value_type if types.is_dictionary(dtype) else dtype)
    if types.is_null(dtype):
        return ""
    if name in kernel_records.TEXT_COLUMNS:
        return "" if holds_text else f"must be text (utf8 or large_utf8), not {dtype!s:.80}"
    if types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype):
        return ""
    found = "text" if holds_text else f"{dtype!s:.80}"
    return (
        f"holds {found}, but a counter must be numbers. "
        f"Only {', '.join(kernel_records.TEXT_COLUMNS)} may be text."
    )


def _check_text(name: str, column: pa.ChunkedArray, room: int) -> int:
    """The bytes of text in the column, with a dictionary's entries counted at each use."""
    total = 0
    for chunk in column.chunks:
        is_plain = is_text(chunk.type) and not chunk.null_count
        if is_plain and (size := chunk.get_total_buffer_size()) <= limits.MAX_KERNEL_BYTES:
            total += size  # too little to be worth a closer look
            continue
        if pa.types.is_null(chunk.type):
            lengths = pa.nulls(len(chunk), pa.int32())
        elif pa.types.is_dictionary(chunk.type):
            lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
        else:
            lengths = pc.binary_length(chunk)
        if name == kernel_records.KERNEL and lengths.null_count:
            raise RefusedError(Reason.NO_KERNEL, "a record has null for its `kernel`")
        at_most(pc.max(lengths).as_py() or 0, limits.MAX_KERNEL_BYTES, f"bytes in one {name}")
        total += pc.sum(lengths).as_py() or 0
    at_most(total, room, f"bytes of {name} text when decoded")
    if allowed := kernel_records.ALLOWED_TEXT.get(name):
        for value in pc.unique(column.cast(pa.string()))[: len(allowed) + 2].to_pylist():
            if value is not None and value not in allowed:
                raise RefusedError(
                    Reason.BAD_COLUMN,
                    f"column {name!r} holds {value!r:.60}; it takes {', '.join(allowed)}",
                )
    return total
