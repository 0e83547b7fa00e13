import math
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from finitewatch import Client
from finitewatch.agent.client import outbox, sender
from tests.rig.peer import Peer
from tests.rig.waiting import eventually


@pytest.fixture
def peer():
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        peer = Peer(folder)
        yield peer
        peer.crash()


@pytest.fixture
def connect(peer):
    clients = []

    def make(**options):
        clients.append(Client(peer.endpoint, **{"job_id": "job", "close_timeout": 0} | options))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def long_linger(monkeypatch):
    for module in (outbox, sender):
        monkeypatch.setattr(module, "LINGER_SECONDS", 3600)


def delivered(client, peer):
    """Closes a client that has a long close_timeout, and returns all that it sent."""
    with ThreadPoolExecutor() as pool:
        pool.submit(client.close)
        return peer.until_goodbye()


def rows_of(messages):
    return [row for message in messages for row in message.rows]


def test_small_sends_are_copied_and_batched_between_hello_and_goodbye(peer, connect, long_linger):
    client = connect(close_timeout=60, rank=np.int64(3), variables={"clock": np.float32(2)})
    values = np.zeros(1)
    for index in range(50):
        values[0] = index
        assert client.send({"kernel": "k", "x": values})
    hello, batch, goodbye = delivered(client, peer.listen())
    assert [m.envelope["type"] for m in (hello, batch, goodbye)] == ["hello", "kernels", "goodbye"]
    assert [row["x"] for row in batch.rows] == list(range(50))
    assert batch.source.items() >= {"job_id": "job", "rank": 3, "variables": {"clock": 2}}.items()
    assert (client.stats.acknowledged, client.stats.pending) == (50, 0)


def test_a_large_table_travels_in_parts(peer, connect):
    client = connect(close_timeout=60)
    client.send({"kernel": "k" * 1000, "x": np.arange(20_000)})
    messages = delivered(client, peer.listen())
    assert [row["x"] for row in rows_of(messages)] == list(range(20_000))
    assert max(len(message.rows) for message in messages) < 1100


def test_a_batch_is_resent_under_its_number_until_it_is_answered(peer, connect, monkeypatch):
    monkeypatch.setattr(sender, "_RESEND_SECONDS", (0.05, 60))
    client = connect()
    client.send({"kernel": "k"})
    first = peer.listen().receive("kernels")
    peer.reply(first, "no reply at all")
    peer.crash()
    assert not client.flush(0.05)
    again = peer.listen().receive("kernels")
    assert (again.envelope["seq"], again.rows) == (first.envelope["seq"], first.rows)
    peer.ack(again)
    assert client.flush(30)


def test_an_unanswered_batch_is_resent_on_a_live_connection_too(peer, connect):
    connect().send({"kernel": "k"})
    peer.listen()
    assert peer.receive("kernels").envelope["seq"] == peer.receive("kernels").envelope["seq"]


def test_an_idle_client_sends_heartbeats(peer, connect, monkeypatch):
    monkeypatch.setattr(sender, "HEARTBEAT_SECONDS", 0.05)
    connect()
    assert peer.listen().receive("heartbeat").envelope["seq"] == 1


@pytest.mark.parametrize("timed", [False, True])
def test_an_invalid_record_does_not_linger(peer, connect, long_linger, timed):
    client = connect()
    peer.ack(peer.listen().receive())
    assert client.flush(30)
    for value in (1.0, np.float32("nan")):
        if timed:
            with client.kernel("k", x=value):
                pass
        else:
            client.send({"kernel": "k", "x": float(value)})
    assert repr([row["x"] for row in peer.receive("kernels").rows]) == "[1.0, nan]"


def test_an_invalid_record_overtakes_a_backlog(peer, connect):
    client = connect()
    for _ in range(30):
        client.send({"kernel": "k" * 1000, "x": np.ones(100)})
    client.send({"kernel": "bad", "x": math.inf})
    peer.listen()
    seen = set()
    while (message := peer.receive("kernels")).rows[0]["kernel"] != "bad":  # with no ack given
        seen.add(message.envelope["seq"])
    assert len(seen) < 10


def test_with_the_daemon_down_drops_are_counted_and_the_first_invalid_records_kept(
    peer, connect, caplog
):
    client = connect(buffer_bytes=100_000, close_timeout=60)
    accepted = [client.send({"kernel": "k", "n": -1, "x": np.ones(100)}) for _ in range(200)]
    for n in range(300):
        client.send({"kernel": "k", "n": n, "x": [1.0, math.nan, 1.0]})
    stats = client.stats
    assert accepted[0] and not accepted[-1]
    assert stats.pending + stats.dropped == 20_900
    assert stats.pending * 21 < 100_000
    assert caplog.text.count("dropped") == 1

    messages = delivered(client, peer.listen())
    kept = sorted(row["n"] for row in rows_of(messages) if math.isnan(row["x"]))
    assert 10 < len(kept) < 300
    assert kept == list(range(len(kept)))
    assert len(rows_of(messages)) + messages[-1].envelope["dropped"] == 20_900


def test_timed_launches_keep_to_the_budget_too(connect):
    client = connect(buffer_bytes=300_000)
    for _ in range(50_000):
        with client.kernel("k", flops=1):
            pass
    stats = client.stats
    assert stats.pending + stats.dropped == 50_000
    assert stats.pending < 15_000


def test_a_blocking_client_waits_and_drops_nothing(peer, connect):
    client = connect(block=True, buffer_bytes=100_000, close_timeout=60)

    def job():
        for _ in range(100):
            client.send({"kernel": "sent", "x": np.ones(1000)})
        for _ in range(20_000):
            with client.kernel("timed"):
                pass
        client.close()

    thread = threading.Thread(target=job)
    thread.start()
    eventually(lambda: client.stats.pending >= 4000)
    assert client.stats.pending < 7000
    assert len(rows_of(peer.listen().until_goodbye())) == 120_000
    thread.join()
    assert client.stats.dropped == 0


def test_kernel_times_its_block_and_skips_one_that_raises(peer, connect):
    client = connect(close_timeout=60)
    with client.kernel("gemm", flops=np.int64(8), precision="fp32"):
        threading.Event().wait(0.01)
    with pytest.raises(KeyError), client.kernel("failed"):
        raise KeyError
    with pytest.raises(TypeError, match=r"torch\.cuda\.Stream"):
        client.kernel("k", stream=0)
    (row,) = rows_of(delivered(client, peer.listen()))
    assert row.pop("duration_ns") >= 10**7
    assert row == {"kernel": "gemm", "time_source": "host", "flops": 8, "precision": "fp32"}


@pytest.mark.parametrize(
    "given",
    [
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [{"a": 1}, {"b": 2}, {"a": 3}],
        [{"a": 1}, {"a": 2, "b": 3}, {}],
    ],
)
def test_a_timed_launch_has_its_own_columns_and_no_neighbours(peer, connect, long_linger, given):
    client = connect(close_timeout=60)
    for index, columns in enumerate(given):
        with client.kernel(str(index), **columns):
            pass
    rows = sorted(rows_of(delivered(client, peer.listen())), key=lambda row: row["kernel"])
    assert [{name: row[name] for name in row.keys() & {"a", "b"}} for row in rows] == given


def test_threads_may_share_a_client(peer, connect):
    client = connect(close_timeout=60)

    def work(index):
        for _ in range(200):
            client.send({"kernel": "sent", "thread": index})
            with client.kernel("timed", thread=index):
                pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    rows = rows_of(delivered(client, peer.listen()))
    assert sorted(row["thread"] for row in rows) == sorted(list(range(4)) * 400)


def test_a_closed_client_drops_and_does_not_raise(connect):
    client = connect()
    client.close()
    assert not client.send({"kernel": "k", "x": math.nan})
    assert not client.flush(30)
    assert client.stats.dropped == 1


def test_a_bad_argument_raises_but_a_bad_environment_does_not(monkeypatch, caplog):
    with pytest.raises(ValueError, match="tcp://HOST:PORT"):
        Client("http://localhost:19411")
    monkeypatch.setenv("FINITEWATCH_ENDPOINT", "nonsense")
    monkeypatch.setenv("FINITEWATCH_CEILINGS", "nowhere.json")
    with Client() as client:
        client.send({"kernel": "k"})
        assert not client.flush(30)
    assert client.stats.dropped == 1
    assert "cannot send to nonsense" in caplog.text
    assert "nowhere.json" in caplog.text


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_a_job_exits_and_says_what_was_lost_when_the_daemon_is_down(peer):
    result = run_python(
        f"import finitewatch; finitewatch.Client({peer.endpoint!r}).send({{'kernel': ['a', 'b']}})"
    )
    assert result.returncode == 0
    assert "acknowledged 0 records; 2 were dropped" in result.stderr


def test_a_job_imports_neither_polars_nor_the_daemon(peer):
    result = run_python(f"""
import sys, finitewatch
assert not {{"pyarrow", "zmq", "numpy"}} & set(sys.modules)
finitewatch.Client
assert "asyncio" not in sys.modules
finitewatch.Client({peer.endpoint!r}, close_timeout=0).send({{"kernel": "k"}})
assert not {{"polars", "pydantic", "finitewatch.daemon"}} & set(sys.modules)
""")
    assert result.returncode == 0, result.stderr


def test_a_signal_handler_can_close_a_client_in_the_middle_of_a_send(peer, connect):
    client = connect(close_timeout=60)
    client.send({"kernel": "k"})
    with ThreadPoolExecutor() as pool:
        received = pool.submit(peer.listen().until_goodbye)
        with client._sender._outbox.changed:  # as when the handler has interrupted `send`
            client.close()
    assert len(rows_of(received.result())) == client.stats.acknowledged == 1


def test_the_background_thread_imports_nothing_that_a_fork_could_interrupt(peer):
    result = run_python(f"""
import sys, finitewatch
client = finitewatch.Client({peer.endpoint!r}, close_timeout=0)
before = set(sys.modules)
with client.kernel("k", flops=1.0):
    pass
client.flush(0.3)
assert set(sys.modules) == before, set(sys.modules) - before
""")
    assert result.returncode == 0, result.stderr
