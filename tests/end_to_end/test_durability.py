"""Nothing acknowledged is lost, and nothing counts twice."""

import random
import signal
import time
from contextlib import closing

import pytest

from finitewatch import Client
from tests.rig.daemon_process import DaemonProcess, finitewatch
from tests.rig.faults import FlakyProxy, SmallDisk
from tests.rig.load import ROWS, Load, batch, select
from tests.rig.marks import thorough
from tests.rig.waiting import eventually

# So that commits, compactions and new segments are under way at many of the kills.
BUSY = "journal: {checkpoint_seconds: 0.1, max_bytes: 4000000}"


@pytest.mark.parametrize(
    ("number", "times"), [(signal.SIGKILL, 6), thorough(signal.SIGKILL, 20), (signal.SIGTERM, 2)]
)
def test_each_record_is_kept_once_across_deaths_under_load(serve, number, times):
    daemon, moments = serve(config=BUSY), random.Random(5)
    with Load(daemon.endpoint) as load:
        for _ in range(times):
            if moments.random() < 0.8:
                load.flows()
            time.sleep(moments.uniform(0, 0.6))
            daemon.process.send_signal(number)
            assert daemon.process.wait(60) == (0 if number == signal.SIGTERM else -number)
            daemon.start()
    load.audit(daemon)


def test_a_full_disk_stops_acknowledgements_and_then_clears_by_itself(tmp_path):
    with closing(SmallDisk(tmp_path / "disk")) as disk:
        daemon = DaemonProcess(tmp_path, config=BUSY, data_dir=disk.folder / "data").start()
        try:
            with Load(daemon.endpoint) as load:
                for then_killed in (False, True):
                    load.flows()
                    disk.fill(daemon)
                    eventually(lambda: b"cannot append" in daemon.get("/-/ready")[1])
                    assert daemon.get("/-/ready")[0] == 503
                    scraped = daemon.metrics()
                    assert scraped.total("ready") == 0
                    assert sum(load.acknowledged) <= scraped.total("records_total")
                    assert daemon.jobs()["job0"]["records"] > 0
                    disk.free(daemon)
                    if then_killed:
                        daemon.kill()
                        daemon.start()
                    eventually(lambda: daemon.get("/-/ready")[0] == 200)
            load.audit(daemon)
        finally:
            daemon.kill()


def test_each_record_is_kept_once_across_dropped_connections(serve):
    daemon = serve(config=BUSY)
    with closing(FlakyProxy(daemon.endpoint, seed=5)) as proxy, Load(proxy.endpoint) as load:
        eventually(lambda: proxy.cuts >= 30, 90)
        proxy.is_flaky = False
    load.audit(daemon)
    assert daemon.metrics().total("duplicate_messages_total") > 0


def test_a_flipped_byte_costs_one_entry_and_a_torn_tail_nothing(serve):
    daemon = serve()
    with Client(daemon.endpoint, job_id="job") as client:
        for index in range(3):
            client.send(batch(index * ROWS) | {"kernel": f"kernel-{index}"})
            assert client.flush(30)
    daemon.kill()
    (path,) = (daemon.data_dir / "journal").iterdir()
    content = path.read_bytes()
    torn = content[content.rindex(b"FWJ1", 0, content.index(b"kernel-0")) :][:50]
    path.write_bytes(content.replace(b"kernel-1", b"kernel-3", 1) + torn)
    scraped = daemon.start().metrics()
    outcomes = scraped.by("records_total", "outcome")
    assert (outcomes["processed"], outcomes["lost"]) == (2 * ROWS, ROWS)
    assert scraped.total("journal_damaged_entries_total") == 1
    assert scraped.total("journal_torn_bytes") == 50
    assert f"{ROWS} records are lost" in daemon.log
    kept = select(daemon, "SELECT kernel, count(*) FROM records GROUP BY 1 ORDER BY 1")
    assert kept == [("kernel-0", ROWS), ("kernel-2", ROWS)]


def test_a_second_daemon_on_the_folder_is_refused(serve):
    daemon = serve()
    addresses = "--listen", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0"
    second = finitewatch("serve", "--data-dir", daemon.data_dir, *addresses)
    assert second.returncode == 2
    assert "another finitewatch is using" in second.stderr
    assert daemon.get("/-/ready")[0] == 200
