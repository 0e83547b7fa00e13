import math

import pytest

from finitewatch.stages.incidents import detect
from tests.rig.offline import Offline
from tests.stages.incidents.test_divergence import send, steps

PACK = "metrics: {ratio: {expr: hits / misses}, twice: {expr: 2 * power}}"


def power(bad, total=100):
    return {"kernel": "k", "power": [math.nan] * bad + [1.0] * (total - bad)}


def ratio(idle, total=100):
    return {"kernel": "k", "hits": 0, "misses": [0] * idle + [1] * (total - idle)}


def observed(step, **counts):
    return {"record": "observed", "module": "logits", "phase": "forward", "step": step} | counts


def verdicts(run):
    return [(each["severity"], each["state"]) for each in run.incidents()]


@pytest.mark.parametrize(("bad", "severity"), [(1, "warning"), (9, "warning"), (10, "critical")])
def test_a_first_batch_is_measured_against_a_past_of_0(bad, severity):
    run = Offline(PACK)
    run.send(power(bad), rank=3)
    [incident] = run.incidents()
    assert (incident["severity"], incident["reason"]) == (severity, "burst")
    assert (incident["origin"]["metric"], incident["origin"]["rank"]) == ("power", 3)
    assert incident["series"] == [{"name": "power", "records": bad, "usual_share": 0}]


def test_records_count_and_not_values():
    run = Offline()
    run.send({"kernel": "k"} | {f"c{n}": [math.inf, math.nan] for n in range(20)}, "wide")
    for name in "ab":
        run.send({"kernel": "k", name: [math.nan] * 5}, "two")
    assert [run.incidents(job)[0]["severity"] for job in ("wide", "two")] == ["warning", "critical"]


@pytest.mark.parametrize(("pause", "severity"), [(6, "critical"), (8, "warning")])
def test_ten_records_must_come_within_a_minute(pause, severity):
    run = Offline()
    for _ in range(10):
        run.send(power(1))
        run.idle(pause)
    assert verdicts(run) == [(severity, "open")]


def test_a_burst_recovers_and_the_next_is_a_new_incident():
    run = Offline()
    run.send(power(50))
    for _ in range(30):
        run.idle(5)
        run.send(power(0))
    assert verdicts(run) == [("critical", "recovered")]
    run.send(power(50))
    run.say("goodbye")
    run.idle(100)
    assert verdicts(run) == [("critical", "job_ended"), ("critical", "recovered")]


def test_a_steady_share_stops_being_evidence_until_it_rises():
    run = Offline()

    def latest_evidence(bad):
        for _ in range(30):
            run.idle(5)
            run.send(power(bad))
        return run.metrics().total("incident_last_timestamp_seconds")

    assert latest_evidence(30) == latest_evidence(35) < latest_evidence(95)
    assert verdicts(run) == [("critical", "open")]


def test_a_steady_share_of_zero_by_zero_is_nothing_and_a_rise_is_a_warning():
    run = Offline(PACK)
    run.send({"kernel": "other", "flops": [1] * 500})
    for idle in [20, 25, 15] * 10:
        run.send(ratio(idle))
        run.idle(5)
    assert verdicts(run) == []
    for _ in range(15):
        run.send(ratio(100))
        run.idle(5)
    assert verdicts(run) == [("warning", "open")]
    assert "'ratio' divided by zero" in run.incidents()[0]["summary"]


def test_an_imported_file_never_pages():
    run = Offline(PACK)
    for batch in (ratio(0), ratio(100)):
        run.send(batch, imported=True)
    assert verdicts(run) == []
    run.send(power(100), imported=True)
    assert verdicts(run) == [("warning", "open")]


def test_sentinels_and_bounds_open_nothing():
    run = Offline("counters: {power: {max: 0.5}}")
    run.send(power(0))
    assert verdicts(run) == []


def test_steady_minus_infinity_is_a_mask_until_nan_joins_it():
    run = Offline()
    run.tensors([observed(step, neginf=64 + step) for step in range(50)])
    assert verdicts(run) == []
    run.tensors([observed(step, neginf=64, nan=1) for step in range(50, 60)])
    [incident] = run.incidents()
    assert (incident["severity"], incident["origin"]["step"]) == ("critical", 50)


@pytest.mark.parametrize("masks", [1100, 5000])
def test_more_steady_masks_than_are_tracked_stay_quiet_and_hide_no_nan(masks):
    run = Offline()
    for step in range(6):
        rows = [observed(step, neginf=6, module=f"mask.{n}") for n in range(masks)]
        run.tensors([observed(step), *rows])
    assert verdicts(run) == []
    for step in range(6, 16):
        run.tensors([observed(step, nan=1), *(row | {"step": step} for row in rows[:1100])])
    [incident] = run.incidents()
    assert (incident["severity"], incident["origin"]["module"]) == ("critical", "logits")
    assert [each["name"] for each in incident["series"]] == ["logits"]


def test_each_failure_of_a_rule_is_counted_and_the_other_rules_still_run(monkeypatch):
    monkeypatch.setattr(detect, "RULES", (lambda *_: 1 / 0, *detect.RULES))
    run = Offline()
    run.send(power(5))
    run.send(power(5))
    scraped = run.metrics()
    assert scraped.total("incident_info") == 1
    assert scraped.total("incident_rule_failures_total") == 2


def test_minus_infinity_in_a_tensor_that_was_finite_counts():
    run = Offline()
    run.tensors([observed(step, neginf=int(step >= 20)) for step in range(21)])
    assert verdicts(run) == [("warning", "open")]


def test_the_origin_of_observed_tensors_goes_by_step():
    run = Offline()
    run.tensors([observed(step, nan=1) for step in range(8, 20)], node="n0", rank=0)
    run.tensors([observed(step, nan=1) for step in (9, 7)], node="n1", rank=1)
    origin = run.incidents()[0]["origin"]
    assert (origin["rank"], origin["step"], origin["module"], origin["certain"]) == (
        1,
        7,
        "logits",
        True,
    )


@pytest.mark.parametrize("burst_first", [True, False])
def test_a_burst_and_a_divergence_at_once_page_once(burst_first):
    run = Offline()
    events = [lambda: run.send(power(50)), lambda: send(run, 0, steps(7, 5))]
    paged = []
    for event in events if burst_first else events[::-1]:
        event()
        paged.append([s.labels for s in run.metrics().matching("incident_last_timestamp_seconds")])
    assert paged[0] == paged[1]
    assert run.incidents()[0]["origin"]["step"] == 5
