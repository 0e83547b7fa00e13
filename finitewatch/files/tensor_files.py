"""The tensors in .npy, .npz, .safetensors and .pt files, one at a time. No pickled code is run."""

import json
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from finitewatch.files.readers.errors import ReadError

_MAX_HEADER_BYTES = 100_000_000
# safetensors' name, ours, and a NumPy type of the same width.
_SAFETENSORS = {
    "F64": ("float64", "<u8"),
    "F32": ("float32", "<u4"),
    "F16": ("float16", "<u2"),
    "BF16": ("bfloat16", "<u2"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", "u1"),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", "u1"),
    "F8_E8M0": ("float8_e8m0fnu", "u1"),
    "C64": ("complex64", "<c8"),
    "BOOL": ("bool", "?"),
} | {
    f"{letter}{bits}": (f"{word}{bits}", f"<{letter.lower()}{bits // 8}")
    for letter, word in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True, slots=True)
class SavedTensor:
    name: str
    array: Any = None
    dtype: str | None = None  # set if `array` holds only the bits
    skipped: str | None = None  # why there is no array
    may_hide_nan: bool = False  # it was skipped, but may hold NaN


def read_tensors(path: Path) -> Iterator[SavedTensor]:
    """Detects the format from the file's content."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"\x93NUMPY"):
            yield _numpy("", lambda: np.load(path, mmap_mode="r", allow_pickle=False))
        elif start[8:] == b"{":
            yield from _safetensors(path)
        elif start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
            yield from _torch(path, mmap=True) if is_torch else _npz(path)
        elif start.startswith(b"\x80"):
            yield from _torch(path, mmap=False)
        else:
            cause = "not a .npy, .npz, .safetensors or .pt file" if start else "the file is empty"
            if start.startswith(b"version h"):
                cause = "this is a Git LFS pointer; run `git lfs pull`"
            raise ReadError(f"{path}: {cause}")
    except OSError as error:
        raise ReadError(f"{path}: cannot be read: {error.strerror or error}") from None
    except ReadError:
        raise
    except Exception as error:  # NumPy parses a header as Python, so any exception can occur
        raise ReadError(f"{path}: damaged or cut short: {error!s:.200}") from None


def _numpy(name: str, load: Callable[[], Any]) -> SavedTensor:
    try:
        array = load()
    except ValueError as error:
        if "object" not in str(error).lower():
            raise
        return SavedTensor(
            name, skipped="it holds pickled objects, which are not loaded", may_hide_nan=True
        )
    if array.dtype.kind in "biufc":
        return SavedTensor(name, array)
    if array.dtype.kind == "V":  # records, or a bfloat16 or fp8 whose type NumPy did not save
        return SavedTensor(
            name, skipped=f"its dtype, {array.dtype}, is no number", may_hide_nan=True
        )
    return SavedTensor(name, skipped=f"it holds {array.dtype}")


def _npz(path: Path) -> Iterator[SavedTensor]:
    with np.load(path, allow_pickle=False) as archive:
        names = [name for name in archive.zip.namelist() if name.endswith(".npy")]
        if not names:
            raise ReadError(f"{path}: the archive holds no arrays")
        for name in names:
            yield _numpy(name.removesuffix(".npy"), partial(archive.__getitem__, name))


def _safetensors(path: Path) -> Iterator[SavedTensor]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        size = os.fstat(file.fileno()).st_size
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError(f"its header claims {length} bytes")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _SAFETENSORS:
            is_finite_only = entry["dtype"].startswith(("F4", "F6"))
            yield SavedTensor(
                name, skipped=f"it holds {entry['dtype']}", may_hide_nan=not is_finite_only
            )
            continue
        (dtype, stored), shape = _SAFETENSORS[entry["dtype"]], tuple(entry["shape"])
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        if end > size or end - begin != math.prod(shape) * np.dtype(stored).itemsize:
            raise ValueError(f"the bytes of {name} are not all there")
        if begin == end:
            yield SavedTensor(name, np.empty(shape, stored), dtype)
        else:
            yield SavedTensor(name, np.asarray(np.memmap(path, stored, "r", begin, shape)), dtype)


def _torch(path: Path, *, mmap: bool) -> Iterator[SavedTensor]:
    try:
        torch: Any = import_module("torch")
    except ImportError:
        raise ReadError(
            f"{path}: reading a .pt file needs PyTorch, which is not installed"
        ) from None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:
        if "weights_only" in str(error):
            raise ReadError(
                f"{path}: it holds more than weights, and loading that could run code. "
                "Save the model's state_dict() instead."
            ) from None
        raise ReadError(f"{path}: damaged or cut short: {error!s:.200}") from None
    stack, seen = [("", content)], set()
    while stack:
        name, value = stack.pop()
        if isinstance(value, torch.Tensor):
            is_empty = value.is_meta or "float4" in str(value.dtype)
            yield (
                SavedTensor(name, skipped="it can hold no NaN")
                if is_empty
                else SavedTensor(name, value)
            )
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            stack += [(f"{name}.{key}" if name else str(key), item) for key, item in items][::-1]
