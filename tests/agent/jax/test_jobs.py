"""Real Flax and Optax jobs under `finitewatch run`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.daemon_process import finitewatch
from tests.rig.job_cases import DAMAGE, JOBS, case, check

SCRIPT = JOBS / "flax_jobs.py"
LINES = Path(SCRIPT).read_text().splitlines()
ROOT_LINE = next(number for number, line in enumerate(LINES, 1) if "# fault: jax root" in line)
BIAS = "second.Dense_0.bias"
CASES = [
    (case("one_function,forward,donates", DAMAGE, 23, "forward", "second"), BIAS),
    (case("one_function,backward", DAMAGE, 23, "backward", "second"), BIAS),
    (case("one_function,input", DAMAGE, 23, "input"), "first.Dense_0.bias"),
    (case("one_function,weight", DAMAGE, 20, "forward", "second.Dense_0"), BIAS),
    (
        case("one_function,optimizer", DAMAGE, 23, "optimizer", "first.Dense_0"),
        "first.Dense_0.bias",
    ),
    (case("two_functions,backward,jitted", DAMAGE, 23, "backward", "second"), BIAS),
    (case("two_functions,forward,eager", DAMAGE, 23, "forward", "second"), BIAS),
    (case("nnx_model", DAMAGE, 23, "backward"), "inner.bias"),
]


@pytest.fixture
def run(daemon, tmp_path_factory, monkeypatch):
    """Compiled code is shared between the jobs, which spend most of their time compiling."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "xla"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def run(*arguments, options=()):
        job_id = " ".join((*arguments, *options))
        options = "--to", daemon.endpoint, "--job-id", job_id, *options
        result = finitewatch("run", *options, "--", sys.executable, SCRIPT, *arguments)
        assert (result.returncode, result.stderr.count("finitewatch")) == (0, 1), result.stderr
        return daemon.report(job_id), result.stdout

    return run


@pytest.mark.parametrize(("case", "parameter"), CASES, ids=str)
def test_the_step_the_module_and_the_first_parameter_are_named(run, case, parameter):
    origin = check(run(*case.arguments)[0], case)
    assert origin["parameter"] == parameter
    if case.module == "second":
        assert (origin["file"], origin["line"]) == (str(SCRIPT), ROOT_LINE)


@pytest.mark.parametrize("fault", ["unused", "forward"])
def test_the_job_prints_the_same_and_harmless_nan_is_no_incident(run, fault):
    report, printed = run("one_function", fault, "donates too")
    command = [sys.executable, SCRIPT, "one_function", fault, "donates too"]
    plain = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert sorted(printed.splitlines()) == sorted(plain.splitlines())
    assert (len(report["incidents"]), report["training"]["step"]) == (fault == "forward", 25)


def test_nan_in_validation_is_a_warning(run):
    [incident] = run("validates")[0]["incidents"]
    found = [incident["origin"][key] for key in ("step", "module", "certain")]
    assert (incident["severity"], found) == ("warning", [23, "second", True])


def test_without_a_rerun_the_origin_is_uncertain(run):
    report, _ = run("one_function", "backward", "donates", options=("--copy-limit", "0"))
    origin = report["incidents"][0]["origin"]
    assert (origin["step"], origin["parameter"], origin["certain"]) == (
        23,
        "first.Dense_0.bias",
        False,
    )
