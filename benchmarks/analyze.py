"""The cost of `finitewatch analyze` with all gfx90a panels, as a whole command.

The capture is a real one's dispatches, repeated with every counter scaled at random, and with its
per-pass files. Usage: analyze.py CAPTURES [--dispatches N] [--runs N] [--no-large]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

KERNELS = 50
ROWS_AT_ONCE = 10_000


def write_workload(real: Path, folder: Path, dispatches: int) -> int:
    """Returns its size in bytes."""
    folder.mkdir()
    (folder / "sysinfo.csv").write_bytes((real / "sysinfo.csv").read_bytes())
    for path in [real / "pmc_perf.csv", *real.glob("SQ_*.csv")]:
        frame, random = pl.read_csv(path, infer_schema_length=None), np.random.default_rng(0)
        counters = [name for name in frame.columns if name.split("_")[0].isupper()]
        counters = [
            name for name in counters if name not in ("GPU_ID", "SGPR", "LDS_Per_Workgroup")
        ]
        with (folder / path.name).open("wb") as file:
            for start in range(0, dispatches, ROWS_AT_ONCE):
                ids = np.arange(start, min(start + ROWS_AT_ONCE, dispatches))
                scale = pl.Series(random.uniform(0.9, 1.1, len(ids)))
                frame[ids % frame.height].with_columns(
                    *((pl.col(n) * scale).round().cast(frame[n].dtype) for n in counters),
                    Dispatch_ID=ids,
                    Kernel_Name=frame["Kernel_Name"][ids % KERNELS],
                ).write_csv(file, include_header=not start)
    return sum(path.stat().st_size for path in folder.iterdir())


def measure(*arguments: object) -> tuple[float, float, bytes]:
    """CPU-seconds, peak memory in MB, and the output."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "finitewatch", "analyze", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {' '.join(command)}")
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output.read()


def report(title: str, runs: int, *arguments: object) -> tuple[float, bytes]:
    seconds, memory, outputs = zip(*(measure(*arguments) for _ in range(runs)), strict=True)
    median = statistics.median(seconds)
    spread = f"({min(seconds):.1f} to {max(seconds):.1f})"
    print(f"{title:<36}{median:5.1f} CPU-s {spread:<16}{max(memory):6.0f} MB", flush=True)
    return median, outputs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captures", type=Path, help="holds amd/mixbench_mi200 and amd/panels")
    parser.add_argument("--dispatches", type=int, default=30_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--no-large", action="store_true")
    parser.add_argument("--write", type=Path, help="only write the capture, to this folder")
    options = parser.parse_args()
    real = options.captures / "amd" / "mixbench_mi200"
    if options.write:
        print(write_workload(real, options.write, options.dispatches))
        return
    pack = ("--pack", options.captures / "amd" / "panels" / "gfx90a")
    with tempfile.TemporaryDirectory() as temporary:

        def written(name: str, dispatches: int) -> tuple[Path, int]:
            # In another process, because a child's peak memory starts at its parent's.
            folder = Path(temporary, name)
            flags = [f"--dispatches={dispatches}", f"--write={folder}"]
            size = subprocess.check_output([sys.executable, __file__, options.captures, *flags])
            print(f"{dispatches:,} dispatches, {int(size) / 1e6:,.0f} MB")
            return folder, int(size)

        small, size = written("small", options.dispatches)
        base, output = report("  all, as JSON", options.runs, small, *pack, "--format=json")
        assert json.loads(output)["launches"] == options.dispatches
        report("  all, as tables", options.runs, small, *pack)
        for form in ("json", "table"):
            title = f"  {KERNELS} kernels, as {form}"
            report(title, options.runs, small, *pack, "--by=kernel", f"--format={form}")
        if not options.no_large:
            large, large_size = written("large", 10 * options.dispatches)
            seconds, _ = report("  all, as JSON", 1, large, *pack, "--format=json")
            print(f"{large_size / size:.1f}x the bytes took {seconds / base:.1f}x the time")


if __name__ == "__main__":
    main()
