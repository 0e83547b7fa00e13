import json
import math
import signal
import subprocess
import sys

import zmq

from finitewatch import Client
from tests.rig.daemon_process import finitewatch
from tests.rig.waiting import eventually


def test_kernel_names_stay_with_their_points_when_one_level_is_invalid(serve):
    daemon = serve(draws=True)
    with Client(daemon.endpoint, job_id="a/roofline") as client:
        client.send(
            {
                "kernel": ["first", "middle", "last"],
                "duration_ns": 1000,
                "flops": [100, 200, 300],
                "dram_bytes": [100, 100, 100],
                "l2_bytes": [10, math.nan, 10],
            }
        )
    report = daemon.roofline("a/roofline")
    assert {
        (kernel["kernel"], level): (point["intensity"], point["excluded"])
        for kernel in report["kernels"]
        for level, point in kernel["levels"].items()
    } == {
        ("first", "dram"): (1, None),
        ("first", "l2"): (10, None),
        ("middle", "dram"): (2, None),
        ("middle", "l2"): (None, "invalid_bytes"),
        ("last", "dram"): (3, None),
        ("last", "l2"): (30, None),
    }
    warning = "middle: no point for l2: l2_bytes was NaN in every launch"
    assert report["warnings"] == [warning]
    assert "'l2_bytes' is NaN (input), first in kernel 'middle'" in daemon.log
    shown = finitewatch("roofline", "--job-id", "a/roofline", "--url", daemon.url)
    assert f"warning: {warning}" in shown.stderr
    assert [line.split()[-2:] for line in shown.stdout.splitlines() if "last" in line] == [
        ["3", "30"]
    ]


def test_bad_batches_get_readable_refusals_and_the_daemon_goes_on(serve, caplog):
    daemon = serve()
    with Client(daemon.endpoint, job_id="job") as client:
        client.send({"name": ["a", "b"]})
        client.send({"kernel": ["a", "b", "c"], "hits": [1, "many", 3]})
        for kernel in ("good", None, "good"):
            client.send({"kernel": [kernel, "good"]})
        for flops in (1, "many", 3):
            with client.kernel("timed", flops=flops):
                pass
        assert not client.flush(30)
        assert client.flush(30)
        stats = client.stats
    assert (stats.acknowledged, stats.refused) == (6, 8)
    assert "no `kernel` column" in stats.refusals[0].detail
    assert "'hits' holds text" in stats.refusals[1].detail
    assert "no `kernel` column" in caplog.text

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 30_000
        socket.connect(daemon.endpoint)
        envelope = b'{"v":1,"type":"kernels","sender":"raw","seq":0,"floor":0,"rows":5}'
        socket.send_multipart([envelope, b'{"job_id":"job","node":"n"}', b"no Arrow"])
        reply = json.loads(socket.recv())
        assert (reply["type"], reply["seq"], reply["reason"]) == ("refusal", 0, "not_arrow")
        socket.send(b"\xff\x00")
        assert "the envelope is not JSON" in json.loads(socket.recv())["detail"]

    scraped = daemon.metrics()
    refusals = {k: n for k, n in scraped.by("refused_messages_total", "reason").items() if n}
    assert refusals == {"no_kernel": 2, "bad_column": 2, "not_arrow": 1, "bad_message": 1}
    assert scraped.total("records_total", outcome="refused") == 13
    assert scraped.total("kernel_records_total") == 6


FORKING_JOB = """
import multiprocessing, os, sys, warnings
import finitewatch

warnings.filterwarnings("ignore", ".*multi-threaded")
client = finitewatch.Client(sys.argv[1], job_id="job", close_timeout=30)

def work(name):
    client.send({"kernel": name})
    with client.kernel(name):
        pass

work("parent")
workers = [multiprocessing.get_context("fork").Process(target=work, args=["worker"]) for _ in "ab"]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
for name in ("child", None):
    if os.fork() == 0:
        sys.exit(name and work(name))
    assert os.wait()[1] == 0
work("parent")
raise SystemExit(7)
"""


def test_forked_children_and_exiting_jobs_deliver_each_record_once(serve):
    daemon = serve()
    job = subprocess.run(
        [sys.executable, "-c", FORKING_JOB, daemon.endpoint], capture_output=True, timeout=120
    )
    assert (job.returncode, job.stderr) == (7, b"")
    launches = daemon.metrics().by("kernel_launches_total", "kernel")
    assert launches == {"parent": 4, "worker": 4, "child": 2}
    assert daemon.jobs()["job"]["state"] == "ended"


def test_drops_behind_a_stalled_daemon_are_exported_and_its_series_then_expire(serve):
    daemon = serve(config="jobs: {expire_after_seconds: 1}")
    with Client(daemon.endpoint, job_id="job", buffer_bytes=100_000) as client:
        assert client.flush(30)
        daemon.process.send_signal(signal.SIGSTOP)
        for _ in range(100):
            client.send({"kernel": "k", "x": [1.0] * 1000})
        daemon.process.send_signal(signal.SIGCONT)
        assert client.flush(30)
        scraped = daemon.metrics()
    assert scraped.total("dropped_records_total", job_id="job") == client.stats.dropped > 0
    assert scraped.total("records_total") == 100_000
    eventually(lambda: 'job_id="job"' not in daemon.metrics().text)


def test_routes(serve):
    daemon = serve()
    assert b"No job has sent anything" in daemon.get("/")[1]
    with Client(daemon.endpoint, job_id="<b>\n%2F") as client:
        assert client.flush(30)
    assert daemon.roofline("<b>\n%2F")["kernels"] == []
    assert daemon.records("<b>\n%2F", "quarantine").num_rows == 0
    assert b"&lt;b&gt;" in daemon.get("/")[1]
    job = "/api/v1/jobs/%3Cb%3E%0A%252F"
    assert daemon.get(f"{job}/roofline?format=png")[1].startswith(b"\x89PNG")
    for path, status in [
        ("/-/healthy", 200),
        (f"{job}/records?set=dirty", 400),
        ("/api/v1/jobs/nobody/roofline", 404),
    ]:
        assert daemon.get(path)[0] == status


POOLED_JOB = """
import multiprocessing, sys
import finitewatch

client = finitewatch.Client(job_id="job", close_timeout=30)

def work():
    client.send({"kernel": "worker"})

if __name__ == "__main__":
    for method in ("forkserver", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start()
        worker.join()
"""


def test_workers_that_import_the_job_anew_deliver_too(serve, tmp_path, monkeypatch):
    daemon = serve()
    monkeypatch.setenv("FINITEWATCH_ENDPOINT", daemon.endpoint)
    (tmp_path / "job.py").write_text(POOLED_JOB)
    subprocess.run([sys.executable, tmp_path / "job.py"], check=True, timeout=120)
    assert daemon.jobs()["job"]["records"] == 2
