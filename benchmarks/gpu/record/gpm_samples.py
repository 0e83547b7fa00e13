"""Record NVML GPM metrics while another process runs loads of known throughput."""

import argparse
import json
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pynvml

METRICS = (
    "GRAPHICS_UTIL",
    "SM_UTIL",
    "SM_OCCUPANCY",
    "INTEGER_UTIL",
    "ANY_TENSOR_UTIL",
    "DFMA_TENSOR_UTIL",
    "HMMA_TENSOR_UTIL",
    "IMMA_TENSOR_UTIL",
    "DRAM_BW_UTIL",
    "FP64_UTIL",
    "FP32_UTIL",
    "FP16_UTIL",
)
LOADS = ("idle", "bf16_matmul", "fp32_matmul", "copy")
INTERVALS_S = (1.0, 1.0, 0.1, 0.01)
SETTLE_S = 0.5
SIDE = 8192


def serve_loads(sampler: Connection) -> None:
    """Run each load from the sampler's first message to its second, then send the throughput."""
    import torch

    fp32 = torch.randn(SIDE, SIDE, device="cuda")
    bf16 = fp32.bfloat16()
    source, target = torch.randn(2, 2**28, device="cuda")
    loads = {
        "idle": (lambda: time.sleep(0.01), "flops_per_s", 0),
        "bf16_matmul": (lambda: bf16 @ bf16, "flops_per_s", 2 * SIDE**3),
        "fp32_matmul": (lambda: fp32 @ fp32, "flops_per_s", 2 * SIDE**3),
        "copy": (lambda: target.copy_(source), "bytes_per_s", 2 * source.nbytes),
    }
    for load in iter(sampler.recv, None):
        work, unit, amount = loads[load]
        work()
        torch.cuda.synchronize()
        sampler.send("running")
        calls, started = 0, time.monotonic()
        while not sampler.poll():
            for _ in range(10):
                work()
            torch.cuda.synchronize()
            calls += 10
        sampler.recv()
        sampler.send({unit: calls * amount / (time.monotonic() - started)})


def sample(device: Any, interval_s: float) -> dict[str, object]:
    request = pynvml.c_nvmlGpmMetricsGet_t()
    request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    request.numMetrics = len(METRICS)
    for slot, name in zip(request.metrics, METRICS, strict=False):
        slot.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{name}")
    first, second = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
    try:
        request.sample1 = pynvml.nvmlGpmSampleGet(device, first)
        time.sleep(interval_s)
        started = time.perf_counter()
        request.sample2 = pynvml.nvmlGpmSampleGet(device, second)
        read_us = round((time.perf_counter() - started) * 1e6)
        pynvml.nvmlGpmMetricsGet(request)
    except pynvml.NVMLError as error:
        return {"interval_s": interval_s, "error_code": error.value, "error": str(error)}
    finally:
        pynvml.nvmlGpmSampleFree(first)
        pynvml.nvmlGpmSampleFree(second)
    return {
        "interval_s": interval_s,
        "read_us": read_us,
        "sm_clock_mhz": pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM),
        "metrics": {
            name: {"metricId": slot.metricId, "nvmlReturn": slot.nvmlReturn, "value": slot.value}
            for slot, name in zip(request.metrics, METRICS, strict=False)
        },
    }


def sample_loads(device: Any) -> dict[str, object]:
    context = multiprocessing.get_context("spawn")
    worker, workers_end = context.Pipe()
    process = context.Process(target=serve_loads, args=(workers_end,), daemon=True)
    process.start()
    workers_end.close()
    results: dict[str, object] = {}
    for load in LOADS:
        worker.send(load)
        worker.recv()
        time.sleep(SETTLE_S)
        samples = [sample(device, interval_s) for interval_s in INTERVALS_S]
        worker.send("stop")
        results[load] = {**worker.recv(), "samples": samples}
    worker.send(None)
    process.join()
    return results


def record(out: Path) -> None:
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    result: dict[str, object]
    try:
        supported = pynvml.nvmlGpmQueryDeviceSupport(device).isSupportedDevice
    except pynvml.NVMLError as error:
        result = {"error_code": error.value, "error": str(error)}
    else:
        result = {"isSupportedDevice": supported}
        if supported:
            result["loads"] = sample_loads(device)
    (out / "gpm.json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    record(parser.parse_args().out)
