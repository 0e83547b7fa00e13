"""Keeps the rank and the GPU that a PyTorch process reports up to date."""

import torch

from finitewatch.agent.client.identity import gpu_fields
from finitewatch.agent.options import Options
from finitewatch.agent.reporter import Group, ProcessReporter


class Reporter(ProcessReporter):
    def __init__(self, options: Options) -> None:
        super().__init__(options, _group())

    def follow(self, gpus: list[torch.device]) -> None:
        """Reconnects if the job has joined a process group, or has shown which GPU it uses.

        `gpus` are those on which tensors have been read. The current device need not be one of
        them, since a job may call `.to("cuda:3")` and never `set_device`.
        """
        # `mp.spawn` sets no RANK, and a job may run its model before it joins a group.
        joined = self._group is None and _group()
        gpu = gpu_fields(gpus[0].index) if gpus and not self._gpu else None
        if joined or gpu:  # a client states its rank and GPU only once, when it starts
            self._group, self._gpu = joined or self._group, gpu or self._gpu
            self._reconnect()


def _group() -> Group | None:
    group = torch.distributed
    if group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None
