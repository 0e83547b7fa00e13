"""Record CUPTI PM samples and activity records of the same kernels, whose work is known."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from native import build, layout, run

INTERVAL_NS = 100_000
# One pass on GH100.
METRICS = (
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "sm__pipe_tensor_cycles_active_realtime.sum",
    "TPC.TriageCompute.sm__inst_executed_pipe_fma_realtime.sum",
    "TPC.TriageCompute.sm__pipe_fp64_cycles_active_realtime.sum",
    "sm__cycles_active.sum",
    "sm__cycles_elapsed.sum",
)
# Tried in turn until one gives samples, so that a refusal shows its cause: the set or the tracing.
ATTEMPTS = (("trace", METRICS), ("trace", METRICS[:3]), ("no-trace", METRICS))
# The load takes about 150 samples. The limit bounds the file's size should the host stall.
MAX_SAMPLES = 800
LEAD_NS = 2_000_000
FAILURE_KEYS = ("mode", "columns", "exit_status", "errors", "passes", "decodes")


def trim(samples: list[list[float]], first_start: int) -> list[list[float]]:
    if len(samples) > MAX_SAMPLES:
        samples = [row for row in samples if row[1] >= first_start - LEAD_NS] or samples
    return samples[:MAX_SAMPLES]


def attempt(program: Path, mode: str, metrics: tuple[str, ...]) -> dict[str, Any]:
    status, report = run(program, str(INTERVAL_NS), mode, *metrics)
    # All kernels share a stream, so they run in the order of their launches.
    traced = sorted(report["kernel"], key=lambda kernel: kernel["correlationId"])
    kernels = traced[len(report["traced_warm_up"]) :]
    samples = trim(report["sample"], kernels[0]["start"] if kernels else 0)
    print(f"{len(samples)} samples, {len(kernels)} kernels: {report['error']}", file=sys.stderr)
    return {
        "mode": mode,
        "exit_status": status,
        "errors": report["error"],
        "unparsed": report["unparsed"],
        "cupti_version": next(iter(report["version"]), None),
        **{key: next(iter(report[key]), None) for key in ("chip", "multiprocessors", "passes")},
        "interval_ns": INTERVAL_NS,
        "clocks": report["clocks"],
        "decodes": report["decode"],
        "dropped": sum(report["dropped"]),
        "launches": report["launch"],
        "kernels": kernels,
        "columns": ["start", "end", *metrics],
        "samples_left_out": len(report["sample"]) - len(samples),
        "samples": samples,
    }


def record(out: Path) -> bool:
    failed: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        program = build("pm_samples.cu", Path(folder))
        for mode, metrics in ATTEMPTS:
            result = attempt(program, mode, metrics)
            text = layout({"failed_attempts": failed, **result})
            (out / "pm_samples.json").write_text(text + "\n")
            if result["samples"]:
                break
            failed.append({key: result[key] for key in FAILURE_KEYS})
    complete = len(result["kernels"]) == len(result["launches"])
    return not failed and complete and result["exit_status"] == 0 and not result["errors"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    sys.exit(0 if record(parser.parse_args().out) else 1)
