"""Tensors that hold every kind of value, and what PyTorch says about them."""

import math
import sys

import pytest
import torch

EIGHT_BITS = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
SMALL = [*EIGHT_BITS, torch.float16, torch.bfloat16]
WIDE = [torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128]
LAYOUTS = {
    "contiguous": lambda x: x,
    "unaligned": lambda x: x.flatten()[1:],
    "permuted": lambda x: x.permute(3, 1, 0, 4, 2),
    "sliced": lambda x: x[:, 1:3, :, ::2],
    "five strides": lambda x: x[::2, 1:, 1:, 1:, ::3],
    "expanded": lambda x: x[:1, 0].expand(3, -1, -1, -1),
    "scalar": lambda x: x[0, 0, 0, 0, 0],
    "empty": lambda x: x[:, :0],
}


def every_pattern(dtype):
    integer = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(2 ** (8 * dtype.itemsize)).to(integer).view(dtype)


def random_bits(dtype, shape=(3, 4, 5, 6, 14), seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = math.prod(shape) * dtype.itemsize
    flat = torch.randint(256, (size,), dtype=torch.uint8, generator=generator).view(dtype)
    if dtype.itemsize > 1:
        parts = torch.view_as_real(flat).flatten() if dtype.is_complex else flat
        for value in (math.nan, math.inf, -math.inf):
            parts[torch.randint(len(parts), (len(parts) // 20,), generator=generator)] = value
    return flat.view(shape)


def expected_counts(tensor):
    values = tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    nan, finite = values.isnan(), values[values.isfinite()].abs()
    parts = torch.view_as_real(values.resolve_conj()) if tensor.is_complex() else values[..., None]
    posinf = parts.isposinf().any(-1) & ~nan
    neginf = values.isinf() & ~nan & ~posinf
    abs_max = min(finite.max().item(), sys.float_info.max) if finite.numel() else None
    if tensor.is_complex() and abs_max:
        abs_max = pytest.approx(abs_max, rel=1e-15)
    return int(nan.sum()), int(posinf.sum()), int(neginf.sum()), tensor.numel(), abs_max


def counts_of(found):
    return found.nan, found.posinf, found.neginf, found.elements, found.abs_max
