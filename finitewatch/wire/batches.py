"""A table as an Arrow IPC stream, and back."""

import pyarrow as pa


def encode_batch(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def decode_batch(stream: bytes | pa.Buffer) -> pa.Table:
    """Copies nothing and checks little: what comes off a socket goes through the collector."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(stream, options=options).read_all()


def is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))
