import math
from dataclasses import replace

import numpy as np
import pyarrow as pa

from finitewatch.history.archive import Archive
from finitewatch.history.store import Store
from finitewatch.stages import pipeline
from finitewatch.wire.batches import decode_batch
from tests.rig.offline import Offline


def in_arrows_pool(body):
    buffer = pa.allocate_buffer(len(body))
    memoryview(buffer).cast("B")[:] = body
    return decode_batch(buffer)


def test_a_kept_name_or_invalid_value_does_not_hold_its_batch(monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "decode_batch", in_arrows_pool)
    run, archive = Offline(), Archive(Store(tmp_path), print)
    archive.only_invalid = True
    policy = replace(run.policy, recent_bytes=200_000)
    run.pipeline = pipeline.Pipeline(run.catalog, policy, keeper=archive)
    before = pa.total_allocated_bytes()
    for number in range(10):
        values = np.append(np.ones(9999), math.nan)
        entry = run.send({"kernel": f"a kernel with a long name {number}", "counter": values})
        run.snapshot()
    assert run.records("quarantine").height == 10
    assert pa.total_allocated_bytes() - before < len(entry.body)
