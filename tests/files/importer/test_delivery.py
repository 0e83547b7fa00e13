import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from finitewatch.files.importer import delivery, spool
from finitewatch.files.importer.delivery import Delivery, DeniedError, RefusalError
from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.folders import capture_in_file
from tests.rig.files import written
from tests.rig.peer import Peer


@pytest.fixture
def peer():
    with tempfile.TemporaryDirectory() as folder:  # short, as a socket's path must be
        peer = Peer(folder)
        yield peer
        peer.crash()


@pytest.fixture
def delivering(peer, tmp_path, monkeypatch):
    """Sends three batches of one record from another thread."""
    monkeypatch.setattr(spool, "_BATCH_BYTES", 1)
    path = written(tmp_path, {"a.csv": "kernel\na\nb\nc\n"})

    @contextmanager
    def start():
        with spool.Spool() as held:
            spooled = held.add(capture_in_file(path), "job", ReadContext())
            with Delivery(peer.endpoint, spooled, "me") as sending, ThreadPoolExecutor() as pool:
                yield sending, pool.submit(sending.send, lambda waited: waited < 20)

    return start


def numbers(message):
    return tuple(message.envelope[key] for key in ("sender", "seq", "floor", "rows"))


def test_batches_go_one_at_a_time_and_keep_their_numbers_when_resent(peer, delivering, monkeypatch):
    monkeypatch.setattr(delivery, "_RESEND_SECONDS", (0.05, 0.05))
    with delivering() as (sending, result):
        peer.listen()
        assert [numbers(peer.receive("kernels")) for _ in range(2)] == [("me", 1, 1, 1)] * 2
        peer.crash()
        peer.listen()
        kernels = {}
        while len(kernels) < 3:
            message = peer.receive("kernels")
            kernels[numbers(message)] = message.rows[0]["kernel"]
            peer.ack(message)
        result.result()
    assert kernels == {("me", seq, seq, 1): name for seq, name in enumerate("abc", 1)}
    assert sending.acknowledged == 3


@pytest.mark.parametrize(
    ("reason", "error"), [("bad_column", RefusalError), ("too_many_jobs", DeniedError)]
)
def test_a_refusal_ends_the_delivery_with_the_daemons_words(peer, delivering, reason, error):
    with delivering() as (sending, result):
        peer.ack(peer.listen().receive("kernels"))
        refusal = {"v": 1, "type": "refusal", "seq": 2, "reason": reason, "detail": "why"}
        peer.reply(peer.receive("kernels"), json.dumps(refusal))
        with pytest.raises(error, match="why"):
            result.result()
    assert sending.acknowledged == 1
