"""Censuses of PyTorch tensors whose results may come later.

A CPU tensor is counted at once. A GPU tensor is counted into a slot on the device, and the host
never waits for it. Work that is needed only after an invalid value is therefore always launched,
and exits at once unless a flag is set. A flag is a slot that the device sets if any of some earlier
readings, the flag's triggers, found an invalid value. For example, gradients can be counted only
if the loss was NaN, with no wait for the loss's result.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from finitewatch.agent.census.counts import Counts, Reading
from finitewatch.agent.census.launches import launcher_for, tables_for
from finitewatch.agent.census.on_cpu import count_array
from finitewatch.agent.census.on_gpu import PlainCounter, TritonCounter, counter_for, is_dense
from finitewatch.agent.census.slots import BLOCK_SLOTS, Block, DeviceSlots, GraphBlock
from finitewatch.agent.census.torch_layouts import as_array, dtype_name, in_parts, stored_values

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_FLOAT_NAMES = {
    torch.float32: "float32",
    torch.float64: "float64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}
_FLAG_BLOCK = 1024
_WORDS_PER_TENSOR = 4  # the most that a tensor takes in a table of addresses


def count_on_host(tensor: torch.Tensor) -> Counts:
    """For devices other than the CPU this copies the tensor, a part at a time."""
    total = Counts()
    for values in stored_values(tensor):
        for part in [values] if values.is_cpu else in_parts(values):
            total = total.plus(count_array(as_array(part.cpu()), dtype_name(part)))
    return total


class Readings:
    """Not thread-safe. A tensor that is skipped gets a reading of all zeros."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, DeviceSlots] = {}
        self._counters: dict[tuple[torch.device, torch.dtype], PlainCounter] = {}
        self._dummy_latches: dict[torch.device, torch.Tensor] = {}  # for flags without a latch
        self.graph: GraphBlock | None = None  # while one is being captured
        self.is_graph_partial = False

    @staticmethod
    def answers_at_once(tensor: torch.Tensor) -> bool:
        return not tensor.is_cuda

    @property
    def devices(self) -> list[torch.device]:
        return list(self._devices)

    def take(self, tensor: torch.Tensor) -> Reading:
        if not tensor.is_cuda:
            return self._take_on_cpu([tensor])[0]
        name = _FLOAT_NAMES.get(tensor.dtype)
        is_usual = name and type(tensor) in _PLAIN_TYPES and _is_strided(tensor)
        if tensor.is_sparse:  # coalescing would wait for the device
            tensor = tensor.detach()._values()
        reading, device = Reading(name or dtype_name(tensor)), tensor.device
        if self.graph is not None and not self.fits_graph(device, tensor.dtype, 1):
            return Reading(reading.dtype, Counts())
        slots, index = self._slots(device).reserve([reading])
        previous = torch.cuda._exchange_device(device.index)
        try:
            for part in [tensor] if is_usual else stored_values(tensor):
                self._counter(device, part.dtype).count(part, slots, index)
        finally:
            torch.cuda._maybe_exchange_device(previous)
        return reading

    def take_many(
        self, tensors: Sequence[torch.Tensor], only_if: Sequence[Reading] | None = None
    ) -> list[Reading]:
        """Uses one launch for each device and dtype.

        With `only_if`, the tensors are read only if one of those readings has an invalid value.
        """
        readings: dict[int, Reading] = {}
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            groups[tensor.device, tensor.dtype].append(index)
        for (device, dtype), indices in groups.items():
            flag = None if only_if is None else self.flag(only_if, device, if_unknown=True)
            if flag is not None and self.is_unset(flag):
                readings |= {i: Reading(dtype_name(tensors[i]), Counts()) for i in indices}
                continue
            if device.type == "cpu":
                readings.update(
                    zip(indices, self._take_on_cpu([tensors[i] for i in indices]), strict=True)
                )
                continue
            is_fused = device.type == "cuda" and dtype in _FLOAT_NAMES
            if is_fused and self.fits_graph(device, dtype, len(indices)):
                fused = [i for i in indices if _is_plain_and_dense(tensors[i])]
                for start in range(0, len(fused), BLOCK_SLOTS):
                    part = fused[start : start + BLOCK_SLOTS]
                    taken = self._count_many([tensors[i] for i in part], flag)
                    readings.update(zip(part, taken, strict=True))
            readings |= {i: self.take(tensors[i]) for i in indices if i not in readings}
        return [readings[index] for index in range(len(tensors))]

    def flag(
        self,
        triggers: Sequence[Reading],
        device: torch.device,
        *,
        if_unknown: bool,
        counts_neginf: bool = True,
        latch: torch.Tensor | None = None,
    ) -> Reading:
        """A reading that is invalid if any of `triggers` is. Launches on `device` can test it.

        A trigger whose slot the device cannot read counts as `if_unknown`. A flag with a `latch` is
        set only while the latch is 0, and sets the latch to 1, so that only the first flag fires.
        """
        kinds = 2 + counts_neginf
        is_known = any(each.counts and any(each.counts[:kinds]) for each in triggers)
        places = [each.place for each in triggers if each.counts is None]
        if not (self.has_flags(device) and (places or (latch is not None and is_known))):
            return Reading("", Counts(int(is_known or (if_unknown and bool(places)))))
        flag, pool = Reading(""), self._slots(device)
        flags, index = pool.reserve([flag])
        indices: dict[Block, list[int]] = defaultdict(list)
        for block, position in places:
            indices[block].append(position)
        spans = [(b.slots, min(i), max(i) + 1) for b, i in indices.items() if pool.can_read(b)]
        is_known |= if_unknown and len(spans) < len(indices)
        claim = (self._dummy_latches[device], 0) if latch is None else (latch, 1)
        with torch.cuda.device(device):
            for span in spans or [(flags, 0, 0)]:
                launcher_for(device, "finitewatch_flag")(
                    (1, 1, 1), flags, index, *span, kinds, int(is_known), *claim, _FLAG_BLOCK
                )
        return flag

    def is_unset(self, flag: Reading) -> bool:
        """False also while the flag's result has not arrived."""
        return flag.counts is not None and not flag.counts.invalid

    def has_flags(self, device: torch.device) -> bool:
        return (
            device.type == "cuda"
            and self.fits_graph(device, torch.float32, 1)
            and isinstance(self._counter(device, torch.float32), TritonCounter)
        )

    def fits_graph(self, device: torch.device, dtype: torch.dtype, tensors: int) -> bool:
        """A CUDA graph has fixed room, and its capture cannot wait for `counter_for` to check."""
        graph = self.graph
        fits = graph is None or (
            graph.slots.device == device
            and (device, dtype) in self._counters
            and graph.has_room(tensors + 1)
            and graph.tables.has_room(_WORDS_PER_TENSOR * tensors)
        )
        self.is_graph_partial |= not fits
        return fits

    def begin_graph(self) -> None:
        """Call before the capture begins. Until `end_graph`, launches become part of the graph."""
        device = torch.device("cuda", torch.cuda.current_device())
        self._counter(device, torch.float32)
        self.graph = self._slots(device).graph = GraphBlock(device)
        self.is_graph_partial, tables_for(device).reserved = False, self.graph.tables

    def end_graph(self) -> GraphBlock:
        """Call after the capture has ended."""
        graph, self.graph = self.graph, None
        assert graph is not None
        device = graph.slots.device
        self._devices[device].graph = tables_for(device).reserved = None
        if graph.readings:
            graph.tables.upload()
        return graph

    def after_replay(self, graph: GraphBlock) -> dict[Reading, Reading]:
        """Maps each reading taken during the capture to a new reading for this replay."""
        collected = self._devices[graph.slots.device].collect(graph)
        return dict(zip(graph.readings, collected, strict=True))

    def seal(self) -> None:
        for slots in self._devices.values():
            slots.seal()

    def poll(self) -> bool:
        """Whether every sealed reading now has its counts."""
        return sum(not slots.poll() for slots in self._devices.values()) == 0

    def _take_on_cpu(self, tensors: list[torch.Tensor]) -> list[Reading]:
        """Reads with PyTorch's threads, all tensors back to back: each read evicts the caches."""
        quick = [each.detach() if _is_quick_to_read(each) else None for each in tensors]
        # If a tensor holds a NaN, its minimum and maximum are both NaN.
        extremes = [None if each is None else torch.aminmax(each) for each in quick]
        readings = []
        for tensor, pair in zip(tensors, extremes, strict=True):
            abs_max = max(-pair[0].item(), pair[1].item()) if pair else math.nan
            counts = Counts(0, 0, 0, abs_max) if math.isfinite(abs_max) else count_on_host(tensor)
            readings.append(Reading(_FLOAT_NAMES.get(tensor.dtype) or dtype_name(tensor), counts))
        return readings

    def _count_many(self, tensors: list[torch.Tensor], flag: Reading | None) -> list[Reading]:
        device, dtype = tensors[0].device, tensors[0].dtype
        readings, pool = [Reading(_FLOAT_NAMES[dtype]) for _ in tensors], self._slots(device)
        slots, first = pool.reserve(readings)
        block, index = (flag and flag.place) or (None, 0)
        place = (block.slots, index) if block and pool.can_read(block) else None
        with torch.cuda.device(device):
            self._counter(device, dtype).count_many(tensors, slots, first, place)
        return readings

    def _slots(self, device: torch.device) -> DeviceSlots:
        if device not in self._devices:
            self._devices[device] = DeviceSlots(device)
            self._dummy_latches[device] = new_latch(device)
        return self._devices[device]

    def _counter(self, device: torch.device, dtype: torch.dtype) -> PlainCounter:
        if (counter := self._counters.get((device, dtype))) is None:
            with torch.cuda.device(device):
                counter = self._counters[device, dtype] = counter_for(device, dtype)
        return counter


def new_latch(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device=device)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def _is_quick_to_read(tensor: torch.Tensor) -> bool:
    is_usual = tensor.dtype in _FLOAT_NAMES and type(tensor) in _PLAIN_TYPES and _is_strided(tensor)
    return bool(is_usual and tensor.is_cpu and tensor.is_contiguous() and tensor.numel())


def _is_plain_and_dense(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and _is_strided(tensor) and is_dense(tensor)
