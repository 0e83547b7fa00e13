"""Checks that a frame is a batch of records that the stages can process."""

import struct

import pyarrow as pa

from finitewatch.protocol import limits
from finitewatch.protocol.batches import decode_batch, open_batch, schema_digest
from finitewatch.protocol.column_checks import CheckValues, decoded_bytes
from finitewatch.protocol.ipc_headers import check_headers
from finitewatch.protocol.record_types import KERNELS, RecordType
from finitewatch.protocol.refusals import Reason, RefusedError, at_most

_CACHED_SCHEMAS = 256


class BatchChecker:
    """Senders repeat their schemas, so each schema is checked once."""

    def __init__(self) -> None:
        self._checks: dict[tuple[RecordType, bytes], CheckValues] = {}

    def count_rows(self, stream: bytes, record_type: RecordType = KERNELS) -> int:
        """The number of records in a good batch. Raises RefusedError for any other."""
        at_most(len(stream), limits.MAX_BATCH_BYTES, "bytes")
        try:
            if stream.startswith(b"ARROW1"):
                raise ValueError("this is the IPC file format")
            check_values = self._check_schema(stream, record_type)
            check_headers(stream)
            table = decode_batch(stream)
            at_most(table.num_rows, limits.MAX_ROWS, "rows")
            at_most(decoded_bytes(table), limits.MAX_DECODED_BYTES, "bytes when decoded")
            table.validate(full=True)
            check_values(table, len(stream))
        except (pa.ArrowException, OSError, ValueError, struct.error) as error:
            raise RefusedError(
                Reason.NOT_ARROW, f"the batch is not a valid Arrow IPC stream: {error!s:.200}"
            ) from None
        return int(table.num_rows)

    def _check_schema(self, stream: bytes, record_type: RecordType) -> CheckValues:
        if (key := (record_type, schema_digest(stream))) not in self._checks:
            schema = open_batch(stream).schema
            at_most(len(schema), limits.MAX_COLUMNS, "columns")
            check_values = record_type.check_schema(schema)
            if len(self._checks) >= _CACHED_SCHEMAS:
                self._checks.clear()
            self._checks[key] = check_values
        return self._checks[key]
