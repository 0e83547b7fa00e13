"""Sends a watched process's records and blind spots to the daemon."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

from finitewatch.agent.client.client import InternalClient
from finitewatch.agent.client.errors import uncaught_error
from finitewatch.agent.client.identity import launcher_fields
from finitewatch.agent.kernels.stream import control as stream
from finitewatch.agent.options import Options
from finitewatch.protocol.tensor_records import Record, Row

_log = logging.getLogger("finitewatch")

_BUFFER_BYTES = 16 << 20

Group = tuple[int, int]  # the rank and the world size


class ProcessReporter:
    def __init__(self, options: Options, group: Group | None) -> None:
        self._options, self._group = options, group
        self._gpu: dict[str, Any] = {}
        self._blind_spots: set[str] = set()
        self.job_id, self.rank = "", 0
        self._client = self._connect()

    @property
    def is_distributed(self) -> bool:
        return self._group is not None and self._group[1] > 1

    @property
    def world_size(self) -> int:
        return 1 if self._group is None else self._group[1]

    def send_tensor_records(self, rows: Sequence[Row]) -> None:
        if rows and self._client is not None:
            self._client.send_tensor_records(rows)

    def send_kernel_records(self, records: Any) -> None:
        if self._client is not None:
            self._client.send(records)

    def close(self, exit_code: int | None) -> None:
        if self._client is not None:
            if exit_code is not None:
                self._client.set_exit_code(exit_code, uncaught_error())
            self._client.close()

    def configure(self, options: Options) -> None:
        before, self._options = self._options, options
        if (before.endpoint, before.job_id) != (options.endpoint, options.job_id):
            self._reconnect()

    def blind_spot(self, note: str, *, on_every_rank: bool = False) -> None:
        if note not in self._blind_spots:
            self._blind_spots.add(note)
            self.send_tensor_records([{"record": Record.BLIND_SPOT, "note": note}])
            if on_every_rank or self._group is None or self._group[0] == 0:
                _log.warning("finitewatch: %s", note)

    def _reconnect(self) -> None:
        before, self._client = self._client, self._connect()
        if before is not None:
            before.abandon()

    def _connect(self) -> InternalClient | None:
        """Returns None in a replay, which is not a real run of the job and must not page."""
        # A launcher puts each task's rank in the environment. A process with no launcher is rank 0.
        stated = launcher_fields(os.environ, socket.gethostname(), os.getpid())["rank"]
        rank, world_size = self._group or (stated or 0, None)
        self.rank = rank
        if self._group is not None:  # `mp.spawn` puts no rank in the environment
            stream.set_rank(rank)
        if self._options.replay:
            return None
        client = InternalClient(
            self._options.endpoint,
            job_id=self._options.job_id,
            rank=rank,
            world_size=world_size,
            gpu_model=self._gpu.get("gpu_model"),
            gpu_uuid=self._gpu.get("gpu_uuid"),
            variables=self._gpu.get("variables"),
            buffer_bytes=_BUFFER_BYTES,
        )
        self.job_id = client.job_id
        return client
