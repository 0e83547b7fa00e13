"""Steps and origins in loops that are not one batch and one optimizer."""

import pytest

from finitewatch.cli.render.explanation import explanation
from tests.rig.job_cases import DAMAGE, JOBS, ROOT, case, check
from tests.rig.marks import thorough

RESUMED = ("range", "counter", "attribute", "key", "computed", "method")
BY_STEP = [
    *(case(f"resumed,{how}", DAMAGE, 503, "input") for how in RESUMED),
    case("epochs", DAMAGE, 6, "input"),
    case("warms_up_and_skips", DAMAGE, 6, "input"),
    *(case(f"critic_first,{loop}", DAMAGE, 4, "input") for loop in ("epochs", "while")),
    case("generator_first", DAMAGE, 4, "input"),
    case("alternates", DAMAGE, 5, "input"),
    *(case(f"policy_gradient,{mode}", DAMAGE, 4, "input") for mode in ("train", "eval")),
    case("trials", DAMAGE, 6, "input"),
    case("has_an_unused_bad_weight", DAMAGE, 3, "input"),
]
BY_CAUSE = [
    *(
        (case(f"averages,{how}", DAMAGE, 4, "optimizer", "head"), "untrained_weight")
        for how in ("data", "in place")
    ),
    (case("loads_a_bad_weight", DAMAGE, 0, "forward", "blocks.1.linear"), "bad_from_start"),
    (case("clips,divides", DAMAGE, 3, "optimizer"), "changed_gradients"),
    (case("clips,overflows", "steps_keep_being_skipped", 3, "optimizer"), "gradient_norm"),
    (case("clips,in two calls", "steps_keep_being_skipped", 3, "optimizer"), "gradient_norm"),
    (case("clips,raises", "job_died", 3, "optimizer"), "gradient_norm"),
    (case("steps_too_far,SGD", DAMAGE, 3, "optimizer", ""), None),
    (case("steps_too_far,Adam", DAMAGE, 3, "optimizer", ""), "update_with_eps"),
]
LATE = pytest.param({"LATE_READINGS": "1"}, marks=pytest.mark.cpu_only, id="late")


@pytest.mark.parametrize("case", BY_STEP, ids=str)
def test_the_step_is_the_one_in_the_job_s_log(watch, case):
    origin = check(watch(*case.arguments, script="irregular.py")[0], case)
    assert (origin["step_source"], origin["cause"]) == ("inferred", None)


@pytest.mark.parametrize("environ", [{}, LATE])
@pytest.mark.parametrize(("case", "cause"), BY_CAUSE, ids=str)
def test_the_cause_fits_the_evidence(watch, case, cause, environ):
    report, _ = watch(*case.arguments, script="irregular.py", **environ)
    assert check(report, case)["cause"] == cause
    assert (" eps." in explanation(report)) == (cause == "update_with_eps")


@pytest.mark.parametrize("environ", [{}, LATE])
@pytest.mark.parametrize(
    ("arguments", "severity"),
    [
        *(([when], "warning") for when in ("before", "after", "with gradients")),
        (["after", "10"], "critical"),
    ],
    ids=str,
)
def test_nan_that_only_validation_sees_has_its_step_and_layer(watch, arguments, severity, environ):
    [incident] = watch("validates", *arguments, script="irregular.py", **environ)[0]["incidents"]
    found = [incident["origin"][key] for key in ("step", "module", "certain")]
    assert (incident["severity"], found) == (severity, [4, ROOT, True])


def test_a_teacher_s_masked_nan_is_no_incident(watch):
    assert watch("masks_its_teacher", script="irregular.py")[0]["incidents"] == []


@pytest.mark.cpu_only
@pytest.mark.parametrize("where", ["training", thorough("validation")])
@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_a_trainer_s_step_is_used_across_a_resume(forks, daemon, trainer, where):
    environ = {"FINITEWATCH_ENDPOINT": daemon.endpoint, "FINITEWATCH_JOB_ID": trainer + where}
    result = forks.run(JOBS / "trainers.py", trainer, where, **environ)
    assert result.returncode == 0, result.stderr
    [incident] = daemon.report(trainer + where)["incidents"]
    origin = incident["origin"]
    assert (origin["step"], origin["step_source"], origin["certain"]) == (7, "job", True)
    assert origin["module"].endswith(ROOT)
    assert incident["severity"] == ("critical" if where == "training" else "warning")


def test_an_incident_keeps_the_figures_of_the_steps_before_it(watch):
    report, result = watch("steps_too_far", "SGD", script="irregular.py")
    [incident] = report["incidents"]
    printed = [float(line.split()[1]) for line in result.stdout.splitlines()[:3]]
    assert [(each["step"], each["loss"]) for each in incident["lead_up"]] == [*enumerate(printed)]
    assert max(printed) < 0
    assert all(
        each["gradient_norm"] >= 1 and each["headroom"] > 1e30 for each in incident["lead_up"]
    )
    assert incident["origin"]["optimizer_steps"] == 3
