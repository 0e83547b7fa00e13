"""Two collectors and two workers on three NATS servers, and what can happen to each."""

import json
import re
import signal
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from finitewatch import Client
from finitewatch.agent.client.client import InternalClient
from tests.rig.cluster import Together, held_by
from tests.rig.daemon_process import finitewatch
from tests.rig.load import Load, select
from tests.rig.training import steps
from tests.rig.waiting import eventually

ALL = {0, 1, 2, 3}


def test_each_record_counts_once_and_the_origin_is_right_through_kills_and_a_pause(cluster):
    collectors = [cluster.member("collector", data_dir="unused").start() for _ in range(2)]
    workers = [cluster.member("worker").start() for _ in range(2)]
    Together(collectors[0], workers, 4)
    # The rank that only received the NaN reports first, through the collector that is killed.
    timelines = [steps(9, 5, role="received"), steps(9, 5, phase="input")]
    ranks = [
        InternalClient(collector.endpoint, job_id="a/7", rank=rank, world_size=2, block=True)
        for rank, collector in enumerate(collectors)
    ]

    def report(rank):
        ranks[rank].send_tensor_records([row for batch in timelines[rank] for row in batch])
        assert ranks[rank].flush(60)
        ranks[rank].close()

    partition = cluster.layout.partition_of("a/7")
    first, second = sorted(workers, key=lambda worker: partition not in held_by(worker))
    with Load(*(each.endpoint for each in collectors), clients=8, jobs=8) as load:
        load.flows()
        report(0)
        eventually(lambda: "a/7" in second.jobs())  # a request waits only so long for its worker
        [before] = second.report("a/7")["incidents"]
        collectors[0].kill()
        first.kill()
        eventually(lambda: held_by(second) == ALL, 60)
        load.flows()
        collectors[0].start()
        Together(collectors[0], [first.start(), second], 4)

        paused, other = sorted(workers, key=lambda worker: partition not in held_by(worker))
        paused.process.send_signal(signal.SIGSTOP)
        assert not json.loads(other.get("/api/v1/jobs")[1])["complete"]
        eventually(lambda: held_by(other) == ALL, 60)
        report(1)
        assert select(other, "SELECT count(*) > 0 FROM records") == [(True,)]  # forces a commit
        paused.process.send_signal(signal.SIGCONT)
        eventually(lambda: "lost partition" in paused.log)
        load.flows()
    together = Together(collectors[0], workers, 4)
    load.audit(together, besides=sum(len(batch) for timeline in timelines for batch in timeline))
    for worker in workers:
        explained = finitewatch("explain", "a/7", "--url", worker.url, "--format", "json")
        [incident] = json.loads(explained.stdout)["incidents"]
        origin = incident["origin"]
        assert (origin["rank"], origin["step"], origin["phase"]) == (1, 5, "input")
        assert (origin["certain"], incident["incident_id"]) == (True, before["incident_id"])
        listed = finitewatch("status", "--url", worker.url, "--format", "json")
        assert len(json.loads(listed.stdout)["jobs"]) == 10
        assert b"On rank 1 at step 5" in worker.get(f"/?job={quote('a/7')}")[1]
        assert b"?job=job7" in worker.get("/")[1]
        assert "Traceback" not in worker.log
    assert together.metrics().total("incident_info", job_id="a/7") == 1
    assert not (cluster.folder / "unused").exists()


@pytest.mark.thorough
def test_a_worker_that_stops_hands_its_partitions_over(cluster):
    staying, leaving = cluster.member("all").start(), cluster.member("worker").start()
    Together(staying, [staying, leaving], 4)
    with Load(staying.endpoint, clients=4, jobs=4) as load:
        load.flows()
        assert leaving.stop() == 0
    load.audit(Together(staying, [staying], 4))
    assert "lost partition" not in staying.log + leaving.log
    staying.stop()
    sql = "SELECT count(*), count(DISTINCT record_id) FROM records"
    alone = finitewatch("query", "--data-dir", cluster.folder / "shared", "--format", "csv", sql)
    total = sum(load.acknowledged) + 1
    assert alone.stdout.splitlines()[1] == f"{total},{total}"
    page = (Path(__file__).parents[3] / "docs/reference/history.md").read_text()
    example, *_, listing = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    listing, names = listing.replace("/shared/finitewatch", str(cluster.folder / "shared")), {}
    exec(re.sub(r"folder = .*\nlisted = .*\n", listing, example), names)  # noqa: S102
    assert names["records"].collect().height == total


def test_one_nats_server_may_die_and_without_a_quorum_nothing_is_acknowledged(cluster, nats):
    daemon = cluster.member("all").start()
    with Load(daemon.endpoint, clients=4, jobs=4) as load:
        load.flows()
        nats.kill(0)
        before = load.acknowledged
        eventually(lambda: all(map(int.__gt__, load.acknowledged, before)), 90)
        nats.kill(1)
        eventually(lambda: daemon.get("/-/ready")[0] == 503)
        # The load may still get answers for what a quorum had stored, so use new clients.
        with ExitStack() as stack:
            late = [
                stack.enter_context(Client(daemon.endpoint, job_id=f"job{n}")) for n in range(4)
            ]
            for client in late:
                client.observe("late", np.ones(1))
            assert not any(client.flush(1) for client in late)
            eventually(lambda: not held_by(daemon))
            assert [client.stats.acknowledged for client in late] == [0] * 4
            nats.start(0, 1)
            eventually(lambda: daemon.get("/-/ready")[0] == 200, 120)
            assert all(client.flush(90) for client in late)
    load.audit(Together(daemon, [daemon], 4), besides=4)
