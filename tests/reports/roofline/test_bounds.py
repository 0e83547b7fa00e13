import re

import pytest

from tests.rig.commands import as_json, invoke
from tests.rig.files import written
from tests.rig.offline import Offline

ROOF = {"bandwidth": {"dram": 100, "l2": 400}, "compute": {"fp64": 50, "fp32": 1000}}
KEYS = ("bound", "no_bound", "nearest_roof", "roof_share", "seconds_saved")


def report_of(*batches, ceilings=ROOF):
    run = Offline()
    for batch in batches:
        run.send({"kernel": ["k"], "duration_ns": 1e9} | batch, ceilings=ceilings)
    return run.roofline()


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"flops_fp32": 10, "dram_bytes": 25}, ("memory", None, "dram", 0.25, 0.75)),
        ({"flops_fp32": 10, "dram_bytes": 25, "l2_bytes": 200}, ("memory", None, "l2", 0.5, 0.5)),
        ({"flops_fp32": 400, "dram_bytes": 25}, ("compute", None, "fp32", 0.4, 0.6)),
        (
            {"flops_fp32": 90, "flops_fp64": 20, "dram_bytes": 25},
            ("compute", None, "fp64", 0.4, 0.6),
        ),
        ({"flops_fp16": 400, "dram_bytes": 25}, ("compute", None, "fp32", 0.4, 0.6)),
        ({"flops_fp32": 10, "dram_bytes": 150}, ("memory", None, "dram", 1.5, 0)),
        ({"dram_bytes": 90}, ("memory", None, "dram", 0.9, 0.1)),
        ({"dram_bytes": 25}, (None, "no_flops", "dram", 0.25, None)),
        ({"flops_fp32": 0, "dram_bytes": 25}, (None, "integer", "dram", 0.25, None)),
        ({"flops_fp32": 400}, (None, "no_bytes", "fp32", 0.4, None)),
        ({}, (None, "no_bytes", None, None, None)),
        (
            {"flops_fp32": 1e-6, "dram_bytes": 2e-5, "duration_ns": 2000},
            (None, "too_short", "dram", 0.1, None),
        ),
        (
            {"flops_fp32": 10, "dram_bytes": 25, "duration_ns": float("nan")},
            (None, "no_time", None, None, None),
        ),
        # Without a precision, only a kernel beyond every ridge has a bound.
        ({"flops": 10, "dram_bytes": 25}, ("memory", None, "dram", 0.25, 0.75)),
        ({"flops": 100, "dram_bytes": 25}, (None, "no_roof", "dram", 0.25, None)),
        ({"flops": 400, "dram_bytes": 25}, ("compute", None, None, None, None)),
    ],
)
def test_the_roof_that_needs_most_time_bounds_a_kernel_if_that_is_certain(record, expected):
    report = report_of(record)
    assert tuple(map(report["kernels"][0].get, KEYS)) == pytest.approx(expected)
    assert report["summary"].endswith(".")


def test_kernels_rank_by_what_they_would_save_and_the_slowest_is_named_although_it_has_no_point():
    work = {"kernel": ["near", "far"], "duration_ns": [3e9, 2e9], "dram_bytes": [270, 20]}
    report = report_of(work | {"flops_fp32": 1}, {"kernel": ["all_reduce"], "duration_ns": 5e9})
    found = [(k["kernel"], k["rank"], k["time_share"]) for k in report["kernels"]]
    assert found == [("near", 2, 0.3), ("far", 1, 0.2), ("all_reduce", 3, 0.5)]
    assert report["summary"] == (
        "Look first at far: it takes 20% of the time, and it is memory-bound, at 10% of the DRAM "
        "roof. Reaching that roof would save 1.8 s, or 18% of all kernel time. Look also at "
        "all_reduce: it takes 50% of the time, but its bytes were not counted, so its bound is "
        "unknown."
    )


def test_mixbench_goes_from_memory_bound_to_compute_bound(captures, tmp_path):
    path = captures / "amd" / "mixbench_mi200"
    kernels = as_json("roofline", path)["kernels"]
    bounds = [(k["levels"]["dram"]["intensity"], k["bound"]) for k in kernels if k["mean_flops"]]
    assert {bound for intensity, bound in bounds if intensity < 10} == {"memory"}
    assert {bound for intensity, bound in bounds if intensity > 20} == {"compute"}
    assert sum(k["time_share"] for k in kernels) == pytest.approx(1)
    invoke("roofline", path, "-o", tmp_path / "r.html")
    assert len(re.findall("<tr>", (tmp_path / "r.html").read_text())) == 1 + len(kernels)


def test_the_table_fits_80_columns_and_has_the_answer_first(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = f"kernel,duration_ns,flops_fp32,dram_bytes\nonly_time,9e5,,\n{'k' * 99},1e6,1,1e6\n"
    lines = invoke(
        "roofline", written(tmp_path, {"x": text}), "--set", "gpu_model=T4"
    ).stdout.splitlines()
    assert lines[0].startswith("Look first at")
    assert max(map(len, lines)) <= 80
    assert "memory (DRAM)" in lines[-2]
    assert lines[-1].split()[:5] == ["only_time", "47%", "?", "no", "bytes"]
