"""`run --capture` saves a bad step, and `replay` tells whether it recurs."""

import json
import sys
import uuid
from pathlib import Path

import pytest

from tests.jobs.parts import line_of
from tests.rig.daemon_process import finitewatch
from tests.rig.job_cases import JOBS
from tests.rig.marks import thorough

SCRIPT = JOBS / "captured.py"


@pytest.fixture
def capture(forks, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("ONCE", str(tmp_path / "once"))

    def run(*arguments, script=SCRIPT, folder=tmp_path / "captures", **environ):
        job_id = f"../{uuid.uuid4().hex}"
        environ |= {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": job_id}
        environ |= {"FINITEWATCH_CAPTURE": str(folder), "ONCE": str(tmp_path / "once")}
        result = forks.run(script, *arguments, **environ)
        assert result.returncode == 0, result.stderr
        assert "is off" not in result.stderr
        return [each["origin"] for each in daemon.report(job_id)["incidents"]], result.stderr

    return run


def replay(folder, *arguments, script=SCRIPT, max_steps=0):
    options = "--format", "json", "--max-steps", str(max_steps)
    result = finitewatch("replay", folder, *options, "--", sys.executable, script, *arguments)
    assert result.returncode == 0, result.stderr
    assert "is off" not in result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("more", [[], thorough(["compiled"])], ids=str)
def test_an_fp16_overflow_in_a_second_micro_batch_is_reproduced(capture, tmp_path, more):
    [origin], _ = capture("train", "overflow", *more)
    assert Path(origin["capture"]).parent.parent == tmp_path / "captures"
    report = replay(origin["capture"], "train", "overflow", *more)
    found = report["origin"]
    assert (report["result"], found["step"], found["module"]) == ("reproduced", 3, "scale")
    assert (found["op"], found["file"], found["line"]) == ("aten.mul", *line_of("scale"))


def test_labels_that_no_module_was_given_are_captured_too(capture, tmp_path):
    capture("train", "label", LATE_READINGS="1")
    result = finitewatch(
        "replay", tmp_path / "captures", "--", sys.executable, SCRIPT, "train", "no"
    )
    file, line = line_of("label")
    assert result.stdout.splitlines() == [
        "reproduced: The step went wrong again, in the loss.",
        f"aten.log at {file}:{line} made 1 NaN of 16 float32 values",
    ]


@pytest.mark.parametrize(
    ("more", "result", "reason"),
    [([], "not_reproduced", "transient"), (["block"], "inconclusive", "other random numbers")],
)
def test_a_bit_flipped_once_is_not_reproduced_if_the_dropout_is_the_same(
    capture, more, result, reason
):
    job = "train", "flip", "dropout", *more
    [origin], _ = capture(*job)
    report = replay(origin["capture"], *job)
    assert (report["result"], report["origin"]) == (result, None)
    assert reason in report["reason"]


def test_a_batch_that_is_an_object_is_restored_and_a_harmless_nan_is_not_blamed(capture):
    [origin], _ = capture("objects", "list")
    found = replay(origin["capture"], "objects", "none")["origin"]
    assert (found["module"], found["file"], found["line"]) == ("pool", *line_of("pool"))


def test_a_batch_that_was_not_captured_whole_is_not_called_the_same(capture):
    [origin], _ = capture("objects", "array")
    report = replay(origin["capture"], "objects", "array")
    assert report["result"] == "inconclusive"
    assert "argument 0['extra'] (ndarray) was not captured" in report["reason"]


def test_an_operator_that_needs_the_compiler_is_replayed(capture):
    script = JOBS / "compiled_graphs.py"
    [origin], _ = capture("branch", "forward", script=script)
    found = replay(origin["capture"], "branch", "none", script=script)["origin"]
    assert (found["module"], found["op"]) == ("blocks.1.gate", "aten.exp")


@pytest.mark.thorough
def test_a_fault_of_the_optimizer_needs_the_steps_before_it(capture):
    [origin], _ = capture("train", "update")
    report = replay(origin["capture"], "train", "update")
    assert report["result"] == "inconclusive"
    assert "optimizer's state is not captured" in report["reason"]
    report = replay(origin["capture"], "train", "update", max_steps=3)
    assert (report["result"], report["origin"]["phase"]) == ("reproduced", "optimizer")


@pytest.mark.cpu_only
def test_a_sharded_step_is_replayed_on_all_its_ranks(capture):
    ranks = JOBS / "ranks.py"
    [origin], _ = capture("gated", "fsdp", "backward", script=ranks)
    found = replay(origin["capture"], "gated", "fsdp", "none", script=ranks)["origin"]
    assert (found["rank"], found["module"], found["op"]) == (1, "blocks.1.gate", "SqrtBackward0")


@pytest.mark.parametrize(
    "way", [pytest.param(each, marks=pytest.mark.gpu) for each in ("graph", "overhead")]
)
def test_a_step_inside_a_cuda_graph_is_captured(capture, way, monkeypatch):
    monkeypatch.setenv("JOB_DEVICE", "cuda")
    script = JOBS / "compiled.py"
    [origin], _ = capture("train", way, "backward", script=script, JOB_DEVICE="cuda")
    found = replay(origin["capture"], "train", way, "none", script=script)["origin"]
    assert (found["module"], found["op"]) == ("blocks.1.gate", "SqrtBackward0")


def test_a_full_folder_keeps_the_newest_steps(capture, tmp_path):
    origins, log = capture("skips", "2", "5", "8", FINITEWATCH_CAPTURE_LIMIT="190000")
    kept = sorted(path.name for path in (tmp_path / "captures").glob("*/*"))
    assert (len(origins), kept, "cannot save" in log) == (3, ["step-5", "step-8"], False)
    assert sum(path.stat().st_size for path in tmp_path.rglob("rank-*")) <= 190000


@pytest.mark.parametrize("cause", ["--capture-limit", "Not a directory"])
def test_a_full_or_unwritable_folder_gets_one_warning(capture, tmp_path, cause):
    (tmp_path / "file").touch()
    how = (
        {"folder": tmp_path / "file" / "in"}
        if "dir" in cause
        else {"FINITEWATCH_CAPTURE_LIMIT": "9"}
    )
    origins, log = capture("skips", "2", "5", **how)
    assert [(each["module"], each["capture"]) for each in origins] == [("scale", None)] * 2
    assert (log.count("cannot save"), cause in log) == (1, True)


def test_a_healthy_job_writes_nothing(capture, tmp_path):
    assert capture("skips")[0] == []
    assert not (tmp_path / "captures").exists()


def test_bad_input_to_replay_names_its_cause(capture, tmp_path):
    def error(folder, *command):
        result = finitewatch("replay", folder, "--", *command)
        assert (result.returncode, result.stdout) == (2, "")
        return result.stderr

    assert "holds no capture" in error(tmp_path, "true")
    [origin], _ = capture("skips", "2")
    assert "cannot run no-such-program" in error(origin["capture"], "no-such-program")
    other = finitewatch("replay", origin["capture"], "--", "false").stdout
    assert other.startswith("inconclusive: The command ended with exit code 1")
    Path(origin["capture"], "rank-0.json").write_text("{}")
    assert "cannot be read as a capture" in error(origin["capture"], "true")
