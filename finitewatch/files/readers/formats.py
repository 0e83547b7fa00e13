"""Chooses a file's reader by its content."""

import re
import shlex
from pathlib import Path

from finitewatch.files.readers import summaries
from finitewatch.files.readers.amd import rocprof, rocprof_compute, rocprofv3
from finitewatch.files.readers.capture import Reader
from finitewatch.files.readers.errors import ExportError, UnknownFormatError
from finitewatch.files.readers.files import Head, text_blocks
from finitewatch.files.readers.generic import arrow_files, json_lines, plain_csv, spelled_csv
from finitewatch.files.readers.nvidia import ncu, nsys_database, nsys_trace
from finitewatch.files.readers.pytorch import trace

# In a folder, the files of these groups are derived from any other's, and from an earlier group's.
DERIVED: tuple[tuple[Reader, ...], ...] = (
    (arrow_files, json_lines, plain_csv),
    (nsys_database,),
    (nsys_trace,),
    (summaries,),
    (spelled_csv,),
)
# ncu's table can lie below anything that the program printed, so its reader comes early.
_READERS: tuple[Reader, ...] = (
    arrow_files,
    trace,
    json_lines,
    ncu,
    rocprofv3,
    rocprof_compute,
    rocprof,
    plain_csv,
    nsys_trace,
    summaries,
    spelled_csv,
)
_FROM_NCU = (
    "an Nsight Compute report. Export it with: "
    "LC_ALL=C ncu --import {path} --csv --page raw --print-units base > {stem}.csv"
)
_BINARY = {
    rb"NVR\0": _FROM_NCU,
    rb"SQLite format 3\0.*(rocpd_|counters_collection)": (
        "a rocpd database. Export it with: "
        "rocpd convert -i {path} --output-format csv -d {stem} -o capture"
    ),
    rb"SQLite format 3\0": "a database, but not rocpd's or nsys's. rocprof v1 writes a CSV too",
    rb"NVIDIA Tegra Profiler": (
        "an Nsight Systems report. Export it with: "
        "nsys export --type sqlite -o {stem}.sqlite {path}"
    ),
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it; only gzip is read",
    rb"PK\x03\x04": "a ZIP archive or a workbook. Unpack it, or save the sheet as CSV",
}


def reader_for(path: Path) -> Reader:
    head = Head(path)
    if not head.text.strip():
        raise UnknownFormatError(f"{path}:1: the file is empty")
    if nsys_database.recognises(head):
        return nsys_database
    for magic, what in _BINARY.items():
        if re.match(magic, head.bytes, re.DOTALL):
            what = _FROM_NCU if path.suffix == ".ncu-repz" else what
            names = {"path": shlex.quote(str(path)), "stem": shlex.quote(str(path.with_suffix("")))}
            error = ExportError if "{path}" in what else UnknownFormatError
            raise error(f"{path}: this is {what.format(**names)}")
    for reader in _READERS:
        if reader.recognises(head):
            return reader
    if b"\0" not in head.bytes[:4096]:
        is_json = head.text.lstrip().startswith("{")
        if _contains(path, b'"traceEvents"' if is_json else b'"Kernel Name","'):
            return trace if is_json else ncu
    raise UnknownFormatError(
        f"{path}:1: the format is unknown. Expected CSV from rocprof-compute, rocprof, rocprofv3, "
        "ncu (run with --csv) or nsys, a PyTorch trace, or a table with a `kernel` column."
    )


def _contains(path: Path, mark: bytes) -> bool:
    """Searches the whole file, for a mark that lies beyond the `Head`."""
    end = b""
    for block in text_blocks(path):
        if mark in end + block[: len(mark)] or mark in block:
            return True
        end = block[-len(mark) :]
    return False
