"""Measures a CUDA or ROCm GPU's peak rates with PyTorch. Each comes from the fastest run."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from finitewatch.protocol.source import Ceilings

_MATRIX = 8192
_MAX_BYTES = 2 << 30
_ROUNDS = 3


class NoGpuError(Exception):
    pass


def measure_gpu(seconds: float) -> Ceilings:
    """Measures the current device, for about `seconds`."""
    try:
        torch: Any = import_module("torch")
    except ImportError:
        raise NoGpuError("measuring a GPU needs PyTorch, which is not installed") from None
    if not torch.cuda.is_available():
        raise NoGpuError("PyTorch sees no GPU")
    share = seconds / 7
    # Libraries use matrix units wherever there are some. Only NVIDIA's fp32 is sure to avoid them.
    plain = "matrix_fp32" if torch.version.hip else "fp32"
    products = {
        "matrix_fp64": (torch.float64, "highest"),
        plain: (torch.float32, "highest"),
        "matrix_fp16": (torch.float16, "highest"),
    }
    if torch.version.hip or torch.cuda.get_device_capability() >= (8, 0):
        products["matrix_bf16"] = (torch.bfloat16, "highest")
        if not torch.version.hip:
            products["matrix_tf32"] = (torch.float32, "high")
    before = torch.get_float32_matmul_precision()
    try:
        compute = {}
        for name, (dtype, mode) in products.items():
            torch.set_float32_matmul_precision(mode)
            compute[name] = _matmul_rate(torch, dtype, share)
        bandwidth = _bandwidth(torch, 2 * share)
    except RuntimeError as error:
        raise NoGpuError(f"the GPU could not be measured: {error}") from None
    finally:
        torch.set_float32_matmul_precision(before)
    return Ceilings({"dram": bandwidth}, compute, f"measured on {torch.cuda.get_device_name()}")


def _best_seconds(torch: Any, work: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < _ROUNDS or sum(times) < seconds:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # keeps the device busy, so that the timed launch does not wait for the host
        start.record()
        work()
        end.record()
        end.synchronize()
        times += [start.elapsed_time(end) / 1000] * 2
    return min(times)


def _matmul_rate(torch: Any, dtype: Any, seconds: float) -> float:
    # Zeros draw less power and run faster than any real data.
    a, b, out = (torch.randn(_MATRIX, _MATRIX, device="cuda").to(dtype) for _ in range(3))
    return 2 * _MATRIX**3 / _best_seconds(torch, lambda: torch.matmul(a, b.T, out=out), seconds)


def _bandwidth(torch: Any, seconds: float) -> float:
    size = min(_MAX_BYTES, int(torch.cuda.mem_get_info()[0]) // 4) // 4 * 4
    a, b = (torch.rand(size // 4, device="cuda") for _ in range(2))
    return max(
        2 * size / _best_seconds(torch, lambda: b.copy_(a), seconds / 3),
        3 * size / _best_seconds(torch, lambda: b.add_(a), seconds / 3),
        size / _best_seconds(torch, a.sum, seconds / 3),
    )
