"""Copies of tensors that are made only if a census has found an invalid value.

By the time the host learns of a NaN on a GPU, the optimizer has overwritten the weights. So the
copy is launched in every step, and returns at once unless a flag on the device is set. The target
is pinned host memory, so the copy takes none of the job's GPU memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from finitewatch.agent.census.counts import Reading
from finitewatch.agent.census.launches import launcher_for, tables_for
from finitewatch.agent.census.readings import Readings, new_latch

_CHUNK_BYTES = 32 << 20  # a power of two, to which PyTorch rounds pinned memory up
_WORD = 8
_PROGRAMS_PER_SPAN = 4
_BLOCK = 2048
_CPU = torch.device("cpu")


class CannotCopyError(Exception):
    """The message gives the reason as a clause, for the caller to put in a sentence."""


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    flag: Reading  # has a non-zero count if the copy was made
    tensors: Callable[[], list[torch.Tensor]]  # on the CPU
    release: Callable[[], None]  # no other copy is made until this is called


class _Span(NamedTuple):
    """The range of whole 8-byte words that holds a tensor."""

    address: int
    size: int
    skipped: int  # bytes before its first element
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PinnedBuffer:
    """The target of one device's copies. It grows by adding chunks, so addresses stay valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._chunks: list[torch.Tensor] = []
        self.latch = new_latch(device)

    @property
    def size(self) -> int:
        return len(self._chunks) * _CHUNK_BYTES

    def grow(self, size: int) -> None:
        is_pinned = self._device.type == "cuda"
        while self.size < size:
            chunk = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
            self._chunks.append(chunk)

    def copy_if(self, spans: Sequence[_Span], flags: torch.Tensor, index: int) -> None:
        rows: list[int] = []
        for address, chunk, start, size, _ in _pieces(spans):
            rows += address, self._chunks[chunk].data_ptr() + start, size // _WORD
        if rows:
            table, grid = tables_for(self._device).get(tuple(rows)), len(rows) // 3
            launch = launcher_for(self._device, "finitewatch_copy_if")
            launch((_PROGRAMS_PER_SPAN, grid, 1), table, flags, index, _BLOCK)

    def read(self, spans: Sequence[_Span]) -> list[torch.Tensor]:
        parts = [[torch.empty(0, dtype=torch.uint8, device="cpu")] for _ in spans]
        for _, chunk, start, size, index in _pieces(spans):
            parts[index].append(self._chunks[chunk][start : start + size])
        return [
            torch.cat(each)[span.skipped :].view(span.dtype).as_strided(span.shape, span.strides)
            for span, each in zip(spans, parts, strict=True)
        ]

    def release(self) -> None:
        self.latch.zero_()


class Copier:
    """Holds one copy at a time, of at most `limit()` bytes."""

    def __init__(self, readings: Readings, limit: Callable[[], int]) -> None:
        self._readings = readings
        self._limit = limit
        self._buffers: dict[torch.device, PinnedBuffer] = {}
        self._is_taken = False

    def copy_if(
        self,
        triggers: Sequence[Reading],
        tensors: Sequence[torch.Tensor],
        *,
        counts_neginf: bool = True,
    ) -> Copy | None:
        """Copies `tensors`, which are no subclasses, if any of `triggers` has an invalid value.

        Returns None if the host already knows that no copy will be made.
        """
        devices = {tensor.device for tensor in tensors} - {_CPU}
        if not devices:
            flag = self._readings.flag(
                triggers, _CPU, if_unknown=False, counts_neginf=counts_neginf
            )
            return self._clone(flag, tensors)
        device, readings = devices.pop(), self._readings
        if devices or not readings.has_flags(device):
            raise CannotCopyError("its tensors are not all on one GPU that Triton supports")
        # The tensors on the CPU are scalars, such as a scale that the compiler has made an input.
        on_host = [tensor.detach() if tensor.is_cpu else None for tensor in tensors]
        spans = [span_of(tensor) for tensor in tensors if not tensor.is_cpu]
        buffer = self._buffer_for(device, sum(span.size for span in spans))
        if not readings.fits_graph(device, torch.float32, len(spans) + buffer.size // _CHUNK_BYTES):
            raise CannotCopyError("its CUDA graph has too many tensors")
        flag = readings.flag(
            triggers, device, if_unknown=False, counts_neginf=counts_neginf, latch=buffer.latch
        )
        if flag.place is None:
            return None
        with torch.cuda.device(device):
            buffer.copy_if(spans, flag.place[0].slots, flag.place[1])

        def read() -> list[torch.Tensor]:
            copied = iter(buffer.read(spans))
            return [next(copied) if each is None else each.clone() for each in on_host]

        return Copy(flag, read, buffer.release)

    def _clone(self, flag: Reading, tensors: Sequence[torch.Tensor]) -> Copy | None:
        if self._is_taken or self._readings.is_unset(flag):
            return None
        self._check_limit(sum(span_of(tensor).size for tensor in tensors))
        clones, self._is_taken = [tensor.detach().clone() for tensor in tensors], True

        def release() -> None:
            self._is_taken = False
            clones.clear()

        return Copy(flag, clones.copy, release)

    def _buffer_for(self, device: torch.device, size: int) -> PinnedBuffer:
        buffer = self._buffers.get(device)
        if buffer is None or buffer.size < size:
            if self._readings.graph is not None:
                raise CannotCopyError("it did not run before its CUDA graph was captured")
            self._check_limit(size)
            buffer = self._buffers[device] = buffer or PinnedBuffer(device)
            buffer.grow(size)
        return buffer

    def _check_limit(self, size: int) -> None:
        if size > self._limit():
            raise CannotCopyError("its tensors are larger than --copy-limit allows")


def span_of(tensor: torch.Tensor) -> _Span:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CannotCopyError("it has a sparse, nested or quantized tensor")
    shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
    size = tensor.nbytes
    if size and not address:
        raise CannotCopyError("the memory of one of its tensors had been freed")
    if size and not tensor.is_contiguous():
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        size = (last + 1) * tensor.itemsize
    # Rounding to whole words is safe: an aligned word never crosses the end of a page.
    skipped = address % _WORD if size else 0
    size = -(-(skipped + size) // _WORD) * _WORD
    return _Span(address - skipped, size, skipped, tensor.dtype, shape, strides)


def _pieces(spans: Sequence[_Span]) -> list[tuple[int, int, int, int, int]]:
    """Splits spans at chunk ends. A piece is (source address, chunk, offset, size, span index)."""
    pieces, used = [], 0
    for index, span in enumerate(spans):
        done = 0
        while done < span.size:
            chunk, start = divmod(used, _CHUNK_BYTES)
            size = min(span.size - done, _CHUNK_BYTES - start)
            pieces.append((span.address + done, chunk, start, size, index))
            done, used = done + size, used + size
    return pieces
