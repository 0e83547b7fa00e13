"""Scripts that know nothing of finitewatch, against their known faults."""

import json
import sys
from pathlib import Path

import pytest

from tests.rig.daemon_process import finitewatch

TRUTH = Path(__file__).parents[3] / "shared" / "training" / "truth.json"
SCRIPTS = json.loads(TRUTH.read_text())["scripts"] if TRUTH.exists() else {"missing": None}


def check(report, truth):
    if truth["healthy"]:
        assert report["incidents"] == []
        assert report["training"]["step"] == truth["steps"] - 1
        assert report["training"]["skipped_steps"] == len(truth.get("skipped_steps", ()))
        assert report["tensor_invalid_values"]
        return None
    [incident] = report["incidents"]
    origin = incident["origin"]
    assert incident["severity"] == {"page": "critical", "warn": "warning"}[truth["action"]]
    for key in ("step", "rank", "phase", "module"):
        assert origin[key] == truth[key], key
    assert (origin["certain"], incident["last_clean_step"]) == (True, truth["step"] - 1)
    assert incident["first_invalid_loss_step"] == truth["first_nonfinite_loss_step"]
    assert incident["first_damage"]["step"] == truth["parameters_corrupt_after_step"]
    return origin


def lines(result):
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.split("\n"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_gets_its_verdict_and_prints_the_same_losses(training, daemon, forks, name):
    if "ddp" in name:
        options = "--to", daemon.endpoint, "--job-id", name
        result = finitewatch("run", *options, "--", sys.executable, training / name)
        said = f"finitewatch: job {name} reports to the daemon at {daemon.endpoint}\n"
    else:  # a fork starts several times as fast
        environ = {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": name}
        result, said = forks.run(training / name, **environ), ""
    assert result.stderr == said
    assert lines(result) == lines(forks.plain(training / name))
    check(daemon.report(name), SCRIPTS[name])


@pytest.mark.parametrize("name", [name for name in SCRIPTS if "ddp" not in name])
def test_deep_names_the_operator_the_line_and_the_counts(training, daemon, forks, name):
    environ = {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": f"deep {name}"}
    result = forks.run(training / name, FINITEWATCH_DEEP="0-", **environ)
    assert lines(result) == lines(forks.plain(training / name))
    truth = SCRIPTS[name]
    if origin := check(daemon.report(f"deep {name}"), truth):
        assert (origin["op"], origin["line"]) == (truth["op"], truth["line"])
        assert origin["file"] == str(training / name)
        assert {key: origin[key] for key in truth["counts"]} == truth["counts"]


@pytest.mark.torch
@pytest.mark.thorough
def test_deep_reaches_spawned_ranks_and_gives_a_bad_input_no_line(training, daemon):
    name = "ddp_one_bad_rank.py"
    options = ["--to", daemon.endpoint, "--job-id", "spawned", "--deep"]
    assert finitewatch("run", *options, "--", sys.executable, training / name).returncode == 0
    explained = finitewatch("explain", "spawned", "--url", daemon.url, "--format", "json")
    origin = check(json.loads(explained.stdout), SCRIPTS[name])
    assert (origin["op"], origin["file"], origin["line"]) == (None, None, None)
    assert {key: origin[key] for key in SCRIPTS[name]["counts"]} == SCRIPTS[name]["counts"]
