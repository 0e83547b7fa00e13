"""Jobs that make NaN on purpose, declared by their owner or by the daemon's operator."""

import sys
import uuid

import pytest
import torch

import finitewatch
from tests.jobs.parts import line_of
from tests.rig import daemon_process
from tests.rig.job_cases import DAMAGE, JOBS

SCRIPT, ROOT = JOBS / "on_purpose.py", "net.blocks.1.root"
CONFIG = "incidents: {expected: [{name: stats.mean, job_id: 'excused-*'}]}"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    process = daemon_process.DaemonProcess(tmp_path_factory.mktemp("daemon"), config=CONFIG).start()
    yield process
    process.kill()


@pytest.fixture
def watch(forks, daemon):
    def run(command, expect="", prefix="", **environ):
        job_id = prefix + uuid.uuid4().hex
        environ |= {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": job_id}
        environ |= {"FINITEWATCH_EXPECT": expect, "FINITEWATCH_PROFILE": "0"}
        result = forks.run(SCRIPT, *command.split(","), **environ)
        assert result.returncode == ("crash" in command), result.stderr
        assert "is off" not in result.stderr, result.stderr
        return daemon.report(job_id)

    return run


def counted(report):
    return {(each["phase"], each["kind"]) for each in report["tensor_invalid_values"]}


def found(report):
    return [
        (each["evidence"][0], *(each["origin"][key] for key in ("step", "phase", "module")))
        for each in report["incidents"]
    ]


@pytest.mark.parametrize(
    ("command", "pattern", "page"),
    [
        ("statistics", "stats", (DAMAGE, 2, "forward", "stats")),
        ("spare_weight", "sp*", (DAMAGE, 2, "backward", "")),
        ("masked_then_crashes", "sensor", ("job_died", 5, "forward", "sensor.gaps")),
    ],
)
def test_declared_values_are_counted_and_page_no_more(watch, command, pattern, page):
    plain, declared = watch(command), watch(command, pattern)
    assert (found(plain), found(declared)) == ([page], [])
    assert counted(declared) == counted(plain) != set()


@pytest.mark.parametrize(
    ("command", "pattern", "blamed", "guilty"),
    [
        ("statistics,forward", "*.mean", (2, "forward", "stats"), ("forward", ROOT)),
        ("spare_weight,backward", "spare", (2, "backward", ""), ("backward", "blocks.1.root")),
        ("masked,forward", "sensor", (5, "forward", "sensor.gaps"), ("forward", ROOT)),
        ("masked_loss,backward", "argument 0*", (5, "loss", None), ("backward", "blocks.1.root")),
        ("missing_labels,forward", "input", (5, "input", None), ("forward", "blocks.1.root")),
    ],
)
def test_a_real_fault_pages_with_its_own_origin(watch, command, pattern, blamed, guilty):
    assert found(watch(command)) == [(DAMAGE, *blamed)]
    assert found(watch(command, pattern)) == [(DAMAGE, 5, *guilty)]


def test_declarations_hold_when_counts_come_late_as_a_gpu_s_do(watch):
    report = watch("masked,forward", "sensor", LATE_READINGS="1")
    assert found(report) == [(DAMAGE, 5, "forward", ROOT)]


def test_declared_labels_do_not_excuse_the_other_inputs(watch):
    [incident] = watch("missing_labels,input", "*Labelled*\ninput*labels*")["incidents"]
    assert incident["origin"]["tensor"] == "input (argument 'x' of Labelled)"


def test_a_declared_nan_that_is_not_masked_pages_at_the_first_code_that_let_it_through(watch):
    [incident] = watch("masked,unmasked", "sensor")["incidents"]
    assert (incident["severity"], incident["origin"]["module"]) == ("critical", "net.blocks.0.root")


def test_deep_names_the_real_fault_s_line_where_it_meets_a_declared_nan(watch):
    [incident] = watch("masked,mixed", "sensor", FINITEWATCH_DEEP="5")["incidents"]
    assert (incident["origin"]["file"], incident["origin"]["line"]) == line_of("mixed")


def test_a_bad_loss_pages_whatever_is_declared(watch):
    assert found(watch("statistics,forward", "*\ninput")) == [("invalid_loss", 5, "loss", None)]


def test_watch_adds_its_patterns_and_a_buffer_s_covers_no_other(watch):
    [incident] = watch("declares_from_code", "unrelated")["incidents"]
    assert (incident["origin"]["step"], incident["origin"]["tensor"]) == (5, "stats.peak")


@pytest.mark.parametrize(("expect", "error"), [([""], ValueError), ([torch.nn.ReLU()], TypeError)])
def test_watch_refuses_what_is_no_pattern(expect, error):
    with pytest.raises(error, match="pattern"):
        finitewatch.watch(torch.nn.ReLU(), expect=expect)


def test_run_hands_every_pattern_to_its_children_and_refuses_an_empty_one(daemon):
    code = "import os, finitewatch.agent.options as o\n"
    code += "print(o.Options.from_environment(os.environ))"
    run = "run", "--to", daemon.endpoint, "--expect", "a.*", "--expect"
    result = daemon_process.finitewatch(*run, "input*'x, y'*", "--", sys.executable, "-c", code)
    assert """expect=('a.*', "input*'x, y'*")""" in result.stdout
    refused = daemon_process.finitewatch(*run, "", "--", "true")
    assert (refused.returncode, "is no pattern" in refused.stderr) == (2, True)


def test_the_operator_s_buffer_is_counted_and_not_blamed_even_for_a_crash(watch):
    report = watch("statistics,crash", prefix="excused-")
    assert found(report) == []
    assert counted(report) == {("forward", "nan")}


@pytest.mark.parametrize(
    ("command", "page"),
    [
        ("statistics,forward", (DAMAGE, 5, "forward", ROOT)),
        ("statistics,forward,5", (DAMAGE, 5, "forward", ROOT)),
        ("statistics,buffer", (DAMAGE, 5, "forward", "stats")),
        ("statistics,loss", ("invalid_loss", 5, "loss", None)),
        ("statistics_and_skips", ("steps_keep_being_skipped", 5, "backward", ROOT)),
    ],
)
def test_the_operator_s_buffer_hides_no_other_fault(watch, command, page):
    assert found(watch(command, prefix="excused-")) == [page]


def test_an_undeclared_buffer_and_what_follows_it_are_one_incident(watch):
    [incident] = watch("statistics,loss")["incidents"]
    assert (incident["origin"]["step"], incident["first_invalid_loss_step"]) == (2, 5)
    assert (incident["state"], incident["weights_damaged"]) == ("job_ended", True)
