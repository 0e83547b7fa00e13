from finitewatch.reports.rank_map import rank_map
from tests.rig.offline import Offline
from tests.rig.training import send, steps


def map_of(run):
    return rank_map(run.snapshot().findings["job"].timelines, run.incidents())


def test_ranks_with_equal_cells_share_a_row_and_the_steps_are_those_around_the_origin():
    run = Offline()
    for rank in range(40):
        timeline = steps(200, 100, role="origin" if rank == 17 else "received")
        reported = timeline[: 90 if rank == 39 else 200]
        send(run, rank, [[row for batch in reported for row in batch]], 40)
    found = map_of(run)
    assert found.steps == range(86, 126)
    assert [(row.title, row.nodes, row.cells[13:16]) for row in found.rows] == [
        ("ranks 0\N{EN DASH}16, 18\N{EN DASH}38", "38 nodes", ("clean", "received", "damaged")),
        ("rank 17", "n17", ("clean", "origin", "damaged")),
        ("rank 39", "n39", ("unreported",) * 3),
    ]


def test_a_skip_that_has_been_forgotten_is_not_shown_as_clean():
    run = Offline()
    for fault in range(1, 12, 2):
        send(run, 0, steps(fault + 1, fault, skips=True, loss_scale=1024.0)[fault - 1 :])
    [row] = map_of(run).rows
    assert row.cells == ("reported",) * 4 + ("clean", "skipped") * 4
