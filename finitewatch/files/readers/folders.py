"""Finds the captures under a path, and which files belong to each."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa

from finitewatch.files.readers.amd import rocprof_compute, rocprofv3
from finitewatch.files.readers.amd.long import is_long
from finitewatch.files.readers.amd.machine import FACTS
from finitewatch.files.readers.capture import Capture, Machine, ReadContext
from finitewatch.files.readers.errors import ExportError, ReadError, UnknownFormatError
from finitewatch.files.readers.files import Head, files_in, natural_order, plain_name
from finitewatch.files.readers.formats import DERIVED, reader_for
from finitewatch.protocol.kernel_records import DISPATCH

_UNFINISHED = re.compile(r"\..*|.*(~|\.(tmp|temp|part|partial|crdownload|swp))", re.IGNORECASE)
_SHARED = re.compile(r"(sysinfo|roofline|timestamps|pmc_dispatch_info|pmc_kernel_top)\.csv")
_ROCPROFV3_FILE = re.compile(r"(.*)(counter_collection|kernel_trace|agent_info)(?:_trace)?\.csv")
_NSYS_REPORTS = ("gpu_trace", "gpu_kern_sum", "gpu_kern_gb_sum", "gpu_sum", "api_gpu_sum")
# The endings of the files in which one run has the same launches, the fullest first.
_SAME_LAUNCHES = (
    ("counter_collection.csv", "kernel_trace.csv", "kernel_stats.csv"),
    (".csv", ".stats.csv"),
    (
        ".sqlite",
        *(
            f"_cuda_{report}{names}.csv"
            for report in _NSYS_REPORTS
            for names in ("", "_base", "_mangled")
        ),
    ),
)
_TABLES = (".csv", ".json", ".jsonl", ".parquet", ".arrow")
_NAMES_SHOWN = 5
_PASS_FOLDER = re.compile(r"(pmc|pass)_\d+")


@dataclass(frozen=True, slots=True)
class FoundCapture:
    path: Path  # for messages
    files: tuple[Path, ...]  # the files that hold the records
    read: Callable[[ReadContext], Capture]

    def open(self, context: ReadContext) -> Capture:
        capture = self.read(context)
        return Capture(capture.machine.with_facts(context.facts), _numbered(capture))


def find_captures(path: Path, context: ReadContext) -> list[FoundCapture]:
    """A folder's plain tables and summaries are left out if it has a profiler's fuller files."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on some names)
        raise ReadError(f"{path}: no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise ReadError(f"{path}: this is no regular file; save it to one first")
        return [capture_in_file(path)]
    workloads, others = _workloads(path)
    passes: dict[Path, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    profiled: list[FoundCapture] = []
    derived: list[list[FoundCapture]] = [[] for _ in DERIVED]
    unnumbered: list[Path] = []
    unread: dict[Path, UnknownFormatError] = {}
    for file in others:
        try:
            reader = reader_for(file)
        except UnknownFormatError as error:
            if _ROCPROFV3_FILE.fullmatch(plain_name(file)):
                raise
            if isinstance(error, ExportError) or plain_name(file).endswith(_TABLES):
                unread[file] = error
            continue
        folder = next((p for p in file.parents if _PASS_FOLDER.fullmatch(p.name)), path)
        is_pass = folder != path and folder.is_relative_to(path)
        has_counters = reader is rocprofv3 and is_long(Head(file))
        if is_pass and has_counters:
            passes[folder.parent][folder].append(file)
            continue
        unnumbered += [file] * has_counters
        groups = (
            group for group, readers in zip(derived, DERIVED, strict=True) if reader in readers
        )
        next(groups, profiled).append(capture_in_file(file))
    reruns = [(parent, list(folders.values())) for parent, folders in passes.items()]
    if found_passes := rocprofv3.as_passes(unnumbered, context):
        context.remark(
            f"{path}: {len(found_passes)} runs with different counters are joined as passes"
        )
        profiled = [each for each in profiled if each.path not in unnumbered]
        reruns.append((path, found_passes))
    for parent, files in reruns:
        read = partial(rocprofv3.read_passes, files)
        profiled.append(FoundCapture(parent, tuple(chain(*files)), read))
    found = [*workloads, *profiled] or next(filter(None, derived), [])
    if not found:
        raise next(iter(unread.values()), ReadError(f"{path}: there is no capture in this folder"))
    left_out = {
        "as no profiler's capture": [
            *unread,
            *(each.path for each in derived[0] if derived[0] is not found),
        ],
        "since other files may have the same launches; name one to read it": [
            each.path for group in derived[1:] if group is not found for each in group
        ],
    }
    for why, paths in ((why, paths) for why, paths in left_out.items() if paths):
        names = ", ".join(file.name for file in paths[:_NAMES_SHOWN])
        context.remark(f"{path}: left out, {why}: {names}{', ...' * (len(paths) > _NAMES_SHOWN)}")
    return found


def open_together(found: Sequence[FoundCapture], context: ReadContext) -> Capture:
    """Joins captures, such as those of a job's processes, into one. Their GPUs must agree."""
    captures = [each.open(context) for each in found]
    machine, stated_in = Machine(), dict[str, Path]()
    for each, capture in zip(found, captures, strict=True):
        known, other = _facts(machine), capture.machine
        for name, value in _facts(other).items():
            if known.get(name, value) != value:
                raise ReadError(
                    f"{stated_in[name]} and {each.path} are from different GPUs: {name} is "
                    f"{known[name]} and {value}. Name one of them, or pass --set {name}=VALUE."
                )
            stated_in.setdefault(name, each.path)
        machine = Machine(
            machine.node or other.node,
            machine.gpu_model or other.gpu_model,
            other.variables | machine.variables,
            machine.ceilings or other.ceilings,
        )
    machine = captures[0].machine if len(captures) == 1 else machine
    return Capture(machine, chain.from_iterable(capture.tables for capture in captures))


def _facts(machine: Machine) -> dict[str, object]:
    """The machine's facts that do not vary from run to run."""
    names = {"gpu_arch", *FACTS} - {"cur_sclk", "cur_mclk"}
    facts = {name: value for name, value in machine.variables.items() if name in names}
    return {"gpu_model": machine.gpu_model, **facts} if machine.gpu_model else {**facts}


def capture_in_file(path: Path) -> FoundCapture:
    is_workload = rocprof_compute.is_joined(path)
    levels = filter(rocprof_compute.is_level, files_in(path.parent)) if is_workload else ()
    return FoundCapture(path, (path, *levels), partial(reader_for(path).read, path))


def captures_among(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Maps each possible capture among one folder's files to the files that are read with it."""
    shared = [f for f in files if _SHARED.fullmatch(plain_name(f)) or rocprof_compute.is_level(f)]
    runs: dict[str, dict[str, Path]] = defaultdict(dict)
    captures = {}
    names = set(map(plain_name, files))
    for file in (file for file in files if file not in shared):
        if _is_repeated(plain_name(file), names):
            continue
        if found := _ROCPROFV3_FILE.fullmatch(plain_name(file)):
            runs[found[1]][found[2]] = file
        else:
            captures[file] = shared
    for run in runs.values():
        # A kernel trace has the same dispatches as the counters of its run.
        if main := run.get("counter_collection") or run.get("kernel_trace"):
            captures[main] = [*shared, *(run[kind] for kind in run.keys() & {"agent_info"})]
    return {file: captures[file] for file in files if file in captures}


def _is_repeated(name: str, others: set[str]) -> bool:
    return any(
        name.removesuffix(ending) + fuller in others
        for endings in _SAME_LAUNCHES
        for index, ending in enumerate(endings)
        if name.endswith(ending)
        for fuller in endings[:index]
    )


def walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder and its files, without those that are hidden or named as unfinished."""
    for folder, below, names in os.walk(top):
        below[:] = sorted(
            (name for name in below if not _UNFINISHED.fullmatch(name) and name != "perfmon"),
            key=lambda name: natural_order(Path(name)),
        )
        files = (Path(folder, name) for name in names if not _UNFINISHED.fullmatch(name))
        yield Path(folder), sorted(filter(os.path.isfile, files), key=natural_order)


def _workloads(top: Path) -> tuple[list[FoundCapture], list[Path]]:
    """rocprof-compute's folders, and the files outside them."""
    workloads: list[FoundCapture] = []
    others: list[Path] = []
    for folder, files in walk(top):
        if any(folder.is_relative_to(workload.path) for workload in workloads):
            continue
        joined = list(filter(rocprof_compute.is_joined, files))
        if passes := joined[:1] or list(filter(rocprof_compute.is_pass, files)):
            used = (*passes, *filter(rocprof_compute.is_level, files))
            workloads.append(
                FoundCapture(folder, used, partial(rocprof_compute.read_passes, passes))
            )
        else:
            others += captures_among(files)
    return workloads, others


def _numbered(capture: Capture) -> Iterator[pa.Table]:
    """A launch that has no id gets its position, from 0."""
    start = 0
    for table in (table for table in capture.tables if table.num_rows):
        if DISPATCH not in table.schema.names:
            table = table.append_column(DISPATCH, pa.arange(start, start + table.num_rows))
        start += table.num_rows
        yield table
