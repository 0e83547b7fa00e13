"""What the client costs a job."""

import statistics
import subprocess
import sys
import time

import finitewatch
from benchmarks.scale.daemon import serving, total
from benchmarks.scale.load import KERNELS, check

_LAUNCHES, _REPEATS = 200_000, 5
_IMPORT = """
import time
started = time.perf_counter()
from finitewatch import Client
print(time.perf_counter() - started)
"""


def kernel_seconds() -> float:
    """The CPU of all the job's threads for each record, until it is acknowledged."""
    names = [f"void kernel_{n % KERNELS}<float, 128>" for n in range(_LAUNCHES)]
    times = []
    with serving() as daemon, finitewatch.Client(daemon.endpoint, job_id="timed") as client:
        for _ in range(_REPEATS):
            started = time.process_time()
            for size, name in enumerate(names):
                with client.kernel(name, flops=size, dram_bytes=size):
                    pass
            check("flushed", client.flush(60), True)
            times.append((time.process_time() - started) / _LAUNCHES)
        daemon.catch_up()
        check("launches", total(daemon.scrape(), "kernel_records_total"), _LAUNCHES * _REPEATS)
    return statistics.median(times)


def import_seconds() -> float:
    command = [sys.executable, "-c", _IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(_REPEATS))
