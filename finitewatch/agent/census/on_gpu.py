"""Launches the census of device tensors on the current stream, and never waits for it."""

import logging
import math
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from finitewatch.agent.census.counts import Counts
from finitewatch.agent.census.formats import COMPLEX_PARTS, FORMATS, Format
from finitewatch.agent.census.launches import Launcher, tables_for
from finitewatch.agent.census.torch_layouts import INTEGERS, dtype_name, in_parts

_log = logging.getLogger("finitewatch")

_FLOAT64 = FORMATS["float64"]
_BLOCK_BYTES = 32 << 10
_STRIDED_BLOCK = 1024
_WARPS = 8
_MAX_PROGRAMS_PER_TENSOR = 256
_CONDITIONAL_PROGRAMS = 1024  # over all tensors; they usually exit at once, so fewer are faster
_SPECIALS = {"ieee": 0, "fn": 1, "fnu": 1, "fnuz": 2}


Flag = tuple[torch.Tensor, int] | None  # a tensor of slots, and the index of the flag's slot


def decode_slot(slot: Sequence[int], dtype: str) -> Counts:
    return Counts(slot[0], slot[1], slot[2], FORMATS.get(dtype, _FLOAT64).value(slot[3]))


class PlainCounter:
    """Counts with PyTorch operators, in several passes over parts that keep temporaries small."""

    def count(self, tensor: torch.Tensor, slots: torch.Tensor, index: int) -> None:
        slot = slots[index]
        for part in in_parts(tensor) if tensor.numel() else ():
            form = FORMATS.get(dtype_name(part))
            values = part.to(torch.complex128 if part.is_complex() else torch.float64)
            is_nan, is_finite = values.isnan(), values.isfinite()
            is_posinf = values.real == math.inf
            if part.is_complex():
                is_posinf = (is_posinf | (values.imag == math.inf)) & ~is_nan
            is_neginf = ~(is_finite | is_nan | is_posinf)
            slot[:3] += torch.stack([is_nan.sum(), is_posinf.sum(), is_neginf.sum()])
            if form is None:
                bits = values.abs().clamp(max=sys.float_info.max).view(torch.int64)
            else:
                bits = part.view(INTEGERS[form.bits // 8]).long() & form.magnitude_mask
            slot[3] = torch.maximum(slot[3], (bits * is_finite).max())

    def count_many(
        self, tensors: Sequence[torch.Tensor], slots: torch.Tensor, index: int, flag: Flag = None
    ) -> None:
        """`tensors` are dense and of one dtype. They take the slots from `index` on.

        The device may skip them if `flag` is not set when the launch runs.
        """
        for offset, tensor in enumerate(tensors):
            self.count(tensor, slots, index + offset)


class TritonCounter(PlainCounter):
    def __init__(self, dtype: torch.dtype) -> None:
        self._kernels: Any = import_module("finitewatch.agent.census.triton_kernel")
        name = str(dtype).removeprefix("torch.")
        form = FORMATS.get(name) or COMPLEX_PARTS[name]
        self._is_complex = dtype.is_complex
        self._integer = INTEGERS[form.bits // 8]
        self._block = _BLOCK_BYTES * 8 // form.bits
        self._constants = kernel_constants(form)
        self._compiled: dict[object, Any] = {}
        self._launch_many = Launcher("finitewatch_census_many", _WARPS)

    def count(self, tensor: torch.Tensor, slots: torch.Tensor, index: int) -> None:
        elements = tensor.numel()
        if not elements:
            return
        dimensions = None if tensor.is_contiguous() else _dimensions(tensor)
        if not self._is_complex and dimensions in (None, [(elements, 1)]):
            self._count_dense(tensor, slots, index, elements)
            return
        dimensions = dimensions or [(elements, 1)]
        if len(dimensions) > 4:
            sizes, strides = zip(*dimensions, strict=True)
            for part in tensor.as_strided(sizes, strides).unbind(sizes.index(min(sizes))):
                self.count(part, slots, index)
            return
        sizes, strides = zip(*[(1, 0)] * (4 - len(dimensions)), *dimensions, strict=True)
        data = torch.view_as_real(tensor) if self._is_complex else tensor
        self._kernels.finitewatch_census_strided[(-(-elements // _STRIDED_BLOCK),)](
            *(data.view(self._integer), slots, index, elements, *sizes[1:]),
            *(stride * (1 + self._is_complex) for stride in strides),
            *(self._is_complex, *self._constants, _STRIDED_BLOCK),
        )

    def count_many(
        self, tensors: Sequence[torch.Tensor], slots: torch.Tensor, index: int, flag: Flag = None
    ) -> None:
        rows = tuple([n for tensor in tensors for n in (tensor.data_ptr(), tensor.numel())])
        if self._is_complex or any(address % 16 for address in rows[::2]):
            super().count_many(tensors, slots, index)
            return
        most = _CONDITIONAL_PROGRAMS // len(tensors) + 4 if flag else _MAX_PROGRAMS_PER_TENSOR
        self._launch_many(
            (min(max(rows[1::2]) // self._block + 1, most), len(tensors), 1),
            *(tables_for(slots.device).get(rows), slots, index, *(flag or (slots, -1))),
            *(*self._constants, self._block),
        )

    def _count_dense(self, tensor: Any, slots: torch.Tensor, index: int, elements: int) -> None:
        grid = (-(-elements // self._block), 1, 1)
        arguments = (slots, index, elements, *self._constants, self._block)
        # Triton's look-up of a compiled variant costs more than the launch. The variants differ
        # only in alignment. A compiled kernel uses only the tensor's address, so it needs no view.
        variant = tensor.data_ptr() % 16 == 0
        if (compiled := self._compiled.get(variant)) is not None:
            compiled[grid](tensor, *arguments)
            return
        compiled = self._kernels.finitewatch_census[grid](
            tensor.view(self._integer), *arguments, num_warps=_WARPS
        )
        if tensor.is_cuda:  # the interpreter compiles nothing
            self._compiled[variant] = compiled


def kernel_constants(form: Format) -> tuple[Any, int, int, int]:
    element = getattr(import_module("triton.language"), f"int{form.bits}")
    return element, form.magnitude_mask, form.largest_finite, _SPECIALS[form.specials]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one span of memory, in any order."""
    return bool(tensor.is_contiguous() or _dimensions(tensor) == [(tensor.numel(), 1)])


def _dimensions(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Sizes and strides, widest stride first, with contiguous dimensions merged."""
    joined: list[tuple[int, int]] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if joined and joined[-1][1] == size * stride:
            joined[-1] = (joined[-1][0] * size, stride)
        elif size > 1:
            joined.append((size, stride))
    return joined


@cache
def counter_for(device: torch.device, dtype: torch.dtype) -> PlainCounter:
    """The Triton kernel, if it agrees with PyTorch on a sample. The check waits for the device."""
    name = str(dtype).removeprefix("torch.")
    if name not in FORMATS and name not in COMPLEX_PARTS:
        return PlainCounter()
    try:
        counter = TritonCounter(dtype)
        _compare_with_pytorch(counter, device, dtype)
    except Exception as error:  # no Triton, no C compiler, or a GPU that Triton does not know
        _log.warning(
            "finitewatch counts %s on %s with plain PyTorch, which is slower: %s",
            *(name, device, f"{error!r:.300}"),
        )
        return PlainCounter()
    return counter


def _compare_with_pytorch(counter: PlainCounter, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)  # the job's own random numbers stay untouched
    size = 2 * _BLOCK_BYTES + 48
    raw = torch.randint(256, (size,), generator=generator, dtype=torch.uint8, device="cpu")
    specials = torch.tensor([math.nan, math.inf, -math.inf, -math.inf], device="cpu").to(dtype)
    raw[: specials.nbytes] = specials.view(torch.uint8)
    raw[_BLOCK_BYTES:-16] &= 0x3F  # so that one block is clean
    sample = raw.to(device).view(dtype)
    slots = torch.zeros(2, 5, 4, dtype=torch.int64, device=device)
    for each, rows in zip((counter, PlainCounter()), slots, strict=True):
        for index, view in enumerate((sample, sample[:-1], sample[::3])):
            each.count(view, rows, index)
        each.count_many([sample, sample[:7]], rows, 3)
    ours, theirs = slots.cpu()
    # The modulus of a complex number may differ in its last bits.
    if ((ours - theirs).abs() > torch.tensor([0, 0, 0, 4 * dtype.is_complex], device="cpu")).any():
        raise ArithmeticError(f"the kernel gave {ours.tolist()}, not {theirs.tolist()}")
