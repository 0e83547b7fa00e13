"""Record ncu's roofline counters, in both CSV shapes, for kernels whose work is known."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

TENSOR_SOURCES = ("bf16_dst_fp32", "fp16", "tf32_dst_fp32", "fp8", "fp64")
METRICS = (
    "gpu__time_duration.sum",
    "sm__cycles_elapsed.avg",
    "sm__cycles_elapsed.avg.per_second",
    "dram__bytes.sum",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "lts__t_bytes.sum",
    "l1tex__t_bytes.sum",
    "sm__inst_executed_pipe_tensor.sum",
    *(f"sm__ops_path_tensor_src_{source}.sum" for source in TENSOR_SOURCES),
    *(
        f"smsp__sass_thread_inst_executed_op_{precision}{op}_pred_on.sum"
        for precision in "dfh"
        for op in ("add", "mul", "fma")
    ),
)
MATMULS = (
    ("bf16", 4096, 4096, 4096),
    ("bf16", 1000, 1000, 1000),
    ("fp16", 2048, 2048, 2048),
    ("tf32", 2048, 2048, 2048),
    ("fp8", 2048, 2048, 2048),
    ("fp64", 2048, 2048, 2048),
    ("fp32", 2048, 2048, 2048),
)
ELEMENTS = 2**26


def launch_kernels(cases_path: Path) -> None:
    import torch

    dtypes = {
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
        "tf32": torch.float32,
        "fp8": torch.float8_e4m3fn,
        "fp64": torch.float64,
        "fp32": torch.float32,
    }
    cases: list[dict[str, object]] = []

    def measure(work: Callable[[], object], **case: object) -> None:
        work()
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            work()
            torch.cuda.synchronize()
        cases.append(case)

    torch.manual_seed(0)
    one = torch.ones((), device="cuda")
    for precision, m, n, k in MATMULS:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        a = torch.randn(m, k, device="cuda").to(dtypes[precision])
        b = torch.randn(n, k, device="cuda").to(dtypes[precision]).t()
        if precision == "fp8":
            work = partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
        else:
            work = partial(torch.mm, a, b)
        measure(work, op="matmul", precision=precision, m=m, n=n, k=k, flops=2 * m * n * k)
    for precision in ("fp32", "fp16"):
        x, y = torch.randn(2, ELEMENTS, device="cuda").to(dtypes[precision])
        measure(
            partial(torch.mul, x, y),
            op="mul",
            precision=precision,
            elements=ELEMENTS,
            flops=ELEMENTS,
            bytes=3 * x.nbytes,
        )
    cases_path.write_text(json.dumps(cases, indent=1) + "\n")


def record(out: Path) -> None:
    for shape, page in (("wide", "raw"), ("long", "details")):
        subprocess.run(
            [
                *("ncu", "--clock-control", "none", "--profile-from-start", "off"),
                *("--csv", "--page", page, "--print-units", "base"),
                *("--metrics", ",".join(METRICS), "--log-file", out / f"ncu_{shape}.csv"),
                *(sys.executable, __file__, out, "--target"),
            ],
            env={**os.environ, "LC_ALL": "C"},
            check=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--target", action="store_true", help="be the process that ncu profiles")
    args = parser.parse_args()
    if args.target:
        launch_kernels(args.out / "ncu_cases.json")
    else:
        record(args.out)
