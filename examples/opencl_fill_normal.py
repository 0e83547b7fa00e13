"""Catches a real fault: PyOpenCL's `fill_normal` now and then takes log(0), and returns Inf.

    finitewatch serve &
    python examples/opencl_fill_normal.py
    finitewatch explain opencl

With this seed, on PoCL with four threads, 2 of the 10 million values are infinite. Other devices
deal the random numbers out in another way, and may meet the fault with other seeds.
"""

import os
import sys

os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "4")

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.clrandom

import finitewatch

context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
samples = cl.array.empty(queue, (10_000, 1_000), np.float32)
generator = cl.clrandom.PhiloxGenerator(context, seed=393)

with finitewatch.Client(job_id="opencl", gpu_model=queue.device.name) as client:
    event = generator.fill_normal(samples, mu=1, sigma=1e-5)
    client.kernel_event("fill_normal", event, dram_bytes=samples.nbytes)
    client.observe("samples", samples, step=0)
    print(finitewatch.census(samples, first=5))
    print(f"fill_normal took {event.profile.end - event.profile.start} ns")
    if not client.flush():
        sys.exit("No daemon answered. Start one with `finitewatch serve`.")
