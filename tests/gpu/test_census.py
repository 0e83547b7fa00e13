import math
import time

import pytest
import torch

import finitewatch
from finitewatch import census, nan_to_num
from finitewatch.agent.census.readings import Readings
from tests.agent.census.kernel_checks import check_conditional_kernels, check_kernels
from tests.rig.tensors import SMALL, WIDE, counts_of, expected_counts, random_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", SMALL + WIDE, ids=str)
def test_the_kernels_agree_with_pytorch(dtype):
    check_kernels("cuda:0", dtype)
    tensor = random_bits(dtype).cuda()
    assert counts_of(census(tensor, first=1)) == expected_counts(tensor)
    assert census(nan_to_num(tensor, 1.0)).invalid == 0


def test_flags_decide_what_is_counted_and_copied():
    check_conditional_kernels("cuda:0")


def test_more_elements_than_32_bits_can_count():
    tensor = torch.full((2**32 + 5,), math.nan, dtype=torch.float16, device="cuda")
    tensor[-1] = -3
    assert counts_of(census(tensor)) == (2**32 + 4, 0, 0, 2**32 + 5, 3)


def test_readings_wait_for_nothing_and_follow_their_stream():
    readings, side = Readings(), torch.cuda.Stream()
    tensors = [torch.ones(1000, device="cuda") for _ in range(3000)]
    for is_warm in (False, True, True):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error" if is_warm else "default")
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            tensors[0].fill_(math.inf)
            taken = [readings.take(tensors[0]), *readings.take_many(tensors)]
            tensors[0].fill_(1)
        readings.seal()
        torch.cuda.set_sync_debug_mode("default")
        assert not (is_warm and readings.poll())
        while not readings.poll():
            time.sleep(0.01)
        assert [r.counts for r in taken] == [(0, 1000, 0, 0)] * 2 + [(0, 0, 0, 1)] * 2999


def test_observing_and_watching_never_make_the_host_wait(serve):
    daemon, x = serve(), torch.randn(1 << 20, device="cuda")
    x[5], x[7] = float("nan"), float("-inf")
    readings = Readings()
    with finitewatch.Client(daemon.endpoint, job_id="gpu") as client:
        client.observe("warm", x[8:])
        readings.take_many([x])
        assert client.flush(30)
        torch.cuda._sleep(2_000_000_000)  # about a second
        client.observe("x", x, step=3)
        readings.take_many([x])
        readings.seal()
        assert not readings.poll()
        assert not torch.cuda.current_stream().query()
        assert client.flush(30)
    origin = daemon.report("gpu")["incidents"][0]["origin"]
    assert (origin["module"], origin["step"], origin["nan"], origin["neginf"]) == ("x", 3, 1, 1)
    assert origin["gpu_uuid"]
