"""What a real daemon does with too much."""

import json
import re
import resource
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zmq

from finitewatch import Client
from tests.rig.load import select
from tests.rig.marks import thorough
from tests.rig.waiting import eventually


def stream(compression=None, **columns):
    table, sink = pa.table(columns), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def memory(daemon, field):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) << 10


def test_small_frames_that_decode_to_gigabytes_are_refused_under_a_memory_cap(serve):
    names = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int8), ["k" * 50_000])
    piece = pa.chunked_array([pa.array(["k" * 60_000] * 300)] * 120)
    traps = [
        (stream("zstd", kernel=piece), "compressed"),
        (stream(kernel=pa.nulls(2_000_000_000)), "rows"),
        (stream(kernel=names), "when decoded"),
        (stream(kernel=["k"] * 20_000, precision=names), "when decoded"),
    ]
    assert all(len(frame) < 1 << 20 for frame, _ in traps)
    daemon = serve()
    with Client(daemon.endpoint, job_id="good") as client:
        client.send({"kernel": "k", "flops": 1})
        assert client.flush(30)
        daemon.metrics()
        peak, cap = memory(daemon, "VmHWM"), memory(daemon, "VmData") + (256 << 20)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (cap, cap))
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo, socket.linger = 30_000, 0
            socket.connect(daemon.endpoint)
            for seq, (frame, detail) in enumerate(traps):
                envelope = {"v": 1, "type": "kernels", "sender": "raw", "seq": seq, "floor": 0}
                source = b'{"job_id":"trap","node":"n"}'
                socket.send_multipart([json.dumps(envelope).encode(), source, frame])
                assert detail in json.loads(socket.recv())["detail"]
        client.send({"kernel": "k", "flops": 1})
        assert client.flush(30)
    assert daemon.jobs()["good"]["records"] == 2
    assert memory(daemon, "VmHWM") < peak + (100 << 20)


def test_a_flood_is_held_back_while_a_quiet_job_gets_through(serve):
    limit = 2 << 20
    daemon, stop = serve(config=f"journal: {{max_lag_bytes: {limit}}}"), threading.Event()
    table = pa.table({"kernel": ["k"] * 20_000} | {f"c{n}": np.ones(20_000) for n in range(3)})

    def flood():
        with Client(daemon.endpoint, job_id="flood", close_timeout=0) as client:
            while not stop.wait(0.005):
                client.send(table)

    threads = [threading.Thread(target=flood) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: daemon.metrics().total("waiting_bytes") > 0)
        with Client(daemon.endpoint, job_id="quiet") as client:
            for _ in range(5):
                client.send({"kernel": "k"})
                assert client.flush(30)
                scraped = daemon.metrics()
                assert scraped.total("journal_lag_bytes") < 5 * limit
        assert eventually(lambda: daemon.jobs()["quiet"]["records"] == 5)
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_a_job_too_many_is_told_so_and_gets_in_when_another_ends(serve):
    daemon = serve(config="jobs: {max_jobs: 1}")
    with Client(daemon.endpoint, job_id="first") as first:
        first.send({"kernel": "k"})
        assert first.flush(30)
        daemon.jobs()
        with Client(daemon.endpoint, job_id="second") as second:
            second.send({"kernel": "refused"})
            assert not second.flush(30)
            assert second.stats.refusals[-1].reason == "too_many_jobs"
            first.close()
            eventually(lambda: daemon.jobs()["first"]["state"] == "ended")
            second.send({"kernel": "taken"})
            assert second.flush(30)
    assert select(daemon, "SELECT kernel FROM records WHERE job_id = 'second'") == [("taken",)]


FATAL_STAGE = """
import os
from finitewatch.stages import message

def decode_all(bodies, decode=message.decode_all):
    return os._exit(139) if any(b"poison" in body for body in bodies) else decode(bodies)

message.decode_all = decode_all
"""
FATAL_COMMIT = """
import os
from finitewatch.history import writer

def write_file(store, table, frame, known, text, write=writer.write_file):
    if table == "records" and "poison" in text["kernel"].to_pylist():
        os._exit(139)
    return write(store, table, frame, known, text)

writer.write_file = write_file
"""


@pytest.mark.parametrize("fault", [FATAL_STAGE, thorough(FATAL_COMMIT)], ids=["stage", "commit"])
def test_a_batch_that_kills_the_process_is_set_aside_and_its_neighbours_are_not(
    serve, tmp_path, monkeypatch, fault
):
    daemon = serve()
    with Client(daemon.endpoint, job_id="job") as client:
        for kernel in ("before", "poison", "after"):
            client.send({"kernel": kernel})
            assert client.flush(30)
    daemon.jobs()
    daemon.kill()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(fault)
    (tmp_path / "config.yaml").write_text("journal: {checkpoint_seconds: 0.1}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    for _ in range(3):
        assert daemon.spawn().wait(60) == 139
    daemon.start()
    assert select(daemon, "SELECT kernel FROM records ORDER BY 1") == [("after",), ("before",)]
    assert select(daemon, "SELECT records, 'poison' IN batch::VARCHAR FROM set_aside") == [
        (1, True)
    ]
    assert daemon.metrics().total("records_total", outcome="set_aside") == 1
