"""Censuses of PyTorch tensors whose results may come later.

A CPU tensor is counted at once. A GPU tensor is counted into a slot of a preallocated block. `seal`
starts copying the blocks to the host on a side stream, and `poll` picks up those that have arrived.
Neither makes the job's stream or the host wait.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.census.on_cpu import count_array
from finitewatch.agent.census.on_gpu import counter_for, decode_slot
from finitewatch.agent.census.torch_layouts import as_array, dtype_name, in_parts, stored_values

_SLOTS = 2048
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NAMES = {
    torch.float32: "float32",
    torch.float64: "float64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}


def count_on_host(tensor: torch.Tensor) -> Counts:
    """For devices other than the CPU this copies the tensor, a part at a time."""
    total = Counts()
    for values in stored_values(tensor):
        for part in [values] if values.is_cpu else in_parts(values):
            total = total.plus(count_array(as_array(part.cpu()), dtype_name(part)))
    return total


class _Block:
    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.slots = torch.zeros(_SLOTS, 4, dtype=torch.int64, device=device)
            self.host = torch.empty(_SLOTS, 4, dtype=torch.int64, device="cpu", pin_memory=True)
        self.arrived: Any = torch.cuda.Event()
        self.arrived.record(torch.cuda.current_stream(device))
        self.readings: list[Reading] = []
        self.streams: dict[int, Any] = {}


class Readings:
    """Not thread-safe, and not for use while a CUDA graph is being captured."""

    def __init__(self) -> None:
        self._open: dict[torch.device, _Block] = {}
        self._sealed: deque[_Block] = deque()
        self._free: dict[torch.device, list[_Block]] = defaultdict(list)
        self._side_streams: dict[torch.device, Any] = {}

    @staticmethod
    def answers_at_once(tensor: torch.Tensor) -> bool:
        return not tensor.is_cuda

    def take(self, tensor: torch.Tensor) -> Reading:
        name = _NAMES.get(tensor.dtype)
        is_usual = name and type(tensor) in _PLAIN and _is_strided(tensor)
        if tensor.is_cuda:
            if tensor.is_sparse:  # coalescing would wait for the device
                tensor = tensor.detach()._values()
            parts = [tensor] if is_usual else stored_values(tensor)
            reading, device = Reading(name or dtype_name(tensor)), tensor.device
            block, index = self._reserve(device, [reading])
            previous = torch.cuda._exchange_device(device.index)
            try:
                for part in parts:
                    counter_for(device, part.dtype).count(part, block.slots, index)
            finally:
                torch.cuda._maybe_exchange_device(previous)
            return reading
        if name and is_usual and tensor.is_cpu and tensor.is_contiguous() and tensor.numel():
            # On the job's own threads, while the tensor is still in their caches.
            low, high = torch.aminmax(tensor.detach())
            abs_max = max(-low.item(), high.item())  # with a NaN, both are NaN
            if math.isfinite(abs_max):
                return Reading(name, Counts(0, 0, 0, abs_max))
        return Reading(name or dtype_name(tensor), count_on_host(tensor))

    def take_many(self, tensors: Sequence[torch.Tensor]) -> list[Reading]:
        """With one launch for each device and dtype."""
        readings: dict[int, Reading] = {}
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            is_usual = tensor.dtype in _NAMES and type(tensor) in _PLAIN and _is_strided(tensor)
            if is_usual and tensor.is_cuda and tensor.is_contiguous():
                groups[tensor.device, tensor.dtype].append(index)
            else:
                readings[index] = self.take(tensor)
        for (device, dtype), indices in groups.items():
            for start in range(0, len(indices), _SLOTS):
                new = {index: Reading(_NAMES[dtype]) for index in indices[start : start + _SLOTS]}
                block, first = self._reserve(device, list(new.values()))
                with torch.cuda.device(device):
                    counter = counter_for(device, dtype)
                    counter.count_many([tensors[index] for index in new], block.slots, first)
                readings |= new
        return [readings[index] for index in range(len(tensors))]

    @property
    def devices(self) -> list[torch.device]:
        return list(self._free)

    def seal(self) -> None:
        for device in list(self._open):
            self._seal(device)

    def poll(self) -> bool:
        """Whether every sealed reading now has its counts."""
        while self._sealed and self._sealed[0].arrived.query():
            block = self._sealed.popleft()
            slots = block.host[: len(block.readings)].tolist()
            for reading, slot in zip(block.readings, slots, strict=True):
                reading.counts = decode_slot(slot, reading.dtype)
            block.readings, block.streams = [], {}
            self._free[block.slots.device].append(block)
        return not self._sealed

    def _reserve(self, device: torch.device, readings: list[Reading]) -> tuple[_Block, int]:
        block = self._open.get(device)
        if block is not None and len(block.readings) + len(readings) > _SLOTS:
            self._seal(device)
            block = None
        if block is None:
            free = self._free[device]
            block = self._open[device] = free.pop() if free else _Block(device)
        handle = torch._C._cuda_getCurrentRawStream(device.index)
        if handle not in block.streams:
            block.streams[handle] = torch.cuda.current_stream(device)
            block.streams[handle].wait_event(block.arrived)  # a new block may not be zeroed yet
        block.readings += readings
        return block, len(block.readings) - len(readings)

    def _seal(self, device: torch.device) -> None:
        block = self._open.pop(device)
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device)
        side = self._side_streams[device]
        for stream in block.streams.values():
            side.wait_stream(stream)
        # Or leaving the stream would make a context on device 0, which may not be this rank's.
        with torch.cuda.device(device), torch.cuda.stream(side):
            block.host.copy_(block.slots, non_blocking=True)
            block.slots.zero_()
            block.arrived.record()
        self._sealed.append(block)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
