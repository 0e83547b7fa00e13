"""The early warning, on jobs that stay finite. benchmarks/growth.py tries many more."""

import pytest

from finitewatch.cli.render.explanation import explanation
from tests.rig.marks import thorough


@pytest.mark.parametrize(
    ("what", "percent", "module", "tensor"),
    [
        thorough("module", 3, "blocks.1.gain", "output"),
        ("output", 5, "blocks.1.up", "output"),
        ("weight", 4, "blocks.1.qkv", "blocks.1.qkv.weight"),
    ],
)
def test_a_growing_layer_is_named_before_it_has_grown_20_fold(watch, what, percent, module, tensor):
    report, _ = watch("grows", what, percent, script="growing.py")
    growth = report["training"]["growth"]
    assert (growth["module"], growth["tensor"]) == (module, tensor)
    assert 10 <= growth["ratio"] < 20
    assert abs(growth["since_step"] - 60) < 20
    assert report["incidents"] == []
    assert module in explanation(report)


@pytest.mark.parametrize("job", ["small AdamW 3e-3 100 0", thorough("zero SGD 0.1 50 0.2")])
def test_500_healthy_steps_with_warm_up_and_a_loss_scaler_get_no_warning(watch, job):
    report, _ = watch("healthy", *job.split(), script="growing.py")
    assert (report["training"]["step"], report["training"]["growth"]) == (499, None)
    assert report["incidents"] == []


def test_a_layer_that_is_unfrozen_gets_no_warning(watch):
    assert watch("unfreezes", script="growing.py")[0]["training"]["growth"] is None


def test_an_incident_keeps_the_figures_of_the_steps_before_it(watch):
    report, result = watch("diverges", script="growing.py")
    [incident] = report["incidents"]
    printed = [tuple(map(float, line.split())) for line in result.stdout.splitlines()]
    assert [step["step"] for step in incident["lead_up"]] == list(range(4, 20))
    for step in incident["lead_up"]:
        assert (step["loss"], step["gradient_norm"]) == pytest.approx(printed[step["step"]], 1e-5)
        assert step["headroom"] > 1
