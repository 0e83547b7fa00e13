from collections import Counter

from finitewatch.collector.backlog import Backlog, Message

MIB = 1 << 20


def message(job_id, number, size=100_000):
    return Message(job_id.encode(), [b"%d" % number, job_id.encode(), bytes(size)])


def flooded(max_bytes, count=500):
    backlog = Backlog(max_bytes)
    for number in range(count):
        backlog.offer("flood", message("flood", number))
    return backlog


def test_a_flood_waits_until_the_stages_move_and_a_quiet_job_does_not():
    backlog = flooded(64 * MIB)
    taken = sum(each.cost for each in backlog.take(0, 0, now=0))
    backlog.written(taken, now=0)
    assert 0 < taken < 9 * MIB
    assert list(backlog.take(0, taken, now=0.1)) == []
    backlog.offer("quiet", message("quiet", 0))
    assert [each.peer for each in backlog.take(0, taken, now=0.2)] == [b"quiet"]
    assert {each.peer for each in backlog.take(taken, taken, now=0.3)} == {b"flood"}


def test_without_room_the_flood_gives_way():
    backlog = flooded(2 * MIB)
    for number in range(3):
        backlog.offer("quiet", message("quiet", number))
    assert backlog.waiting_bytes <= 2 * MIB
    assert backlog.deferred > 480
    assert Counter(each.peer for each in backlog.take(0, 0, now=0))[b"quiet"] == 3


def test_a_resend_of_a_waiting_message_takes_no_more_room():
    backlog = Backlog(MIB)
    for _ in range(50):
        backlog.offer("job", message("job", 0))
    assert (len(list(backlog.take(0, 0, now=0))), backlog.deferred) == (1, 0)


def test_a_message_larger_than_the_limit_still_gets_its_turn():
    backlog = Backlog(MIB)
    backlog.offer("job", message("job", 0, size=16 * MIB))
    assert len(list(backlog.take(0, 0, now=0))) == 1


def test_a_thousand_ranks_can_each_have_a_window_of_small_batches_waiting():
    backlog = Backlog(64 * MIB)
    for number in range(8000):
        backlog.offer("job", message("job", number, size=4000))
    assert backlog.deferred == 0
    assert 0 < len(list(backlog.take(0, 0, now=0))) < 500
