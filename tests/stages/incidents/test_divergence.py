import random

import pytest

from finitewatch.stages.incidents.thresholds import Thresholds
from tests.rig.offline import Offline
from tests.rig.training import send, steps


@pytest.mark.parametrize("seed", range(12))
def test_the_origin_is_the_same_in_any_order_and_under_any_clock(seed):
    ranks = {
        0: steps(12, 5, role="received", phase="input"),
        1: steps(12, 9),
        2: steps(12, 5, phase="backward"),
        3: steps(12, 5, phase="forward"),
        4: steps(12, 2, until=3, skips=True, loss_scale=1024.0),
    }
    batches = [(rank, batch) for rank, its in ranks.items() for batch in its]
    chance = random.Random(seed)
    chance.shuffle(batches)
    run = Offline()
    for rank, batch in batches:
        run.now_ns += chance.randint(-3 * 10**9, 3 * 10**9)
        send(run, rank, [batch], 5)
    [incident] = run.incidents()
    origin = incident["origin"]
    assert (origin["rank"], origin["step"], origin["phase"], origin["certain"]) == (
        3,
        5,
        "forward",
        True,
    )
    assert (incident["affected_ranks"], incident["last_clean_step"]) == (4, 4)


def test_a_late_rank_corrects_the_origin_of_the_same_incident():
    run = Offline()
    send(run, 0, steps(8, 5, role="received"), 2)
    [before] = run.incidents()
    assert before["origin"]["doubts"] == ["ranks_not_heard", "received"]
    run.say("goodbye", node="n0", rank=0)
    send(run, 1, steps(8, 5), 2)
    [after] = run.incidents()
    assert after["incident_id"] == before["incident_id"]
    assert (after["origin"]["rank"], after["origin"]["certain"]) == (1, True)


def test_a_tie_lists_its_candidates():
    run = Offline()
    for rank in (2, 1):
        send(run, rank, steps(8, 5))
    [incident] = run.incidents()
    assert incident["origin"]["doubts"] == ["tie"]
    assert [each["rank"] for each in incident["candidates"]] == [1, 2]
    assert "uncertain" in incident["summary"]


def test_a_gap_in_the_data_keeps_the_step_and_says_so():
    run = Offline()
    send(run, 0, steps(9, 5)[7:])
    origin = run.incidents()[0]["origin"]
    assert (origin["step"], origin["phase"], origin["doubts"]) == (5, None, ["gap"])


@pytest.mark.parametrize(
    ("evidence", "length", "severity"),
    [
        ({"bad_losses": True}, 4, "warning"),
        ({"bad_losses": True}, 5, "critical"),
        ({"skips": True, "loss_scale": 1.0}, 24, None),
        ({"skips": True, "loss_scale": 1.0}, 25, "critical"),
        ({"skips": True, "loss_scale": 0.5}, 1, "critical"),
    ],
)
def test_thresholds_decide_and_a_clean_step_is_recovery(evidence, length, severity):
    run = Offline()
    batches = steps(length + 3, 2, until=length + 2, **evidence)
    send(run, 0, batches[:-1])
    assert [(i["severity"], i["state"]) for i in run.incidents()] == [(severity, "open")] * bool(
        severity
    )
    send(run, 0, batches[-1:])
    assert [each["state"] for each in run.incidents()] == ["recovered"] * bool(severity)


@pytest.mark.parametrize(
    ("evidence", "code", "severities"),
    [
        ({"bad_losses": True}, 1, ["critical"]),
        ({"bad_losses": True}, 0, ["warning"]),
        ({"bad_losses": True}, 143, ["warning"]),
        ({"skips": True, "loss_scale": 8.0}, 1, []),
    ],
)
def test_a_job_dies_on_a_fault_only_if_it_fails_during_one(evidence, code, severities):
    run = Offline()
    send(run, 0, steps(3, 2, **evidence))
    run.say("goodbye", node="n0", sender="launcher", exit_code=code)
    assert [each["severity"] for each in run.incidents()] == severities


@pytest.mark.parametrize("attempt", [0, 1])
def test_a_restart_or_a_reused_id_gets_its_own_incident(attempt):
    run = Offline()
    send(run, 0, steps(8, 5))
    if not attempt:
        run.say("goodbye", node="n0", rank=0)
    send(run, 0, steps(8, 6), attempt=attempt, sender="again")
    found = [
        (each["origin"]["step"], each["state"], each["origin"]["certain"])
        for each in run.incidents()
    ]
    assert found == [(6, "open", True), (5, "job_ended", True)]


def test_incident_series_pass_the_caps_and_outlive_their_job():
    thresholds = Thresholds(keep_seconds=20)
    run = Offline(
        expire_after_seconds=5, max_series=400, max_series_per_job=200, thresholds=thresholds
    )
    for job in range(30):
        send(run, 1, steps(7, 5)[5:], job_id=f"job{job}")
        run.say("goodbye", f"job{job}", node="n1")
    assert run.metrics().total("tensor_invalid_values_total", phase="forward", kind="nan") == 60
    run.idle(10)
    scraped = run.metrics()
    assert not run.snapshot().jobs
    assert (
        len(
            scraped.matching(
                "incident_last_timestamp_seconds", severity="critical", reason="divergence"
            )
        )
        == 30
    )
    assert scraped.total("incident_info", rank="1", step="5", module="m", state="job_ended") == 30
    run.idle(20)
    assert not run.metrics().matching("incident_info")
    assert not run.pipeline.state.incidents


def test_a_job_with_many_bad_batches_keeps_a_bounded_number_of_incidents():
    run = Offline(thresholds=Thresholds(max_per_job=3))
    for fault in range(0, 60, 3):
        batches = steps(fault + 3, fault, until=fault + 1, bad_losses=9 if fault == 6 else 1)
        send(run, 0, batches[fault:])
    assert [each["origin"]["step"] for each in run.incidents()] == [6, 57, 54]
    assert len(run.pipeline.state.incidents["job"].episodes) == 3
    assert sum("critical incident" in notice.text for notice in run.notices()) == 1


def test_an_incident_goes_on_after_a_restart_of_the_daemon(tmp_path):
    run = Offline()
    send(run, 0, steps(8, 5, role="received"), 2)
    before = run.incidents()
    run.restart(tmp_path)
    assert run.incidents() == before
    send(run, 1, steps(8, 5), 2)
    assert [(i["incident_id"], i["origin"]["rank"]) for i in run.incidents()] == [
        (before[0]["incident_id"], 1)
    ]


def test_a_job_that_was_silent_until_it_expired_goes_on_with_its_incident():
    run, batches = Offline(silent_after_seconds=20, expire_after_seconds=5), steps(9, 5)
    send(run, 0, batches[:7])
    [before] = run.incidents()
    run.idle(40)
    assert not run.snapshot().jobs
    send(run, 0, batches[7:])
    assert [(i["incident_id"], i["state"]) for i in run.incidents()] == [
        (before["incident_id"], "open")
    ]


def test_the_trainings_of_a_sweep_have_an_incident_each():
    run, batches = Offline(), steps(9, 5)
    send(run, 0, batches[:7], sender="a")
    send(run, 0, steps(3), sender="b")
    run.say("goodbye", sender="b")
    send(run, 0, steps(9, 6), sender="c")
    send(run, 0, batches[7:], sender="a")
    assert [(i["origin"]["step"], i["state"]) for i in run.incidents()] == [
        (6, "open"),
        (5, "open"),
    ]


@pytest.mark.parametrize("has_launcher", [True, False])
@pytest.mark.parametrize("attempt", [0, 1])
def test_an_id_that_is_used_again_after_a_kill_pages_again(attempt, has_launcher):
    run = Offline()
    send(run, 0, steps(8, 5), attempt=attempt)
    run.say("goodbye", sender="launcher", exit_code=137) if has_launcher else run.idle(40)
    send(run, 0, steps(52, 50), sender="again")
    assert [(i["origin"]["step"], i["state"]) for i in run.incidents()] == [
        (50, "open"),
        (5, "job_ended"),
    ]


@pytest.mark.parametrize("one_is_damaged", [True, False])
def test_bad_batches_on_rank_after_rank_neither_pile_up_nor_hide_a_later_origin(one_is_damaged):
    run = Offline()
    send(run, 2, steps(1, 0 if one_is_damaged else None))
    for fault in range(100):
        send(run, fault % 2, steps(fault + 2, fault, until=fault + 1, bad_losses=1)[fault:])
    send(run, 3, steps(104, 102)[102:])
    assert run.incidents()[0]["origin"]["step"] == (0 if one_is_damaged else 102)
    assert len(run.pipeline.state.incidents["job"].episodes) < 50


@pytest.mark.parametrize("count", [2, 300])
def test_a_buffer_that_is_both_the_origin_and_the_damage_counts_once(count):
    run, rows = Offline(), [row for batch in steps(count, 1) for row in batch]
    send(run, 0, [[*rows, rows[1] | {"role": "damage"}]])
    assert run.metrics().total("tensor_invalid_values_total") == rows[1]["nan"]
