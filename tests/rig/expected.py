"""Compares a roofline with what the vendors' tools give for a shared capture."""

import math
from collections import defaultdict

import pytest

from tests.rig.commands import read_csv

LEVELS = {"hbm": "dram", "l2": "l2", "l1": "l1", "lds": "lds"}
MATRIX = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "f64": "fp64", "f8": "fp8", "f6f4": "fp4"}


def near(wanted, tolerance):
    return {key: each and pytest.approx(each, rel=tolerance, abs=0) for key, each in wanted.items()}


def _kernel(kernel, requests):
    flops = kernel["flops_by_precision"]
    points = {theirs: kernel["levels"].get(ours, {}) for theirs, ours in LEVELS.items()}
    return {
        "calls": kernel["launches"],
        "mean_duration": kernel["mean_seconds"] * 1e9,
        "valu_flops": flops["fp16"] + flops["fp32"] + flops["fp64"],
        "total_flops": kernel["mean_flops"],
        "gflops": kernel["flop_rate"] and kernel["flop_rate"] / 1e9,
        **{f"mfma_flops_{theirs}": flops.get(f"matrix_{ours}") for theirs, ours in MATRIX.items()},
        **{f"{level}_bytes": point.get("mean_bytes") for level, point in points.items()},
        **{f"ai_{level}": point.get("intensity") for level, point in points.items()},
        **{name: requests.get((kernel["kernel"], name)) for name in ("l1_requests", "l2_requests")},
    }


def _ceilings(ceilings, precision):
    units = [precision, f"matrix_{precision}"]
    return {
        "valu_peak": ceilings["compute"][units[0]] / 1e9,
        "mfma_peak": ceilings["compute"][units[1]] / 1e9,
        **{f"{theirs}_bw": ceilings["bandwidth"][ours] / 1e9 for theirs, ours in LEVELS.items()},
        **{
            f"{theirs}_ridge": max(ceilings["ridges"][unit][ours] for unit in units)
            for theirs, ours in LEVELS.items()
        },
    }


def check_amd_roofline(folder, report_for, requests):
    """`report_for` takes a device's number, and gives None for one that it cannot choose."""
    expected = defaultdict(dict)
    for row in read_csv(folder / "expected_roofline.csv"):
        value = float(row["value"])
        expected[row["scope"]][row["quantity"]] = value if math.isfinite(value) else None
    kernels = {kernel["kernel"]: kernel for kernel in report_for("0")["kernels"]}
    names = {row["kernel"]: row["name"] for row in read_csv(folder / "kernels.csv")}
    assert kernels.keys() == set(names.values())
    for scope, wanted in expected.items():
        what, number, *precision = scope.split(":")
        if what == "kernel":
            found = _kernel(kernels[names[number]], requests)
        elif report := report_for(number):
            found = _ceilings(report["ceilings"], precision[0].lower())
        else:
            continue
        assert {key: found[key] for key in wanted} == near(wanted, 1e-9)
