"""Encodes whole captures before any is sent, so that a bad line leaves nothing half sent."""

import os
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from typing import Self

from finitewatch.agent.client.identity import owner_fields, sendable
from finitewatch.agent.client.pieces import cut
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.folders import FoundCapture
from finitewatch.protocol.batch_checks import BatchChecker
from finitewatch.protocol.batches import encode_batch
from finitewatch.protocol.fields import FieldError
from finitewatch.protocol.refusals import RefusedError
from finitewatch.protocol.source import Source

_BATCH_BYTES = 4 << 20


class Spool:
    """Holds its batches in a temporary file. The same capture always gives the same batches."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)

    def add(
        self, found: FoundCapture, job_id: str, context: ReadContext, skip: int = 0
    ) -> "Spooled":
        """Leaves out the capture's first `skip` records."""
        capture, checker, batches = found.open(context), BatchChecker(), []
        fields = asdict(capture.machine) | {"job_id": job_id, "imported": True}
        fields |= owner_fields(os.environ, None) | {
            "job_name": sendable(str(found.path.absolute()))
        }
        try:
            source = Source.from_fields(fields | {"node": fields["node"] or socket.gethostname()})
            for table in capture.tables:
                rest, skip = table.slice(min(skip, table.num_rows)), max(0, skip - table.num_rows)
                for piece in cut(rest, _BATCH_BYTES) if rest.num_rows else ():
                    batch = encode_batch(piece.combine_chunks()).to_pybytes()
                    batches.append((self._file.seek(0, 2), len(batch), checker.check(batch).rows))
                    self._file.write(batch)
        except (FieldError, RefusedError) as error:
            raise ReadError(f"{found.path}: the daemon would refuse it: {error}") from None
        except OSError as error:
            raise ReadError(
                f"{found.path}: cannot be held in {tempfile.gettempdir()}: {error.strerror}. "
                "TMPDIR chooses another folder."
            ) from None
        return Spooled(self, source, batches)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class Spooled:
    def __init__(self, spool: Spool, source: Source, batches: list[tuple[int, int, int]]) -> None:
        self.source = source
        self.records = sum(rows for _, _, rows in batches)
        self.size = sum(size for _, size, _ in batches)
        self._spool, self._batches = spool, batches

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        return ((self._spool.read(offset, size), rows) for offset, size, rows in self._batches)
