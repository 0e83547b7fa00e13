"""Device memory that censuses are counted into, and its transfer to the host.

`seal` starts copying the blocks to the host on a side stream, and `poll` picks up those that have
arrived. Neither makes the job's stream or the host wait.
"""

from collections import deque
from typing import Any

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.launches import ReservedTables
from finitewatch.agent.census.on_gpu import decode_slot

BLOCK_SLOTS = 2048
_GRAPH_SLOTS = 8 * BLOCK_SLOTS


class Block:
    """Slots, and the readings that wait for them."""

    def __init__(self, device: torch.device, size: int) -> None:
        with torch.inference_mode(False):
            self.slots = torch.zeros(size, 4, dtype=torch.int64, device=device)
        self.readings: list[Reading] = []

    def has_room(self, count: int) -> bool:
        return len(self.readings) + count <= len(self.slots)

    def add(self, readings: list[Reading]) -> int:
        first = len(self.readings)
        for index, reading in enumerate(readings, first):
            reading.place = self, index
        self.readings += readings
        return first


class GraphBlock(Block):
    """The fixed slots of the censuses inside one CUDA graph. Each replay fills them again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, _GRAPH_SLOTS)
        self.tables = ReservedTables(device)


class _HostBlock(Block):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, BLOCK_SLOTS)
        with torch.inference_mode(False):
            self.host = torch.empty_like(self.slots, device="cpu", pin_memory=True)
        self.arrived: Any = torch.cuda.Event()
        self.arrived.record(torch.cuda.current_stream(device))
        self.streams: dict[int, Any] = {}


class DeviceSlots:
    """The slots of one GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The block before the one in use stays open too, so that a flag can still read it.
        self._open: list[_HostBlock] = []
        self._sealed: deque[_HostBlock] = deque()
        self._free: list[_HostBlock] = []
        self._copy_stream = torch.cuda.Stream(device)
        self.graph: GraphBlock | None = None  # while one is being captured

    def reserve(self, readings: list[Reading]) -> tuple[torch.Tensor, int]:
        """Consecutive slots, at most `BLOCK_SLOTS`, for launches on the current stream."""
        if self.graph is not None:
            return self.graph.slots, self.graph.add(readings)
        if not (self._open and self._open[-1].has_room(len(readings))):
            if len(self._open) > 1:
                self._seal(self._open.pop(0))
            self._open.append(self._free.pop() if self._free else _HostBlock(self._device))
        block = self._open[-1]
        self.can_read(block)
        return block.slots, block.add(readings)

    def can_read(self, block: Block) -> bool:
        """Whether a launch on the current stream will still find this block's counts."""
        if self.graph is not None or not isinstance(block, _HostBlock):
            return block is self.graph
        if block not in self._open:
            return False
        handle = torch._C._cuda_getCurrentRawStream(self._device.index)
        if handle not in block.streams:
            block.streams[handle] = torch.cuda.current_stream(self._device)
            block.streams[handle].wait_event(block.arrived)  # a new block may not be zeroed yet
        return True

    def collect(self, graph: GraphBlock) -> list[Reading]:
        """New readings for the replay that was just launched, one for each of the graph's."""
        readings = [Reading(each.dtype) for each in graph.readings]
        for start in range(0, len(readings), BLOCK_SLOTS):
            part = readings[start : start + BLOCK_SLOTS]
            slots, first = self.reserve(part)
            slots[first : first + len(part)].copy_(graph.slots[start : start + len(part)])
        graph.slots[: len(readings)].zero_()
        return readings

    def seal(self) -> None:
        while self._open:
            self._seal(self._open.pop(0))

    def poll(self) -> bool:
        """Whether every sealed reading now has its counts."""
        while self._sealed and self._sealed[0].arrived.query():
            block = self._sealed.popleft()
            slots = block.host[: len(block.readings)].tolist()
            for reading, slot in zip(block.readings, slots, strict=True):
                reading.counts, reading.place = decode_slot(slot, reading.dtype), None
            block.readings, block.streams = [], {}
            self._free.append(block)
        return not self._sealed

    def _seal(self, block: _HostBlock) -> None:
        for stream in block.streams.values():
            self._copy_stream.wait_stream(stream)
        # Without `device`, leaving `stream` would create a CUDA context on device 0, which may
        # belong to another rank.
        with torch.cuda.device(self._device), torch.cuda.stream(self._copy_stream):
            block.host.copy_(block.slots, non_blocking=True)
            block.slots.zero_()
            block.arrived.record()
        self._sealed.append(block)
