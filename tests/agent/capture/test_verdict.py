from dataclasses import replace

import pytest

from finitewatch.agent.capture.folder import Description
from finitewatch.agent.capture.plan import Outcome
from finitewatch.agent.capture.verdict import verdict_of


def origin(phase, module="gate", role="origin", **more):
    return {"role": role, "phase": phase, "module": module, **more}


CAPTURED = Description("job", 7, 0, 1, origin("forward"), False, False, "cpu", [], [])
FINITE = Outcome(None, False, [], [], False, False)


def verdict(captured=None, outcome=None, is_at_its_step=True):
    ranks = [replace(CAPTURED, **captured or {})]
    return verdict_of(ranks, replace(FINITE, **outcome or {}), is_at_its_step=is_at_its_step)


@pytest.mark.parametrize(
    ("before", "now", "result"),
    [
        ("forward", "forward", "reproduced"),
        ("loss", "forward", "reproduced"),  # a replay looks at every operator, so it may see more
        ("forward", "backward", "inconclusive"),
        ("optimizer", "backward", "inconclusive"),
    ],
)
def test_a_fault_in_another_phase_may_be_another_fault(before, now, result):
    found = verdict({"origin": origin(before)}, {"origin": origin(now)})
    assert (found.result, found.origin) == (result, origin(now))


def test_the_reason_names_both_modules_if_they_differ():
    assert verdict(outcome={"origin": origin("forward", "norm")}).reason == (
        "The step went wrong again, in the forward pass of norm. "
        "In the job it was first seen in the forward pass of gate."
    )


@pytest.mark.parametrize(
    ("captured", "outcome", "reason"),
    [
        ({}, {"has_other_generator": True}, "other random numbers"),
        ({"has_own_random_numbers": True}, {"drew_random_numbers": True}, "other random numbers"),
        ({"gaps": ["the batch was too large"]}, {}, "the batch was too large"),
        ({}, {"gaps": ["a weight has another shape"]}, "a weight has another shape"),
        ({"origin": origin("loss")}, {"loss_gaps": ["the labels differ"]}, "the labels differ"),
        ({"origin": origin("optimizer")}, {}, "optimizer's state"),
        (
            {"origin": origin("backward")},
            {"origin": origin("backward"), "is_scaler_overflow": True},
            "loss scale",
        ),
        ({"origin": origin("forward", role="received")}, {}, "has no capture here"),
        ({}, {"origin": origin("forward", role="received")}, "another rank sent"),
        ({"world_size": 4}, {}, "only 1 of 4 ranks"),
        (
            {"has_own_random_numbers": True, "origin": origin("forward", op="aten.exp")},
            {},
            "did recur inside the job",
        ),
    ],
)
def test_a_finite_step_is_inconclusive_if_anything_differed(captured, outcome, reason):
    found = verdict(captured, outcome)
    assert (found.result, found.origin) == ("inconclusive", None)
    assert reason in found.reason
    assert "hardware" not in found.reason


@pytest.mark.parametrize(
    ("captured", "outcome"),
    [
        ({}, {"drew_random_numbers": True}),
        ({}, {"loss_gaps": ["the labels differ"]}),
        ({"world_size": 4, "is_replicated": True}, {}),
    ],
)
def test_a_difference_that_cannot_matter_leaves_it_not_reproduced(captured, outcome):
    assert verdict(captured, outcome).result == "not_reproduced"


def test_not_reproduced_names_the_causes_other_than_the_hardware():
    reason = verdict({"has_own_random_numbers": True}, is_at_its_step=False).reason
    assert reason.endswith("or it comes from the compiler or Python state outside the model.")
