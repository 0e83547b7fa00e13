"""counter_collection.csv or kernel_trace.csv of rocprofv3, with the agent_info.csv beside it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, permutations
from pathlib import Path

import polars as pl

from finitewatch.files.readers.amd.long import AGENT, is_long, long_frames
from finitewatch.files.readers.amd.machine import agents, machine_beside
from finitewatch.files.readers.amd.names import GPU, KERNEL_NAMES
from finitewatch.files.readers.amd.passes import (
    join_by_id,
    join_by_order,
    sorted_by_id,
    without_bookkeeping,
)
from finitewatch.files.readers.amd.wide import wide_tables
from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.counter_names import is_amd_counter
from finitewatch.files.readers.files import Head, files_in, find_sibling, plain_name
from finitewatch.protocol.kernel_records import DISPATCH, KERNEL

_COMPARED_LAUNCHES = 64
_AGENTS = "agent_info.csv"
_OWN_NAME = re.compile(r"(counter_collection(_trace)?|kernel_trace)\.csv$")


def recognises(head: Head) -> bool:
    header = head.header(*KERNEL_NAMES)
    return header is not None and header.has("Agent_Id", "Dispatch_Id")


def read(path: Path, context: ReadContext) -> Capture:
    if is_long(Head(path)):
        return read_passes([[path]], context)
    gpus = _gpus(path, context)
    known = next((machine for _, machine in gpus.values()), None)
    return Capture(machine_beside(path, context, known), wide_tables(path, context))


def read_passes(passes: Sequence[Sequence[Path]], context: ReadContext) -> Capture:
    """Each pass is a rerun of the program, and has a file per process."""
    read = [[_process(path, context) for path in paths] for paths in passes]
    machine = machine_beside(passes[0][0], context, read[0][0][1])
    frames = [chain.from_iterable(frames for frames, _ in each) for each in read]
    if len(frames) == 1:
        return Capture(machine, to_tables(frames[0]))
    whole = (pl.concat(each, how="diagonal_relaxed") for each in frames)
    return Capture(machine, to_tables([join_by_order(whole)]))


def as_passes(paths: Sequence[Path], context: ReadContext) -> list[list[Path]]:
    """Groups the files by their counters, if they are reruns of one program for other counters."""
    if len(paths) < 2:
        return []
    groups: dict[frozenset[str], list[Path]] = defaultdict(list)
    beginnings: dict[frozenset[str], list[list[str]]] = defaultdict(list)
    for path in paths:
        rows = pl.concat(
            islice(long_frames(path, ReadContext(context.decimal)), 2), how="diagonal_relaxed"
        )
        counters = frozenset(filter(is_amd_counter, rows.columns))
        groups[counters].append(path)
        beginnings[counters].append(rows.sort(DISPATCH)[KERNEL].head(_COMPARED_LAUNCHES).to_list())
    first, *others = map(sorted, beginnings.values())
    is_rerun = bool(others) and all(each == first for each in others)
    # A file whose counters take turns may end before it has had them all.
    is_rotation = any(one < other for one, other in permutations(groups, 2))
    return list(groups.values()) if is_rerun and not is_rotation else []


def _agent_file(path: Path) -> Path | None:
    name, named_so = _OWN_NAME.subn(_AGENTS, plain_name(path))
    if named_so and (own := find_sibling(path, name)):
        return own
    return next((f for f in files_in(path.parent) if plain_name(f).endswith(_AGENTS)), None)


def _gpus(path: Path, context: ReadContext) -> dict[str, tuple[int, Machine]]:
    found = _agent_file(path)
    return agents(found, context) if found else {}


def _process(path: Path, context: ReadContext) -> tuple[Iterator[pl.DataFrame], Machine | None]:
    ranges = map(sorted_by_id, join_by_id(long_frames(path, context), has_runs=True))
    first, gpus = next(ranges), _gpus(path, context)
    frames = chain([first], ranges)
    if AGENT not in first or not gpus:
        return map(without_bookkeeping, frames), None
    indices = {name: index for name, (index, _) in gpus.items()}
    agent = pl.col(AGENT).str.to_lowercase()
    index = agent.replace_strict(indices, default=None, return_dtype=pl.Int64).alias(GPU)
    _, machine = gpus.get(first.select(agent).item(0, 0), (0, None))
    return (without_bookkeeping(frame.with_columns(index)) for frame in frames), machine
