import json
import math

import pytest

from tests.rig.offline import Offline

ROW = {"kernel": "k", "duration_ns": 1e9, "flops": 800.0, "dram_bytes": 100.0}
ROOF = {"bandwidth": {"dram": 1000}, "compute": {"fp64": 500, "fp32": 1000, "matrix_fp16": 4000}}


def only_kernel(*batches, **source):
    run = Offline()
    for batch in batches:
        run.send(batch, **source)
    report = run.roofline()
    json.dumps(report, allow_nan=False)
    (kernel,) = report["kernels"]
    return kernel


def test_each_quantity_has_its_own_mean_because_counter_sets_rotate():
    kernel = only_kernel(
        {"kernel": "k", "duration_ns": [1e9, 3e9], "flops": [600.0, math.nan]},
        {"kernel": "k", "duration_ns": [2e9, 2e9], "dram_bytes": [100, 300]},
    )
    assert (kernel["launches"], kernel["mean_seconds"], kernel["flop_rate"]) == (4, 2, 300)
    assert kernel["levels"]["dram"]["intensity"] == 3
    assert kernel["counts"]["flops"] == {
        "finite": 1,
        "nan": 1,
        "posinf": 0,
        "neginf": 0,
        "out_of_range": 0,
        "absent": 2,
    }


def test_precisions_counted_in_different_launches_add_up_and_missing_ones_are_named():
    kernel = only_kernel(
        {"kernel": "k", "SQ_INSTS_VALU_MFMA_MOPS_F16": [1, 3]},
        {"kernel": "k", "SQ_INSTS_VALU_MFMA_MOPS_F64": [10]},
    )
    assert kernel["mean_flops"] == 512 * 12
    assert (kernel["flops_source"], kernel["precision"]) == ("measured", "mixed")
    assert kernel["missing_precisions"] == ["fp64", "fp32", "fp16", "matrix_fp32", "matrix_bf16"]


def test_a_precision_that_was_only_ever_invalid_leaves_no_total():
    kernel = only_kernel(
        {"kernel": "k", "SQ_INSTS_VALU_MFMA_MOPS_F16": math.nan},
        {"kernel": "k", "SQ_INSTS_VALU_MFMA_MOPS_F64": 10},
    )
    assert kernel["mean_flops"] is None
    assert kernel["levels"]["dram"]["excluded"] == "invalid_flops"


@pytest.mark.parametrize(
    ("change", "excluded", "rate", "intensity"),
    [
        ({}, None, 800, 8),
        ({"duration_ns": 0}, "zero_duration", None, 8),
        ({"duration_ns": -5}, "invalid_duration", None, 8),
        ({"duration_ns": None}, "absent_duration", None, 8),
        ({"flops": 0}, "zero_flops", 0, 0),
        ({"flops": [1e308, 1e308]}, "invalid_flops", None, None),
        ({"dram_bytes": 0}, "zero_bytes", 800, None),
        ({"dram_bytes": math.inf, "flops": 0}, "invalid_bytes", 0, None),
        ({"dram_bytes": None}, "absent_bytes", 800, None),
        ({"dram_bytes": 1e-310}, "invalid_ratio", 800, None),
    ],
)
def test_a_point_that_cannot_be_drawn_says_why_and_invents_no_number(
    change, excluded, rate, intensity
):
    kernel = only_kernel(ROW | change, ceilings=ROOF)
    point = kernel["levels"]["dram"]
    assert (point["excluded"], kernel["flop_rate"], point["intensity"]) == (
        excluded,
        rate,
        intensity,
    )


@pytest.mark.parametrize(
    ("change", "roof", "above"),
    [
        ({"precision": "fp64"}, 500, True),
        ({"precision": "torch.float32"}, 1000, False),
        ({"precision": "FP16"}, 4000, False),
        ({"precision": "fp16", "dram_bytes": 1600}, 500, True),
        ({"precision": "posit"}, None, False),
    ],
)
def test_precision_chooses_the_roof_and_a_point_above_it_is_flagged_not_clamped(
    change, roof, above
):
    kernel = only_kernel(ROW | change, ceilings=ROOF)
    point = kernel["levels"]["dram"]
    assert (point["roof"], point["above_roof"], kernel["flop_rate"]) == (roof, above, 800)


def test_an_unknown_gpu_gets_no_roof():
    run = Offline()
    run.send(ROW, gpu_model="Mystery 9000")
    report = run.roofline()
    assert report["ceilings"] == {}
    assert report["kernels"][0]["levels"]["dram"]["above_roof"] is None


def test_a_point_reports_the_weakest_of_its_sources():
    stated = ROW | {"flops_source": "measured", "bytes_source": "measured", "time_source": "device"}
    kernel = only_kernel(stated, stated | {"flops_source": "estimated", "time_source": "host"})
    sources = [kernel[f"{what}_source"] for what in ("flops", "bytes", "time")]
    assert sources == ["estimated", "measured", "host"]
    assert only_kernel(ROW)["flops_source"] == "declared"


def test_the_window_moves_on_with_new_records_and_stays_when_they_stop():
    run = Offline(slice_seconds=10)
    for flops in (1, 2, 4):
        run.send(ROW | {"flops": flops})
        run.idle(10)
    run.idle(60)
    report = run.roofline()
    assert report["kernels"][0]["mean_flops"] == 3
    assert report["window"] == {
        "start": "2027-01-15T08:00:10.000Z",
        "end": "2027-01-15T08:00:20.000Z",
        "launches": 2,
        "unlisted_launches": 0,
    }
    assert run.metrics().total("kernel_flops_total") == 7


def test_kernels_past_the_cap_are_counted():
    run = Offline(max_kernels_per_job=2)
    run.send(ROW | {"kernel": list("abcda")})
    report = run.roofline()
    assert [(k["kernel"], k["launches"]) for k in report["kernels"]] == [("a", 2), ("b", 1)]
    assert report["window"]["unlisted_launches"] == 2
