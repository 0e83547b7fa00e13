"""Restarts of a job whose nodes count them separately."""

import itertools

import pytest

from tests.rig.offline import Offline
from tests.rig.training import send, steps


def origins(run):
    keys = ("step", "rank", "certain")
    return [(each["attempt"], *map(each["origin"].get, keys)) for each in run.incidents()]


def first_run(size=2):
    run = Offline()
    for rank in range(size):
        send(run, rank, steps(4), size)
    run.idle(2)
    return run


@pytest.mark.parametrize("counts", [(0, 1, 0), (1, 0, 0), (1, 1, 1), (0, 0, 0)])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ranks_that_disagree_on_the_attempt_share_one_incident(order, counts):
    run = first_run(3)
    for rank in order:
        batches = steps(8, 5, role="origin" if rank == 1 else "received")
        send(run, rank, batches, 3, attempt=counts[rank], sender=f"new{rank}")
    assert origins(run) == [(max(counts), 5, 1, True)]


def test_a_late_batch_of_the_run_before_does_not_restart_the_job_again():
    run = first_run()
    send(run, 1, steps(8, 5), 2, attempt=1, sender="new1")
    send(run, 0, steps(5)[4:], 2)
    send(run, 0, steps(8, 5, role="received"), 2, sender="new0")
    assert origins(run) == [(1, 5, 1, True)]


def test_an_elastic_job_that_changes_its_size_begins_a_new_run():
    run = first_run(3)
    send(run, 1, steps(8, 5), 2, sender="new1")
    send(run, 0, steps(8, 5, role="received"), 2, sender="new0")
    assert origins(run) == [(0, 5, 1, True)]


def test_a_process_from_before_a_requeue_is_ignored():
    run = Offline()
    send(run, 0, steps(8), 2, attempt=1000, sender="new0")
    send(run, 1, steps(8, 2), 2, sender="old1")
    send(run, 1, steps(8), 2, attempt=1000, sender="new1")
    assert run.incidents() == []
