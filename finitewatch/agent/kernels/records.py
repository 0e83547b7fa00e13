"""Makes a record per call of an operator with a known cost, and time-only records for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finitewatch.agent.kernels.costs import Cost
from finitewatch.agent.kernels.events import Kernel, Operator
from finitewatch.agent.kernels.names import OperatorNames, demangled
from finitewatch.agent.kernels.timeline import Launch, Timeline
from finitewatch.protocol.kernel_records import ESTIMATED_BYTES

Record = dict[str, Any]

_OUR_KERNELS = "finitewatch_census"
_BRIEF_NS = 20_000
_BRIEF = "(views and other brief operators)"


def records_of_events(
    operators: Sequence[Operator],
    kernels: Sequence[Kernel],
    names: OperatorNames,
    *,
    on_device: bool,
) -> list[list[Record]]:
    """Returns the records with estimates and those without as separate batches.

    In one batch, the latter would have absent values in the estimates' columns.
    """
    if not on_device:
        return split_by_estimates(records_on_host(Timeline(operators), names))
    kernels = [kernel for kernel in kernels if not kernel.name.startswith(_OUR_KERNELS)]
    return split_by_estimates(_on_device(Timeline([*operators, *kernels]), names))


def records_beside_stream(
    operators: Sequence[Operator], kernels: Sequence[Kernel], *, has_counters: bool
) -> list[list[Record]]:
    """Counts the launches that the stream missed for this window, and gives them their estimates.

    Their times are left out. The profiler changes CUPTI's clock, which can distort them.
    """
    records = list(records_by_kernel(Timeline([*operators, *kernels])))
    for record in records:
        record["kernel"] = demangled(record["kernel"])
        del record["duration_ns"]
        if has_counters and "dram_bytes" in record:
            record[ESTIMATED_BYTES] = record.pop("dram_bytes")
            del record["bytes_source"]
    return split_by_estimates(records)


def split_by_estimates(given: Iterable[Record]) -> list[list[Record]]:
    records = list(given)
    groups = [[each for each in records if ("flops" in each) == has] for has in (True, False)]
    return [group for group in groups if group]


def records_by_kernel(timeline: Timeline) -> Iterator[Record]:
    """Makes a record per launch, under the kernel's own name.

    An operator's kernels share its cost in proportion to their time. So the cost counts once, and
    each kernel has the operator's rate and intensity.
    """
    for launch in timeline.launches():
        record = _timed(launch.name, launch.duration_ns, "device")
        if (cost := launch.cost) is not None and 0 < launch.total_ns < math.inf:
            share = launch.duration_ns / launch.total_ns
            record |= _estimate(cost.flops * share, cost.bytes * share)
            record["precision"] = _device_precision(cost, uses_tf32=launch.uses_tf32)
        yield record


def _on_device(timeline: Timeline, names: OperatorNames) -> Iterator[Record]:
    """Sums an operator's kernels into one record, since their shares of the FLOPs are unknown."""
    owned: dict[int, list[Launch]] = defaultdict(list)
    for launch in timeline.launches():
        owned[launch.owner].append(launch)
    for own in owned.values():
        if (cost := own[0].cost) is None:
            yield from (_timed(launch.name, launch.duration_ns, "device") for launch in own)
            continue
        name = names.of(own[0].operator, cost.shapes, cost.precision)
        precision = _device_precision(cost, uses_tf32=own[0].uses_tf32)
        record = _estimated(name, cost, own[0].total_ns, "device")
        yield record | {"precision": precision, "device_kernels": len(own)}


def records_on_host(timeline: Timeline, names: OperatorNames) -> Iterator[Record]:
    brief_ns: float = 0
    for name, cost, duration_ns, own_ns in timeline.calls():
        if cost is not None:
            yield _estimated(names.of(name, cost.shapes, cost.precision), cost, duration_ns, "host")
        elif own_ns >= _BRIEF_NS:
            yield _timed(name, own_ns, "host")
        else:
            brief_ns += max(0, own_ns)
    if brief_ns:
        yield _timed(_BRIEF, brief_ns, "host")


def _timed(name: str, duration_ns: float, time_source: str) -> Record:
    return {"kernel": name, "duration_ns": duration_ns, "time_source": time_source}


def _estimated(name: str, cost: Cost, duration_ns: float, time_source: str) -> Record:
    estimate = _estimate(cost.flops, cost.bytes) | {"precision": cost.precision}
    return _timed(name, duration_ns, time_source) | estimate


def _estimate(flops: float, moved: float) -> Record:
    return {
        "flops": flops,
        "dram_bytes": moved,
        "flops_source": "estimated",
        "bytes_source": "estimated",
    }


def _device_precision(cost: Cost, *, uses_tf32: bool) -> str:
    """The precision of the hardware unit that does the work, which selects the roofline's peak."""
    if not cost.shapes:
        return "fp64" if cost.precision == "fp64" else "fp32"  # half precision is widened first
    if cost.precision != "fp32":
        return f"matrix_{cost.precision}"
    return "matrix_tf32" if uses_tf32 else "fp32"
