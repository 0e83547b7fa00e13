"""`census` beside the memory's read bandwidth, and `nan_to_num` beside NumPy and PyTorch.

One thread each. A figure is the best of several runs that take turns. Read bandwidth is the faster
of NumPy's and PyTorch's reductions over the same bytes as integers.
"""

import itertools
import math
import statistics
import time
from functools import partial

import numpy as np
import torch

import finitewatch

ELEMENTS = 64 << 20


def best(works, repeats=7, prepare=lambda: None):
    times = [math.inf] * len(works)
    for _ in range(repeats):
        for index, work in enumerate(works):
            prepare()
            started = time.perf_counter()
            work()
            times[index] = min(times[index], time.perf_counter() - started)
    return times


def census():
    print("census of 64M clean elements    GB/s    read   of read")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = torch.randn(ELEMENTS).to(dtype)
        words = x.view(torch.int32)
        reads = [words.numpy().max, words.max, x.view(torch.float32).sum]
        ours, *others = best([partial(finitewatch.census, x), *reads])
        rate, read = x.nbytes / ours / 1e9, x.nbytes / min(others) / 1e9
        print(f"{dtype!s:28}{rate:8.1f}{read:8.1f}{rate / read:10.0%}")


def spoiled(shape, dtype, share):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, dtype)
    places = random.integers(x.size, size=int(x.size * share))
    x.flat[places] = random.choice([np.nan, np.inf, -np.inf], len(places))
    return x


def contenders(x, inplace, keep):
    fills = {"posinf": math.inf, "neginf": -math.inf} if keep else {}
    tensor = torch.from_numpy(x)
    return [
        partial(finitewatch.nan_to_num, x, inplace=inplace, **fills),
        partial(np.nan_to_num, x, copy=not inplace, **fills),
        partial(tensor.nan_to_num_ if inplace else tensor.nan_to_num, **fills),
    ]


def large():
    print("\nnan_to_num of 64M elements        ms   NumPy PyTorch  NumPy/ours")
    for dtype, share, inplace in itertools.product(
        (np.float32, np.float64), (0, 0.01), (False, True)
    ):
        source = spoiled(ELEMENTS, dtype, share)
        x = source.copy()
        ours, numpy, pytorch = best(contenders(x, inplace, False), 5, partial(np.copyto, x, source))
        name = f"{dtype.__name__} {share:.0%} bad {'in place' if inplace else 'copy'}"
        print(
            f"{name:28}{ours * 1e3:8.0f}{numpy * 1e3:8.0f}{pytorch * 1e3:8.0f}{numpy / ours:11.1f}x"
        )


def small():
    print("\n16-128 x 32-96, 1% bad, mean      us   NumPy PyTorch")
    shapes = list(itertools.product((16, 32, 64, 128), (32, 64, 96)))
    for dtype, inplace, keep in itertools.product((np.float32, np.float64), *[(False, True)] * 2):
        rows = []
        for shape in shapes:
            source = spoiled(shape, dtype, 0.01)
            x = source.copy()
            rows.append(best(contenders(x, inplace, keep), 200, partial(np.copyto, x, source)))
        name = f"{dtype.__name__} {'in place' if inplace else 'copy'}{', Inf kept' * keep}"
        print(
            f"{name:28}"
            + "".join(f"{statistics.mean(t) * 1e6:8.1f}" for t in zip(*rows, strict=True))
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    census()
    large()
    small()
