"""Real training loops, a real daemon, and the fault that each loop is known to have."""

import signal
import subprocess
import sys

import pytest

from tests.jobs.parts import line_of
from tests.rig.job_cases import HEALTHY, JOBS, LOOPS, RANKS, check
from tests.rig.marks import sampled, thorough_if_named
from tests.rig.waiting import eventually


@pytest.mark.parametrize("case", LOOPS, ids=str)
def test_the_origin_is_found_and_no_loss_changes(watch, case):
    assert check(watch(*case.arguments)[0], case)["line"] is None


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", sampled(LOOPS, 4), ids=str)
def test_the_origin_is_the_same_when_counts_come_late_as_a_gpu_s_do(watch, case):
    check(watch(*case.arguments, LATE_READINGS="1")[0], case)


@pytest.mark.parametrize("case", [case for case in LOOPS if case.marker], ids=str)
def test_deep_names_the_line(watch, case):
    origin = check(watch(*case.arguments, FINITEWATCH_DEEP="0-")[0], case)
    assert (origin["file"], origin["line"]) == line_of(case.marker)


@pytest.mark.parametrize(("steps", "op"), [("3", "aten.sqrt"), ("0-1", None), ("5-", None)])
def test_deep_keeps_to_its_steps(watch, steps, op):
    report, _ = watch("fault", "forward", FINITEWATCH_DEEP=steps)
    assert report["incidents"][0]["origin"]["op"] == op


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "case",
    thorough_if_named(
        RANKS,
        "gated fsdp+block forward",
        "gated tensor+block forward",
        "gated fsdp+block backward",
        "gated fsdp+model forward",
    ),
    ids=str,
)
def test_the_guilty_rank_is_named_and_the_others_only_received_it(watch, case):
    report, _ = watch(*case.arguments, script="ranks.py")
    check(report, case)
    others = report["incidents"][0]["other_ranks"]
    assert others
    assert all(other["received"] for other in others)


@pytest.mark.parametrize("deep", ["", "0-"])
@pytest.mark.parametrize("command", HEALTHY)
def test_a_healthy_job_has_no_incident(watch, command, deep):
    report, _ = watch(*command.split(","), FINITEWATCH_DEEP=deep)
    assert report["incidents"] == []
    assert report["training"]["step"] >= 3


def test_steady_missing_values_are_counted_and_not_blamed_for_a_later_fault(watch):
    report, _ = watch("missing_values", THEN_FAIL="1")
    assert report["incidents"][0]["origin"]["module"] == "blocks.0.root"
    assert {"phase": "input", "kind": "nan", "count": 8} in report["tensor_invalid_values"]


@pytest.mark.cpu_only
def test_inference_is_counted_and_profiled_one_call_at_a_time(watch, daemon):
    report, result = watch("infers")
    [origin] = (each["origin"] for each in report["incidents"])
    assert (result.returncode, origin["step"], origin["phase"]) == (0, 7, "input")
    assert {"phase": "input", "kind": "nan", "count": 1} in report["tensor_invalid_values"]
    assert daemon.jobs()[report["job_id"]]["records"]


def test_each_model_of_a_sweep_has_its_own_incident(watch):
    assert sorted(each["origin"]["step"] for each in watch("sweep")[0]["incidents"]) == [2, 15]


def test_a_second_loop_on_another_thread_is_reported_as_a_blind_spot(watch):
    report, _ = watch("two_threads")
    assert report["incidents"] == []
    assert "other threads" in report["training"]["blind_spots"][0]


def test_each_skipped_batch_counts_as_a_step(watch):
    report, _ = watch("skips_bad_batches", "2", "6")
    assert sorted(each["origin"]["step"] for each in report["incidents"]) == [2, 6]
    assert report["training"]["step"] == 9


def test_headroom_warns_before_an_overflow(watch, daemon):
    report, _ = watch("grows")
    headroom = report["headroom"]
    assert (headroom["module"], headroom["dtype"], headroom["is_low"]) == ("1", "float16", True)
    assert headroom["ratio"] == pytest.approx(65504 / 32768)
    exported = daemon.metrics().total("headroom_ratio", job_id=report["job_id"])
    assert exported == headroom["ratio"]


def test_watch_does_the_same_from_code(forks, daemon):
    result = forks.run(
        JOBS / "loops.py", "watches_itself", watched=False, FINITEWATCH_ENDPOINT=daemon.endpoint
    )
    assert (result.returncode, "finitewatch" in result.stderr) == (0, False)
    origin = daemon.report("from code")["incidents"][0]["origin"]
    assert (origin["step"], origin["module"], origin["op"]) == (3, "blocks.1.root", "aten.sqrt")


@pytest.mark.parametrize(
    ("how", "code"),
    [
        *((how, -signal.SIGTERM) for how in ("plain", "stuck", "resends")),
        *((how, 0) for how in ("own handler", "exits at once")),
    ],
)
def test_sigterm_ends_the_job_as_before_and_what_was_pending_arrives(watch, how, code):
    report, result = watch("terminated", how)
    assert (result.returncode, report["state"]) == (code, "ended")
    assert {"phase": "input", "kind": "nan", "count": 1} in report["tensor_invalid_values"]


def test_a_fault_of_ours_turns_watching_off_and_the_job_goes_on(watch):
    report, result = watch("watcher_breaks")
    assert result.returncode == 0
    assert result.stderr.count("watching is off") == 1
    assert "watching is off" in report["training"]["blind_spots"][0]


def test_a_running_job_has_a_roofline_with_2mnk_flops(daemon, tmp_path):
    command = [sys.executable, JOBS / "loops.py", "multiplies", tmp_path / "stop"]
    run = [sys.executable, "-m", "finitewatch", "run", "--to", daemon.endpoint, "--job-id", "live"]
    with subprocess.Popen([*run, *command], stdout=subprocess.DEVNULL) as job:
        try:
            eventually(lambda: daemon.jobs().get("live", {}).get("records"), 120)
            eventually(lambda: daemon.roofline("live")["coverage"]["profiled_share"])
            roofline = daemon.roofline("live")
            assert daemon.jobs()["live"]["state"] == "running"
        finally:
            (tmp_path / "stop").touch()
    assert job.returncode == 0
    kernels = {kernel["kernel"]: kernel for kernel in roofline["kernels"]}
    assert {name: each["mean_flops"] for name, each in kernels.items() if "mm [" in name} == {
        "aten::addmm [48x96, 96x160] fp32": 2 * 48 * 96 * 160,
        "aten::addmm [48x160, 160x32] fp32": 2 * 48 * 160 * 32,
        "aten::mm [48x32, 32x160] fp32": 2 * 48 * 160 * 32,
        "aten::mm [32x48, 48x160] fp32": 2 * 48 * 160 * 32,
        "aten::mm [160x48, 48x96] fp32": 2 * 48 * 96 * 160,
    }
    assert kernels["aten::gelu fp32"]["flops_source"] == "estimated"
    assert None in {each["mean_flops"] for each in kernels.values()}
    assert not [name for name in kernels if "aminmax" in name or "finitewatch" in name]
    assert 0 < roofline["coverage"]["drawn_share"] < 1
    assert 0 < roofline["coverage"]["profiled_share"] < 1


def test_the_job_s_own_profiler_loses_no_event(watch):
    report, result = watch("profiles_itself")
    assert result.stdout.endswith("\n20\n")
    assert "profiler of its own" in report["training"]["blind_spots"][0]
