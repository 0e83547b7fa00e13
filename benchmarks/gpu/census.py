"""The fused census beside a one-thread CUDA loop, `isnan().sum()` and a copy.

Each figure is the median of repeated launches, timed with events, on 1 GiB of clean random data.
The one-thread loop gets 4 MiB, and needs CuPy. A copy's bandwidth counts bytes read and written.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from finitewatch.agent.census.on_gpu import TritonCounter, counter_for
from finitewatch.agent.census.readings import Readings

BYTES = 1 << 30
LOOP = """
extern "C" __global__ void count(const float *x, long long n, long long *out) {
    long long nans = 0, infs = 0;
    for (long long i = 0; i < n; i++) { nans += isnan(x[i]); infs += isinf(x[i]); }
    out[0] = nans; out[1] = infs;
}
"""


def rate(work: Callable[[], object], moved: int, repeats: int = 30) -> float:
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # so that the timed launch does not wait for the host
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return moved / statistics.median(times) / 1e9


def one_thread_rate(slots: torch.Tensor) -> float:
    import cupy

    x = torch.randn(1 << 20, device="cuda")
    arguments = (x.data_ptr(), x.numel(), slots.data_ptr())
    return rate(partial(cupy.RawKernel(LOOP, "count"), (1,), (1,), arguments), x.nbytes, 3)


def count_nans(x: torch.Tensor) -> torch.Tensor:
    return x.isnan().sum()


def main() -> None:
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    slots = torch.zeros(1, 4, dtype=torch.int64, device="cuda")
    print("GB/s        census     copy  of copy  1% NaN  isnan().sum()")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = torch.randn(BYTES // dtype.itemsize, dtype=dtype, device="cuda")
        counter = counter_for(x.device, dtype)
        assert isinstance(counter, TritonCounter)
        copy = rate(partial(torch.empty_like(x).copy_, x), 2 * BYTES)
        clean = rate(partial(counter.count, x, slots, 0), BYTES)
        plain = rate(partial(count_nans, x), BYTES)
        x[::100] = float("nan")
        dirty = rate(partial(counter.count, x, slots, 0), BYTES)
        name = str(dtype).removeprefix("torch.")
        print(f"{name:9}{clean:9.0f}{copy:9.0f}{clean / copy:9.0%}{dirty:8.0f}{plain:15.0f}")
    readings, small = Readings(), torch.ones(1024, device="cuda")
    readings.take(small)
    started = time.perf_counter()
    for _ in range(2000):
        readings.take(small)
    print(f"host time to launch one census: {(time.perf_counter() - started) / 2000 * 1e6:.1f} us")
    try:
        print(f"one-thread CUDA loop, float32: {one_thread_rate(slots):.2f} GB/s")
    except ImportError:
        print("one-thread CUDA loop: not run, because CuPy is not installed")


if __name__ == "__main__":
    main()
