"""Real Flax and Optax jobs."""

import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from tests.rig.daemon_process import finitewatch
from tests.rig.fork_server import ForkServer
from tests.rig.job_cases import DAMAGE, JOBS, case, check
from tests.rig.marks import thorough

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
    *((case(f"scans,{at}", DAMAGE, 23, at, "second"), BIAS) for at in ("forward", "backward")),
    (case("nnx_model", DAMAGE, 23, "backward"), "inner.bias"),
]


@pytest.fixture(scope="module")
def jax_forks(tmp_path_factory):
    """Compiled code is shared between the jobs, which spend most of their time compiling."""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("xla")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with closing(ForkServer("jax", **cache)) as server:
        yield server


@pytest.fixture
def run(daemon, jax_forks):
    def run(*arguments, **environ):
        job_id = uuid.uuid4().hex
        environ |= {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": job_id}
        result = jax_forks.run(SCRIPT, *arguments, **environ)
        assert (result.returncode, "finitewatch" in result.stderr) == (0, False), result.stderr
        return daemon.report(job_id), result.stdout

    return run


@pytest.mark.parametrize(
    ("case", "parameter"), [*CASES[::2], *(thorough(*case) for case in CASES[1::2])], ids=str
)
def test_the_step_the_module_and_the_first_parameter_are_named(run, case, parameter):
    origin = check(run(*case.arguments)[0], case)
    assert origin["parameter"] == parameter
    if case.module == "second":
        assert (origin["file"], origin["line"]) == (str(SCRIPT), ROOT_LINE)


@pytest.mark.parametrize("fault", ["unused", "forward"])
def test_the_job_prints_the_same_and_harmless_nan_is_no_incident(run, jax_forks, fault):
    report, printed = run("one_function", fault, "donates too")
    plain = jax_forks.plain(SCRIPT, "one_function", fault, "donates too").stdout
    assert sorted(printed.splitlines()) == sorted(plain.splitlines())
    assert (len(report["incidents"]), report["training"]["step"]) == (fault == "forward", 25)


def test_nan_in_validation_is_a_warning(run):
    [incident] = run("validates")[0]["incidents"]
    found = [incident["origin"][key] for key in ("step", "module", "certain")]
    assert (incident["severity"], found) == ("warning", [23, "second", True])


def test_code_that_is_compiled_ahead_of_time_is_a_blind_spot(jax_forks, daemon):
    result = jax_forks.run(SCRIPT, "ahead_of_time", FINITEWATCH_ENDPOINT=daemon.endpoint)
    assert (result.stdout, "ahead of time, is not watched" in result.stderr) == ("2.0\n", True)


def test_under_run_with_no_room_for_a_rerun_the_origin_is_uncertain(daemon):
    options = "--to", daemon.endpoint, "--job-id", "run", "--copy-limit", "0"
    job = sys.executable, SCRIPT, "one_function", "backward", "donates"
    result = finitewatch("run", *options, "--", *job)
    assert (result.returncode, result.stderr.count("finitewatch")) == (0, 1), result.stderr
    origin = daemon.report("run")["incidents"][0]["origin"]
    found = [origin[key] for key in ("step", "parameter", "certain")]
    assert found == [23, "first.Dense_0.bias", False]
