"""Launches the Triton kernels with little overhead, and uploads their tables of addresses."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

_MAX_CACHED_TABLES = 4096
_RESERVED_WORDS = 1 << 16


class Launcher:
    """For a kernel with one compiled variant. Triton's look-up of it costs more than the launch."""

    def __init__(self, name: str, warps: int) -> None:
        self._kernel = getattr(import_module("finitewatch.agent.census.triton_kernel"), name)
        self._warps = warps
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._compiled is not None:
            self._compiled[grid](*arguments)
            return
        compiled = self._kernel[grid](*arguments, num_warps=self._warps)
        if arguments[0].is_cuda:  # the interpreter compiles nothing
            self._compiled = compiled


class ReservedTables:
    """Tables for the launches inside one CUDA graph.

    Nothing can be uploaded during a capture, and memory allocated then is shared with the graph's
    temporaries. So the memory is taken before the capture, and filled after it.
    """

    def __init__(self, device: torch.device) -> None:
        self._memory = torch.empty(_RESERVED_WORDS, dtype=torch.int64, device=device)
        self._words: list[int] = []

    def has_room(self, words: int) -> bool:
        return len(self._words) + words < _RESERVED_WORDS

    def add(self, rows: tuple[int, ...]) -> torch.Tensor:
        start = len(self._words)
        self._words += [
            *rows,
            *[0] * (len(rows) % 2),
        ]  # each table begins at a multiple of 16 bytes
        return self._memory[start:]

    def upload(self) -> None:
        host = torch.tensor(self._words, dtype=torch.int64, device="cpu")
        self._memory[: len(host)].copy_(host)


class Tables:
    """A training step has the same addresses each time, so most tables are uploaded only once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uploaded: dict[object, torch.Tensor] = {}
        self.reserved: ReservedTables | None = None  # while a graph is being captured

    def get(self, rows: tuple[int, ...]) -> torch.Tensor:
        if self.reserved is not None:
            return self.reserved.add(rows)
        is_cuda = self._device.type == "cuda"
        key = rows, is_cuda and torch._C._cuda_getCurrentRawStream(self._device.index)
        if (table := self._uploaded.get(key)) is None:
            if len(self._uploaded) >= _MAX_CACHED_TABLES:
                del self._uploaded[next(iter(self._uploaded))]
            host = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=is_cuda)
            table = self._uploaded[key] = host.to(self._device, non_blocking=True)
        return table


@cache
def tables_for(device: torch.device) -> Tables:
    return Tables(device)


@cache
def launcher_for(device: torch.device, name: str) -> Launcher:
    return Launcher(name, warps=4)
