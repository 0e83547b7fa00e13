import numpy as np
import pytest
import torch

import finitewatch
from finitewatch.agent.client.client import InternalClient
from tests.rig.peer import Peer


def test_counts_reach_the_daemon_and_open_an_incident(daemon):
    logits = np.ones((4, 8), np.float16)
    with finitewatch.Client(daemon.endpoint, job_id="observed", rank=2) as client:
        client.observe("logits", logits, step=np.int64(16))
        logits[0, :3] = np.nan, np.inf, np.nan
        client.observe("logits", torch.from_numpy(logits), step=17)
        client.observe("labels", [1, 2, 3], phase="input")
        assert client.flush(30)
        assert client.stats.acknowledged == 3
    assert daemon.metrics().by("tensor_invalid_values_total", "phase", "kind") == {
        ("forward", "nan"): 2,
        ("forward", "posinf"): 1,
    }
    report = daemon.report("observed")
    assert report["headroom"]["ratio"] == 65504
    assert report["incidents"][0]["summary"].startswith(
        "On rank 2 at step 17, 2 NaN and 1 +Inf appeared in the observed tensor 'logits'"
    )


def test_wrong_arguments_raise_at_once(tmp_path):
    with finitewatch.Client(Peer(tmp_path).endpoint, close_timeout=0) as client:
        for options in ({"phase": "later"}, {"step": -1}):
            with pytest.raises(ValueError, match=next(iter(options))):
                client.observe("x", [1.0], **options)
        with pytest.raises(TypeError, match="array of numbers"):
            client.observe("x", ["text"])


def test_through_an_outage_memory_is_bounded_and_the_fault_still_arrives(tmp_path):
    peer = Peer(tmp_path)
    client = InternalClient(peer.endpoint, buffer_bytes=1 << 18, close_timeout=30)
    for turn in range(100_000):
        fault = {"fault_turn": turn, "fault_step": turn} if turn == 70_000 else {}
        masks = {"record": "tensor", "role": "counted", "phase": "forward", "neginf": 9}
        client.send_tensor_records([masks, {"record": "step", "turn": turn, "step": turn} | fault])
    stats = client.stats
    assert stats.pending < 10_000
    assert stats.pending + stats.dropped == 200_000
    peer.listen()
    client.abandon()
    rows = [row for message in peer.until_goodbye() for row in message.rows]
    assert [row["step"] for row in rows if row.get("fault_turn")] == [70_000]
