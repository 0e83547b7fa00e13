"""Record cupti-python activity records of eager launches and of CUDA graph replays."""

import argparse
import ctypes
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from cupti import cupti
from tiny_model import capture

BUFFER_BYTES = 1 << 20
KINDS = (cupti.ActivityKind.CONCURRENT_KERNEL, cupti.ActivityKind.MEMCPY, cupti.ActivityKind.MEMSET)
# Host addresses and filler, not measurements.
SKIPPED_FIELDS = ("_", "ptr", "p_access_policy_window", "pad", "reserved")


def copy_fields(activity: object) -> dict[str, object]:
    """Copy the scalar fields, since the record points into a buffer that CUPTI takes back."""
    fields: dict[str, object] = {"class": type(activity).__name__}
    for name in dir(activity):
        if not name.startswith(SKIPPED_FIELDS):
            value = getattr(activity, name)
            if isinstance(value, int | float | str):
                fields[name] = value
    return fields


def record(out: Path) -> None:
    host = torch.randn(1024, 1024, dtype=torch.bfloat16).pin_memory()
    matrix = host.cuda()

    def work() -> None:
        matrix.copy_(host, non_blocking=True)
        (matrix @ matrix).relu_().sum()

    records: list[dict[str, object]] = []
    cupti.activity_register_callbacks(
        lambda: (BUFFER_BYTES, 0), lambda batch: records.extend(map(copy_fields, batch))
    )

    def collect(launch: Callable[[], None]) -> dict[str, object]:
        torch.cuda.synchronize()
        records.clear()
        started = time.perf_counter()
        for kind in KINDS:
            cupti.activity_enable(kind)
        enable_us = round((time.perf_counter() - started) * 1e6)
        clocks = {"cupti_ns": cupti.get_timestamp(), "unix_ns": time.time_ns()}
        for _ in range(2):
            launch()
        torch.cuda.synchronize()
        cupti.activity_flush_all(1)
        for kind in KINDS:
            cupti.activity_disable(kind)
        dropped = ctypes.c_size_t()
        cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        return {
            "enabled": {kind.name: int(kind) for kind in KINDS},
            "enable_us": enable_us,
            "clocks_at_start": clocks,
            "dropped": dropped.value,
            "records": list(records),
        }

    graph = capture(work)
    work()
    results = {"eager": collect(work), "graph": collect(graph.replay)}
    (out / "cupti_activity.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    record(parser.parse_args().out)
