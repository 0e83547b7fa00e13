"""The arguments and results that all readers share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import polars as pl
import pyarrow as pa

from finitewatch.files.readers.decimal import Decimal
from finitewatch.files.readers.files import Head, Progress, decode
from finitewatch.protocol.kernel_records import KERNEL
from finitewatch.protocol.source import Ceilings, Variable

_CELLS_PER_TABLE = 1 << 23
_NAME_BYTES_PER_TABLE = 32 << 20
_SYNONYMS = ("num_hbm_channels", "num_memory_channels")  # rocprof-compute 3.8 renamed it


@dataclass(frozen=True, slots=True)
class ReadContext:
    """The user's options for reading a capture, and the remarks that the readers collect."""

    decimal: Decimal | None = None
    facts: Mapping[str, Variable] = field(default_factory=dict)  # override the capture's own
    progress: Progress | None = None
    remarks: list[str] = field(default_factory=list)
    missing_newline: list[Path] = field(default_factory=list)

    def note_missing_newline(self, path: Path, line: int) -> None:
        """Only a remark: profilers end every line with a newline, but editors may not."""
        self.missing_newline.append(path)
        self.remark(f"{path}:{line}: the line has no end; is the file cut short?")

    def decode(self, path: Path, text: bytes, first_line: int) -> str:
        def note(before: int, done: str) -> None:
            self.remark_once(f"{path}:{first_line + before}", f"the line is not UTF-8, and {done}")

        return decode(text, note)

    def remark_once(self, place: object, text: str) -> None:
        """Names only the first place to which `text` applies."""
        if not any(each.endswith(text) for each in self.remarks):
            self.remark(f"{place}: {text}")

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)


@dataclass(frozen=True, slots=True)
class Machine:
    node: str | None = None
    gpu_model: str | None = None
    variables: dict[str, Variable] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    rank: int | None = None

    def with_facts(self, facts: Mapping[str, Variable]) -> "Machine":
        variables = dict(self.variables)
        for given in (self.variables, facts):
            for name, value in given.items():
                variables |= dict.fromkeys(_SYNONYMS if name in _SYNONYMS else [name], value)
        model = variables.pop("gpu_model", None)
        if model is None:
            return replace(self, variables=variables)
        if "gpu_chip_id" not in facts:
            variables.pop("gpu_chip_id", None)  # which would name the old model
        return replace(self, gpu_model=str(model), variables=variables)


@dataclass(frozen=True, slots=True)
class Capture:
    machine: Machine
    tables: Iterable[pa.Table]  # the kernel records; may be read only once


class Reader(Protocol):
    """A module that reads one format."""

    def recognises(self, head: Head) -> bool: ...

    def read(self, path: Path, context: ReadContext) -> Capture: ...


def to_tables(frames: Iterable[pl.DataFrame]) -> Iterator[pa.Table]:
    for frame in frames:
        # Polars keeps a repeated name once, and Arrow keeps it for each row.
        name_bytes = frame[KERNEL].str.len_bytes().cast(pl.Int64).sum() or 1
        rows = min(
            _CELLS_PER_TABLE // max(64, frame.width),
            frame.height * _NAME_BYTES_PER_TABLE // name_bytes,
        )
        for piece in frame.iter_slices(max(1, int(rows))):
            yield piece.to_arrow(compat_level=pl.CompatLevel.oldest())
