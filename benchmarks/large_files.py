"""The time and peak memory of `finitewatch roofline` for large files of each format.

Each file is made up, with 200 kernels whose launches take turns. The command's launches and times
are checked against what was written. Usage: large_files.py [--megabytes N ...] [--format NAME ...]
"""

import argparse
import json
import math
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

MEMORY_LIMIT_MB = 1000
KERNELS = [
    f"void at::native::elementwise_kernel<{index}, Functor<float>>(int, float*, float const*)"
    for index in range(200)
]
EPOCH_NS = 1_700_000_000_123_456_789


def nanoseconds(launch: int) -> int:
    return 1000 * (20 + launch % 200 + launch % 7)


def torch_trace(launch: int) -> str:
    at, link = 1_700_000_000_000_000 + 300 * launch, f'"External id":{launch + 1}'
    inputs = f'"Input type":["float","float"],"Input Dims":[[512,{64 + launch % 200}],[64,512]]'
    return (
        f'{{"ph":"X","cat":"cpu_op","name":"aten::matmul","pid":1,"tid":1,"ts":{at},"dur":40,'
        f'"args":{{"External id":{-launch - 1}}}}},\n'
        f'{{"ph":"X","cat":"cpu_op","name":"aten::mm","pid":1,"tid":1,"ts":{at + 2},"dur":30,'
        f'"args":{{{link},{inputs}}}}},\n'
        f'{{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel","pid":1,"tid":1,"ts":{at + 9},'
        f'"dur":5,"args":{{{link},"correlation":{launch}}}}},\n'
        f'{{"ph":"X","cat":"kernel","name":"{KERNELS[launch % 200]}","pid":0,"tid":7,"ts":{at},'
        f'"dur":{nanoseconds(launch) // 1000},"args":{{{link},"device":0,"grid":[64,1,1]}}}},\n'
    )


def rocprofv3(launch: int) -> str:
    start = EPOCH_NS + 300_001 * launch
    row = f'{launch + 1},"Agent 2",42,1048576,"{KERNELS[launch % 200]}",256,32'
    times = f"{start},{start + nanoseconds(launch)}\n"
    return "".join(
        f'{row},"{name}",{launch % 9973}.5,{times}' for name in ("FETCH_SIZE", "WRITE_SIZE")
    )


def rocprof_wide(launch: int) -> str:
    start, counters = EPOCH_NS + 300_001 * launch, f"{launch % 9973}.5,{launch % 997}"
    times = f"{start},{start + nanoseconds(launch)}"
    return f'{launch},"{KERNELS[launch % 200]}",2,1048576,{counters},{times}\n'


def ncu(launch: int) -> str:
    row = f'"{launch}","42","app","node","{KERNELS[launch % 200]}","1","7","9.0","Metrics"'
    return (
        f'{row},"dram__bytes.sum","Mbyte","{launch % 997}.25"\n'
        f'{row},"gpu__time_duration.sum","ns","{nanoseconds(launch):,}"\n'
    )


def nsys_trace(launch: int) -> str:
    return (
        f"{300_000 * launch},{nanoseconds(launch)},{launch},64,1,1,256,1,1,16,,,"
        f'NVIDIA H100 80GB HBM3 (0),1,7,"{KERNELS[launch % 200]}"\n'
    )


def plain(launch: int) -> str:
    return f'"{KERNELS[launch % 200]}",{nanoseconds(launch)},{launch % 9973},{launch % 997}\n'


def as_text(head: str, launch: Callable[[int], str], tail: str = "") -> Callable[[Path, int], int]:
    def write(path: Path, size: int) -> int:
        launches = 0
        with path.open("w") as file:
            written = file.write(head + "\n")
            while written < size:
                written += file.write("".join(map(launch, range(launches, launches + 1000))))
                launches += 1000
            file.write(tail)
        return launches

    return write


def nsys_database(path: Path, size: int) -> int:
    """With as many columns as the real table has."""
    others, launches = range(24), 0
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT)")
        database.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(KERNELS))
        table, columns = "CUPTI_ACTIVITY_KIND_KERNEL", ", ".join(f"other{i}" for i in others)
        database.execute(f'CREATE TABLE {table} (start, "end", demangledName, {columns})')
        insert = f"INSERT INTO {table} VALUES (?, ?, ?{', 40000' * len(others)})"
        while path.stat().st_size < size:
            starts = ((n, 300_000 * n) for n in range(launches, launches + 10_000))
            database.executemany(insert, ((at, at + nanoseconds(n), n % 200) for n, at in starts))
            database.commit()
            launches += 10_000
    return launches


FORMATS = {
    "pytorch": as_text('{"schemaVersion":1,"traceEvents":[', torch_trace, '{"ph":"i"}]}'),
    "rocprofv3": as_text(
        "Dispatch_Id,Agent_Id,Process_Id,Grid_Size,Kernel_Name,Workgroup_Size,VGPR_Count,"
        "Counter_Name,Counter_Value,Start_Timestamp,End_Timestamp",
        rocprofv3,
    ),
    "rocprof": as_text(
        "Index,KernelName,gpu-id,grd,FETCH_SIZE,WRITE_SIZE,BeginNs,EndNs", rocprof_wide
    ),
    "ncu": as_text(
        "ID,Process ID,Process Name,Host Name,Kernel Name,Context,Stream,CC,Section Name,"
        "Metric Name,Metric Unit,Metric Value",
        ncu,
    ),
    "nsys-csv": as_text(
        "Start (ns),Duration (ns),CorrId,GrdX,GrdY,GrdZ,BlkX,BlkY,BlkZ,Reg/Trd,Bytes (MB),"
        "SrcMemKd,Device,Ctx,Strm,Name",
        nsys_trace,
    ),
    "nsys-sqlite": nsys_database,
    "plain": as_text("kernel,duration_ns,flops,dram_bytes", plain),
}


def measure(path: Path, launches: int) -> tuple[float, float]:
    """Seconds on the clock, and peak memory in MB."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "finitewatch", "roofline", str(path), "--format", "json"]
        start = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status:
            sys.exit(f"failed: {' '.join(command)}")
        output.seek(0)
        kernels = json.load(output)["kernels"]
    total = sum(kernel["launches"] * kernel["mean_seconds"] for kernel in kernels)
    is_right = math.isclose(total, sum(map(nanoseconds, range(launches))) / 1e9, rel_tol=1e-9)
    if not is_right or sum(kernel["launches"] for kernel in kernels) != launches:
        sys.exit(f"wrong launches or times for {path.name}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS))
    options, missed = parser.parse_args(), False
    for name in options.format:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, name)
                launches = FORMATS[name](path, megabytes * 10**6)
                seconds, memory = measure(path, launches)
            is_over = memory >= MEMORY_LIMIT_MB
            missed |= is_over
            print(
                f"{name:<12} {megabytes:>5} MB {launches:>11,} launches {seconds:6.1f} s "
                f"{memory:5.0f} MB peak{'  MISSED' * is_over}",
                flush=True,
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
