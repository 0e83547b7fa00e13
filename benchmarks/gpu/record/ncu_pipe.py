"""Record when each line of ncu's CSV output reaches a pipe while the job is still running."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

BURSTS = 4
PAUSE_S = 1.0
ROWS_KEPT_AT_EACH_END = 3
# Name: kernels in a burst, further ncu options.
CASES: dict[str, tuple[int, tuple[str, ...]]] = {
    "few_wide": (1, ("--page", "raw")),
    "few_long": (1, ()),
    "launch_count_wide": (1, ("--page", "raw", "--launch-count", "2")),
    "many_long": (150, ()),
}


def launch_bursts(kernels: int) -> None:
    import torch

    values = torch.ones(1024).cuda()
    for burst in range(BURSTS):
        for _ in range(kernels):
            values.neg_()
        torch.cuda.synchronize()
        print(f"job: burst {burst} done", flush=True)
        time.sleep(PAUSE_S)
    print("job: exiting", flush=True)


def watch(kernels: int, options: tuple[str, ...]) -> dict[str, object]:
    ncu = ["ncu", "--clock-control", "none", "--csv", "--print-units", "base"]
    ncu += ["--metrics", "gpu__time_duration.sum", *options]
    started = time.monotonic()
    with subprocess.Popen(
        [*ncu, sys.executable, __file__, "--target", str(kernels)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, "LC_ALL": "C"},
    ) as process:
        assert process.stdout is not None
        lines = [(round(time.monotonic() - started, 4), line.rstrip()) for line in process.stdout]
    rows = [(at_s, text) for at_s, text in lines if text.startswith('"')]
    omitted = set(rows[ROWS_KEPT_AT_EACH_END:-ROWS_KEPT_AT_EACH_END])
    return {
        "command": " ".join(ncu),
        "kernels_launched": BURSTS * kernels,
        "exit_code": process.returncode,
        "csv_lines": len(rows),
        "csv_bytes": sum(len(text) + 1 for _, text in rows),
        "csv_lines_omitted": len(omitted),
        "lines": [{"at_s": line[0], "text": line[1]} for line in lines if line not in omitted],
    }


def record(out: Path) -> None:
    results = {}
    for name, (kernels, options) in CASES.items():
        results[name] = watch(kernels, options)
        (out / "ncu_pipe.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("out", type=Path, nargs="?")
    role.add_argument("--target", type=int, metavar="KERNELS", help="be the profiled process")
    args = parser.parse_args()
    if args.target is not None:
        launch_bursts(args.target)
    else:
        record(args.out)
