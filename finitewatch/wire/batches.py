"""A table as an Arrow IPC stream, and back."""

import hashlib

import pyarrow as pa

_ON_THIS_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_CONTINUATION = b"\xff" * 4


def encode_batch(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def decode_batch(stream: bytes | pa.Buffer) -> pa.Table:
    """Copies nothing and checks little: what comes off a socket goes through the collector."""
    return open_batch(stream).read_all()


def open_batch(stream: bytes | pa.Buffer) -> pa.RecordBatchStreamReader:
    """Reads no more than the schema."""
    return pa.ipc.open_stream(stream, options=_ON_THIS_THREAD)


def schema_digest(stream: bytes) -> bytes:
    """Of the stream's first message. Arrow before 0.15 wrote no marker in front of its length."""
    start = 8 if stream.startswith(_CONTINUATION) else 4
    length = int.from_bytes(stream[start - 4 : start], "little")
    return hashlib.sha256(stream[: start + length]).digest()


def is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))
