"""A process that only runs a model, and lives on after a bad call."""

import subprocess
import sys

import pytest

from tests.rig.job_cases import JOBS
from tests.rig.marks import thorough
from tests.rig.waiting import eventually

LAYER = "net.blocks.1.root"
ORIGINS = {
    "layer": ("forward", LAYER, "rows 0, 1, 2, 3 (of 4)"),
    "model": ("forward", "", "row 2 (of 4)"),
    "input": ("input", None, "row 1 (of 4)"),
}


def only_incident(report):
    [incident] = report["incidents"]
    origin = incident["origin"]
    assert (origin["step_source"], origin["certain"]) == ("call", True), origin
    return incident["severity"], *(origin[k] for k in ("step", "phase", "module", "batch_rows"))


@pytest.mark.parametrize("fault", ORIGINS)
@pytest.mark.parametrize(
    ("mode", "call", "environ"),
    [
        *((mode, 12, {}) for mode in ("no_grad", "inference", "grad")),
        ("no_grad", 0, {}),
        pytest.param("no_grad", 12, {"LATE_READINGS": "1"}, marks=pytest.mark.cpu_only),
    ],
)
def test_a_bad_call_is_a_warning_with_its_layer_and_rows(watch, mode, call, environ, fault):
    report, _ = watch("serves", mode, fault, call, script="serving.py", **environ)
    assert only_incident(report) == ("warning", call, *ORIGINS[fault])


@pytest.mark.parametrize(("calls", "severity"), [(9, "warning"), (10, "critical")])
def test_ten_bad_calls_are_a_burst(watch, calls, severity):
    report, _ = watch("serves", "no_grad", "input", *range(5, 5 + calls), script="serving.py")
    assert only_incident(report)[:3] == (severity, 5, "input")


@pytest.mark.parametrize("mode", ["no_grad", "inference"])
@pytest.mark.parametrize(("fault", "module"), [("branch", "2.branch"), ("block", "2")])
def test_a_residual_that_is_added_in_place_hides_no_origin(watch, mode, fault, module):
    report, _ = watch("adds_in_place", mode, fault, script="serving.py")
    assert only_incident(report)[:4] == ("warning", 5, "forward", module)


@pytest.mark.parametrize("mode", ["no_grad", "inference"])
def test_an_overwritten_tensor_too_large_to_clone_makes_the_origin_uncertain(watch, mode):
    report, _ = watch("adds_in_place", mode, "branch", 20_000, script="serving.py")
    origin = report["incidents"][0]["origin"]
    assert (origin["step"], origin["certain"]) == (5, False)


def test_a_buffer_with_unwritten_slots_is_a_cache_and_no_bad_weight(watch):
    origin = watch("reads_past_its_cache", script="serving.py")[0]["incidents"][0]["origin"]
    assert (origin["step"], origin["cause"], origin["parameter"]) == (5, "unwritten_cache", "cache")


def test_a_server_that_dies_of_a_bad_call_pages(watch):
    report, _ = watch("dies", script="serving.py")
    assert only_incident(report)[:4] == ("critical", 6, "forward", LAYER)
    assert report["incidents"][0]["evidence"] == ["job_died"]


def test_calls_on_several_threads_are_all_watched(watch):
    report, _ = watch("on_threads", script="serving.py")
    assert only_incident(report)[2:] == ORIGINS["input"]
    assert report["training"] is None


def test_a_model_that_is_given_another_s_nan_adds_no_bad_call(watch):
    report, _ = watch("chained", script="serving.py")
    assert only_incident(report)[:4] == ("warning", 3, "forward", "blocks.0.root")


def test_a_returned_cache_with_unwritten_slots_is_harmless(watch):
    assert watch("returns_its_cache", script="serving.py")[0]["incidents"] == []


@pytest.mark.parametrize(
    ("how", "cache"),
    [("no_grad", "dynamic"), thorough("inference", "static"), thorough("compiled", "static")],
)
def test_generation_with_a_kv_cache_names_the_call_the_layer_and_the_row(watch, how, cache):
    report, _ = watch("generates", how, cache, script="serving.py")
    layer = "model.layers.1.mlp.act_fn"
    assert only_incident(report) == ("warning", 5, "forward", layer, "row 1 (of 3)")


@pytest.mark.torch
@pytest.mark.cpu_only
def test_the_incident_opens_while_the_server_is_idle(daemon):
    run = [sys.executable, "-m", "finitewatch", "run", "--to", daemon.endpoint, "--job-id", "idle"]
    command = [*run, sys.executable, JOBS / "serving.py", "waits_after_a_bad_call"]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        eventually(lambda: daemon.jobs().get("idle", {}).get("incidents"), 120)
        assert daemon.report("idle")["incidents"][0]["state"] == "open"
