"""A Chrome trace from PyTorch's profiler.

A trace can hold host names, user names and the job's whole environment. The reader keeps only the
kernels' names, times and counters, the GPU's model and the rank.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from finitewatch.agent.kernels.events import Kernel, from_event
from finitewatch.agent.kernels.names import OperatorNames
from finitewatch.agent.kernels.records import (
    Record,
    records_by_kernel,
    records_on_host,
    split_by_estimates,
)
from finitewatch.agent.kernels.timeline import Timeline
from finitewatch.files.readers.capture import Capture, Machine, ReadContext, to_tables
from finitewatch.files.readers.counter_names import is_nvidia_counter, names_problem
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Head
from finitewatch.files.readers.text.json_stream import JsonStream
from finitewatch.protocol import kernel_records
from finitewatch.protocol.kernel_records import DURATION, KERNEL, TIME_SOURCE
from finitewatch.protocol.limits import MAX_NAME_CHARS

_MARKS = re.compile(r'"(traceEvents|schemaVersion|deviceProperties)"\s*:|"ph"\s*:\s*"')
_LAUNCH = re.compile(r"(cuda|cu|hip)\w*Launch(Cooperative)?Kernel|(cuda|cu|hip)GraphLaunch")
_NO_KERNELS = (
    "the trace has CUDA launches but no device kernels. Record with ProfilerActivity.CUDA, and "
    "check that CUPTI works."
)
_RECORDS_PER_TABLE = 100_000


@dataclass(slots=True)
class _Trace:
    timeline: Timeline = field(default_factory=Timeline)
    has_launches: bool = False  # whether the host was seen to launch a kernel
    ranges: list[Record] = field(default_factory=list)
    device: object = None  # of the first kernel
    devices: Any = None
    distributed: Any = None


def recognises(head: Head) -> bool:
    return head.text.lstrip()[:1] in ("{", "[") and _MARKS.search(head.text) is not None


def read(path: Path, context: ReadContext) -> Capture:
    stream, trace = JsonStream(path, context.progress), _Trace()
    if stream.peek() == "[":
        _read_events(stream, trace)
    else:
        for key in stream.members():
            if key == "traceEvents":
                _read_events(stream, trace)
            elif key in ("deviceProperties", "computeProperties"):
                trace.devices = stream.value()
            elif key == "distributedInfo":
                trace.distributed = stream.value()
            else:
                stream.value()
    if stream.peek():
        raise stream.error("more follows the trace; save each trace in a file of its own")
    return Capture(_machine(trace), _tables(path, trace, context))


def _read_events(stream: JsonStream, trace: _Trace) -> None:
    for _ in stream.elements():
        line, event = stream.line, stream.value()
        try:
            _add_event(event, trace)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            problem = (
                f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
            )
            raise ReadError(f"{stream.path}:{line}: the event cannot be read: {problem}") from None


def _add_event(event: dict[str, Any], trace: _Trace) -> None:
    if event.get("cat") == "cuda_profiler_range":
        # A range's `dur` is not measured: it is an even share of the whole trace's duration.
        counters = {
            name: float(value)
            for name, value in event.get("args", {}).items()
            if is_nvidia_counter(name) and isinstance(value, int | float)
        }
        trace.ranges.append({KERNEL: str(event["name"])} | counters)
        return
    if not trace.has_launches and _LAUNCH.match(str(event.get("name"))):
        trace.has_launches = True
    if (found := from_event(event)) is not None:
        trace.timeline.add(found)
    if trace.device is None and isinstance(found, Kernel):
        trace.device = (event.get("args") or {}).get("device")


def _tables(path: Path, trace: _Trace, context: ReadContext) -> Iterator[pa.Table]:
    is_empty = True
    for records in _batches(path, trace, context):
        is_empty = False
        yield from to_tables([_frame(path, records)])
    if is_empty:
        lacking = f"; {_NO_KERNELS}" * trace.has_launches
        raise ReadError(f"{path}:1: the trace holds no kernel and no operator{lacking}")


def _batches(path: Path, trace: _Trace, context: ReadContext) -> Iterator[list[Record]]:
    if trace.ranges:
        yield from _with_counters(path, trace, context)
        return
    if not trace.timeline.has_kernels:
        yield from _of_operators(path, trace, context)
        return
    has_flops = False
    for records in _batched(records_by_kernel(trace.timeline)):
        has_flops = has_flops or any(kernel_records.FLOPS in record for record in records)
        yield records
    if not has_flops:
        context.remark(
            f"{path}: no kernel could be joined to the shapes of an operator, so there are no "
            "FLOPs or bytes. Record with record_shapes=True, outside CUDA graphs."
        )


def _with_counters(path: Path, trace: _Trace, context: ReadContext) -> Iterator[list[Record]]:
    """To collect a range's counters, the profiler runs its kernel once for each pass."""
    ranges, others = {record[KERNEL] for record in trace.ranges}, []
    passes: dict[str, list[float]] = defaultdict(list)
    for record in records_by_kernel(trace.timeline):
        if record[KERNEL] in ranges:
            passes[record[KERNEL]].append(record[DURATION])
        else:
            others.append({name: record[name] for name in (KERNEL, DURATION, TIME_SOURCE)})
    if passes:
        context.remark(f"{path}: a launch that has counters has the mean time of its replay passes")
    if ranges - passes.keys():
        context.remark(f"{path}: the launches that have counters have no durations")
    times = {
        name: {DURATION: sum(ns) / len(ns), TIME_SOURCE: "device"} for name, ns in passes.items()
    }
    yield from _batched(record | times.get(record[KERNEL], {}) for record in trace.ranges)
    yield from _batched(iter(others))


def _of_operators(path: Path, trace: _Trace, context: ReadContext) -> Iterator[list[Record]]:
    records = records_on_host(trace.timeline, OperatorNames(math.inf))
    if trace.has_launches:
        # On the host, such an operator takes only the time of the launch.
        context.remark(f"{path}: the operators' times are unknown: {_NO_KERNELS}")
        timeless = (DURATION, TIME_SOURCE)
        records = ({k: v for k, v in each.items() if k not in timeless} for each in records)
    else:
        context.remark(f"{path} has no GPU kernels, so its records are operators on the host")
    for batch in _batched(records):
        yield from split_by_estimates(batch)


def _batched(records: Iterator[Record]) -> Iterator[list[Record]]:
    return iter(lambda: list(islice(records, _RECORDS_PER_TABLE)), [])


def _frame(path: Path, records: list[Record]) -> pl.DataFrame:
    names = dict.fromkeys(name for record in records for name in record)
    if problem := names_problem(name for name in names if name not in kernel_records.TEXT_COLUMNS):
        raise ReadError(f"{path}:1: {problem}")
    return pl.DataFrame([_column(name, [each.get(name) for each in records]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    if name in kernel_records.TEXT_COLUMNS:
        texts = {text: text and text.encode(errors="replace").decode() for text in set(values)}
        return pl.Series(name, [texts[text] for text in values], pl.String)
    return pl.Series(
        name, [None if value is None else float(value) for value in values], pl.Float64
    )


def _machine(trace: _Trace) -> Machine:
    devices = trace.devices if isinstance(trace.devices, list) else []
    devices = [each for each in devices if isinstance(each, dict)]
    used = [each for each in devices if each.get("id") == trace.device] or devices
    device = used[0] if used and (trace.timeline.has_kernels or trace.ranges) else {}
    name, units = device.get("name"), device.get("numSms")
    rank = trace.distributed.get("rank") if isinstance(trace.distributed, dict) else None
    is_valid_name = isinstance(name, str) and name.isprintable()
    return Machine(
        gpu_model=name[:MAX_NAME_CHARS] if name and is_valid_name else None,
        # A partition of an AMD GPU has the whole GPU's name.
        variables={"cu_per_gpu": units} if "Instinct" in str(name) and type(units) is int else {},
        rank=rank if type(rank) is int and 0 <= rank < 2**31 else None,
    )
