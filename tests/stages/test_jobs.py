import math

from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.protocol.messages import Envelope
from finitewatch.protocol.record_types import KERNELS
from finitewatch.stages.jobs import Sender
from tests.rig.offline import Offline

ROW = {"kernel": "k", "x": math.nan}


def states(run):
    return {job_id: job.state for job_id, job in run.snapshot().jobs.items()}


def test_resent_batches_and_refusals_count_once_in_any_order():
    run = Offline()
    a, b, refused = run.send(ROW), run.send(ROW), run.send({"x": [1, 2, 3]})
    run.entries[:] = [b, refused, b, a, refused, a]
    scraped = run.metrics()
    outcomes = scraped.by("records_total", "outcome")
    assert (outcomes["processed"], outcomes["refused"]) == (2, 3)
    assert scraped.total("duplicate_messages_total") == 3


def test_a_senders_floor_closes_the_gaps_in_its_marks():
    sender = Sender("job")
    for seq in range(1, 1000, 2):
        assert sender.is_new(Envelope(KERNELS, "s", seq, max(0, seq - 4)))
    assert len(sender.seen) <= 3
    assert not sender.is_new(Envelope(KERNELS, "s", 501, 501))


def test_drops_are_a_running_total_so_none_counts_twice():
    run = Offline()
    for dropped in (5, 5, 12, 7):
        run.say("heartbeat", dropped=dropped)
    assert run.metrics().by("dropped_records_total", "node") == {"n0": 12}


def test_an_ended_job_and_a_silent_one_are_told_apart_and_both_expire():
    run = Offline(silent_after_seconds=20, expire_after_seconds=30)
    for job_id in ("ends", "dies", "lives"):
        run.send(ROW, job_id)
        run.send(ROW, job_id, node="n1")
    run.say("goodbye", "ends")
    assert states(run)["ends"] == "running"
    run.say("goodbye", "ends", node="n1")

    def wait(seconds):
        for _ in range(seconds):
            run.say("heartbeat", "lives")
            run.idle(1)

    wait(29)
    assert states(run) == {"ends": "ended", "dies": "silent", "lives": "running"}
    wait(2)
    assert states(run).keys() == {"dies", "lives"}
    wait(21)
    scraped = run.metrics()
    assert {
        sample.labels.get("job_id") for sample in scraped.all if "incident" not in sample.name
    } == {None, "lives"}
    assert scraped.total("records_total", outcome="processed") == 6


def test_time_while_the_daemon_was_down_is_no_silence():
    run = Offline()
    run.send(ROW)
    run.now_ns += 86_400 * 10**9
    run.idle(2)
    assert states(run) == {"job": "running"}


def test_a_resend_after_the_job_has_expired_is_still_a_duplicate():
    run = Offline(silent_after_seconds=2, expire_after_seconds=2)
    first = run.send(ROW)
    run.idle(10)
    assert states(run) == {}
    run.entries.append(
        Entry(EntryKind.MESSAGE, run.now_ns, 1, first.envelope, first.source, first.body)
    )
    assert run.metrics().total("records_total", outcome="processed") == 1
    assert states(run) == {"job": "running"}


def test_past_the_job_limit_an_ended_job_goes_first_and_else_records_are_set_aside():
    run = Offline(max_jobs=2)
    run.send(ROW, "a")
    run.send(ROW, "b")
    run.say("goodbye", "a")
    run.send(ROW, "c")
    run.send(ROW, "d")
    assert states(run).keys() == {"b", "c"}
    scraped = run.metrics()
    assert scraped.total("evicted_jobs_total") == 1
    assert scraped.total("records_total", outcome="set_aside") == 1


def test_recent_records_stay_within_their_bytes_and_count_what_left():
    run = Offline(recent_bytes=200_000)
    for index in range(20):
        run.send({"kernel": "k", "index": [index] * 500})
        run.snapshot()
    kept = run.records("clean")
    assert kept.estimated_size() < 100_000
    assert kept["index"].max() == 19
    assert kept.height + run.metrics().total("evicted_rows_total", set="clean") == 10_000


def test_a_flood_of_invalid_values_keeps_to_the_buffer_too():
    run = Offline(recent_bytes=200_000)
    run.send({"kernel": ["k"] * 20_000, "x": math.nan})
    kept = run.records("quarantine")
    assert 0 < kept.estimated_size() < 100_000
    assert kept.height + run.metrics().total("evicted_rows_total", set="quarantine") == 20_000


def test_a_killed_attempt_does_not_make_a_finished_job_silent():
    run = Offline(silent_after_seconds=2)
    run.send(ROW)
    run.say("goodbye", node="n1", attempt=1)
    run.idle(5)
    assert states(run) == {"job": "ended"}
