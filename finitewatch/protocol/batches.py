"""Encodes a table as an Arrow IPC stream, and decodes it."""

import hashlib
from functools import lru_cache

import pyarrow as pa

_ON_THIS_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_CONTINUATION = b"\xff" * 4
_MAX_CACHED_SCHEMA_BYTES = 128 << 10


def encode_batch(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def decode_batch(stream: bytes | pa.Buffer) -> pa.Table:
    """Copies nothing and checks little. Untrusted bytes must pass `BatchChecker` first."""
    head = _schema_message(stream)
    schema = _plain_schema(head) if len(head) <= _MAX_CACHED_SCHEMA_BYTES else None
    if schema is None:
        return open_batch(stream).read_all()
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(stream).slice(len(head)))
    batches = [pa.ipc.read_record_batch(message, schema) for message in messages]
    return pa.Table.from_batches(batches, schema)


def open_batch(stream: bytes | pa.Buffer) -> pa.RecordBatchStreamReader:
    """Reads no more than the schema."""
    return pa.ipc.open_stream(stream, options=_ON_THIS_THREAD)


def schema_digest(stream: bytes) -> bytes:
    return hashlib.sha256(_schema_message(stream)).digest()


def _schema_message(stream: bytes | pa.Buffer) -> bytes:
    """Arrow before 0.15 wrote no continuation marker in front of a message's length."""
    view = memoryview(stream)
    start = 8 if bytes(view[:4]) == _CONTINUATION else 4
    return bytes(view[: start + int.from_bytes(view[start - 4 : start], "little")])


@lru_cache(maxsize=64)
def _plain_schema(message: bytes) -> pa.Schema | None:
    """Cached, because a schema takes longer to read than its batch, and senders repeat theirs.

    None if the batches need Arrow's stream reader, which tracks dictionaries and swaps the bytes
    of a big-endian sender.
    """
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(message))
    except (pa.ArrowException, OSError):
        return None  # the stream's reader will say why
    is_flat = all(is_text(dtype) or pa.types.is_primitive(dtype) for dtype in schema.types)
    return schema if is_flat and schema.equals(pa.schema(list(schema))) else None


def is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))
