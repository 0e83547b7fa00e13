import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import finitewatch

EXAMPLE = Path(__file__).parents[2] / "examples" / "opencl_fill_normal.py"


@pytest.fixture(scope="module")
def queue():
    try:
        platforms = [each for each in cl.get_platforms() if "Portable" in each.name]
    except cl.Error:
        platforms = []
    if not platforms:
        pytest.skip("needs PoCL, the OpenCL driver for CPUs")
    context = cl.Context(platforms[0].get_devices()[:1])
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def test_the_example_s_two_infinities_and_its_kernel_s_time_reach_the_metrics(
    queue, daemon, monkeypatch
):
    monkeypatch.setenv("FINITEWATCH_ENDPOINT", daemon.endpoint)
    monkeypatch.setenv("PYOPENCL_CTX", "portable")
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=150)
    metrics = daemon.metrics()
    counts = metrics.by("tensor_invalid_values_total", "kind", job_id="opencl")
    assert counts == {"posinf": 1, "neginf": 1}
    seconds = metrics.total("kernel_seconds_total", job_id="opencl", kernel="fill_normal")
    assert seconds == pytest.approx(int(re.search(r"took (\d+) ns", printed)[1]) / 1e9)
    assert seconds > 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.int32])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[3:], np.s_[::3], np.s_[:0]], ids=str)
def test_the_census_on_the_device_is_that_on_the_host(queue, dtype, view):
    host = np.random.default_rng(0).integers(256, size=4_000_008, dtype=np.uint8).view(dtype)
    host[[1, 9]] = [np.inf, -np.inf] if dtype != np.int32 else 0
    assert finitewatch.census(cl.array.to_device(queue, host)[view]) == finitewatch.census(
        host[view]
    )


def test_a_block_is_timed_on_a_queue_that_keeps_times(queue, daemon):
    array = cl.array.zeros(queue, 1 << 20, np.float32)
    with finitewatch.Client(daemon.endpoint, job_id="queue") as client:
        with client.kernel("add", stream=queue):
            event = (array + 1).events[-1]
        with pytest.raises(ValueError, match="PROFILING_ENABLE"):
            client.kernel("add", stream=cl.CommandQueue(queue.context))
        assert client.flush(30)
    [kernel] = daemon.roofline("queue")["kernels"]
    assert kernel["time_source"] == "device"
    assert kernel["mean_seconds"] * 1e9 >= event.profile.end - event.profile.start - 1
