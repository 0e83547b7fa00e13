import math

import pytest

from tests.rig.offline import Offline

CEILINGS = {"bandwidth": {"dram": 1e12, "l2": 4e12}, "compute": {"fp32": 2e13, "fp64": 1e13}}


def test_a_silent_rank_is_named_until_it_sends_again():
    run = Offline(silent_after_seconds=20)
    for rank in (2, 1, 0):
        run.say("hello", node=f"n{rank}", rank=rank)
        run.idle(1)
    for _ in range(3):
        run.say("heartbeat", node="n0", rank=0)
        run.idle(10)
    assert run.metrics().by("silent_senders", "node", "rank") == {("n2", "2"): 2}
    run.say("heartbeat", node="n2", rank=2)
    run.idle(1)
    assert run.metrics().by("silent_senders", "node", "rank") == {("n1", "1"): 1}
    run.say("goodbye", node="n1", rank=1)
    assert run.metrics().matching("silent_senders") == []


def test_healthy_jobs_go_without_a_series_before_those_with_an_incident():
    run = Offline(max_series=400)
    for number in range(30):
        run.send({"kernel": "k", "x": [math.nan if number == 4 else 1.0] * 10}, f"job{number}")
    found = run.metrics().by("job_info", "job_id", "severity")
    assert (len(found), ("job4", "critical") in found) == (12, True)


def test_a_point_is_the_rooflines_own_though_counters_rotate():
    run = Offline()
    for job_id, flops in (("job", 8e6), ("another", 1e6)):
        launches = {
            "kernel": ["gemm", "gemm", "gemm", "copy"],
            "precision": "fp32",
            "duration_ns": 1000,
            "flops": [flops, None, math.nan, 0],
            "dram_bytes": [None, 1e5, 3e5, 1e5],
        }
        run.send(launches, job_id, ceilings=CEILINGS)
    scraped = run.metrics()
    rates = scraped.by("roofline_flops_per_second", "job_id", "kernel")
    assert rates == pytest.approx({("job", "gemm"): 8e12, ("another", "gemm"): 1e12})
    assert scraped.by("roofline_flops_per_byte", "level", job_id="job") == {"dram": 40}
    assert scraped.by("roof_bytes_per_second", "level", job_id="job") == {"dram": 1e12}
    assert scraped.by("roof_flops_per_second", "precision", job_id="job") == {"fp32": 2e13}
