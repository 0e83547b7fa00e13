"""Sends a watched process's records and blind spots to the daemon."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch

from finitewatch.agent.client.client import InternalClient
from finitewatch.agent.client.identity import launcher_fields
from finitewatch.agent.options import Options
from finitewatch.protocol.tensor_records import Record, Row

_log = logging.getLogger("finitewatch")

_BUFFER_BYTES = 16 << 20


class Reporter:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._blind_spots: set[str] = set()
        self._group = _rank_and_world_size()
        self.job_id, self.rank = "", 0
        self._client = self._connect()

    @property
    def is_distributed(self) -> bool:
        return self._group is not None and self._group[1] > 1

    @property
    def world_size(self) -> int:
        return 1 if self._group is None else self._group[1]

    def send_tensor_records(self, rows: Sequence[Row]) -> None:
        if self._client is not None:
            self._client.send_tensor_records(rows)

    def send_kernel_records(self, records: Any) -> None:
        if self._client is not None:
            self._client.send(records)

    def close(self, exit_code: int | None) -> None:
        if self._client is not None:
            if exit_code is not None:
                self._client.set_exit_code(exit_code)
            self._client.close()

    def configure(self, options: Options) -> None:
        before, self._options = self._options, options
        if (before.endpoint, before.job_id) != (options.endpoint, options.job_id):
            self._reconnect()

    def follow_rank(self) -> None:
        """Reconnects if the job has joined a process group or initialised CUDA since connecting."""
        # `mp.spawn` sets no RANK, and a job may run its model before it joins a group.
        joined = self._group is None and _rank_and_world_size()
        # The client states its GPU only once, when it starts.
        if joined or torch.cuda.is_initialized() != self._knows_gpu:
            self._group = joined or self._group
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
        self._knows_gpu = torch.cuda.is_initialized()
        # A launcher puts each task's rank in the environment. A process with no launcher is rank 0.
        stated = launcher_fields(os.environ, socket.gethostname(), os.getpid())["rank"]
        rank, world_size = self._group or (stated or 0, None)
        self.rank = rank
        if self._options.replay:
            return None
        client = InternalClient(
            self._options.endpoint,
            job_id=self._options.job_id,
            rank=rank,
            world_size=world_size,
            buffer_bytes=_BUFFER_BYTES,
        )
        self.job_id = client.job_id
        return client


def _rank_and_world_size() -> tuple[int, int] | None:
    group = torch.distributed
    if group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None
