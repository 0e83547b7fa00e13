"""counter_collection.csv or kernel_trace.csv of rocprofv3, with the agent_info.csv beside it."""

import re
from collections.abc import Sequence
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
from finitewatch.files.readers.files import Head, files_in, find_sibling, plain_name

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
    frames = [pl.concat([frame for frame, _ in each], how="diagonal_relaxed") for each in read]
    joined = frames[0] if len(frames) == 1 else join_by_order(frames)
    return Capture(machine_beside(passes[0][0], context, read[0][0][1]), to_tables([joined]))


def _agent_file(path: Path) -> Path | None:
    name, named_so = _OWN_NAME.subn(_AGENTS, plain_name(path))
    if named_so and (own := find_sibling(path, name)):
        return own
    return next((f for f in files_in(path.parent) if plain_name(f).endswith(_AGENTS)), None)


def _gpus(path: Path, context: ReadContext) -> dict[str, tuple[int, Machine]]:
    found = _agent_file(path)
    return agents(found, context) if found else {}


def _process(path: Path, context: ReadContext) -> tuple[pl.DataFrame, Machine | None]:
    frame, gpus = sorted_by_id(join_by_id(long_frames(path, context))), _gpus(path, context)
    if AGENT not in frame or not gpus:
        return without_bookkeeping(frame), None
    agent = frame[AGENT].str.to_lowercase()
    indices = {name: index for name, (index, _) in gpus.items()}
    index = agent.replace_strict(indices, default=None, return_dtype=pl.Int64)
    machine = gpus[agent[0]][1] if agent[0] in gpus else None
    return without_bookkeeping(frame.with_columns(index.alias(GPU))), machine
