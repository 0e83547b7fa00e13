import gzip
import json

import pytest

from finitewatch.files.readers import files
from finitewatch.files.readers.errors import ReadError
from tests.rig.files import opened, written

SHAPES = {"Input Dims": [[2, 4], [4, 8]], "Input type": ["float", "float"], "External id": 5}
TRACE = {
    "host_name": "secret-host",
    "environment": {"TOKEN": "secret-token"},
    "traceEvents": [
        {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1, "dur": 9, "args": SHAPES},
        {"ph": "X", "cat": "kernel", "name": "main", "dur": 3.0, "args": {"External id": 5}},
        {
            "ph": "X",
            "cat": "kernel",
            "name": "é",
            "dur": 1,
            "args": {"External id": 5, "secret": 1},
        },
        {"ph": "X", "cat": "gpu_memcpy", "name": "secret copy", "dur": 1},
        {"ph": "M", "name": "process_name", "args": {"name": "secret-user"}},
    ],
    "deviceProperties": [{"id": 0, "name": "NVIDIA L40S", "uuid": "secret-uuid"}],
    "distributedInfo": {"rank": 3, "pg_config": "secret"},
}
TEXT = json.dumps(TRACE, indent=1, ensure_ascii=False)
OF_2021 = (
    TEXT.replace("cpu_op", "Operator")
    .replace('"kernel"', '"Kernel"')
    .replace("Input Dims", "Input dims")
    .replace("deviceProperties", "computeProperties")
    .replace('"secret": 1', '"blocks per SM": N/A')
    .replace('"External id": 5,', '"external id": 5,')
)


@pytest.mark.parametrize("block_bytes", [1 << 20, 7])
@pytest.mark.parametrize("content", [TEXT, OF_2021, gzip.compress(TEXT.encode())], ids=list("abc"))
def test_kernels_share_their_operators_cost_and_nothing_else_leaves(
    tmp_path, monkeypatch, content, block_bytes
):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    capture = opened(written(tmp_path, {"trace": content}))
    found = {name: capture.records[name] for name in ("kernel", "duration_ns", "flops")}
    assert found == {"kernel": ["main", "é"], "duration_ns": [3000, 1000], "flops": [96, 32]}
    assert (capture.machine.gpu_model, capture.machine.rank) == ("NVIDIA L40S", 3)
    assert "secret" not in repr((capture.records, capture.machine))


def test_a_bare_list_of_the_oldest_profiler_gives_its_device_times(tmp_path):
    events = [
        {"name": "mm", "ph": "X", "ts": 0, "dur": 2, "pid": f"{where} functions", "args": {}}
        for where in ("CPU", "CUDA")
    ]
    records = opened(written(tmp_path, {"t.json": json.dumps(events)})).records
    assert (records["kernel"], records["time_source"]) == (["mm"], ["device"])


def test_a_trace_cut_anywhere_is_refused_with_its_line(tmp_path):
    for end in range(TEXT.index("traceEvents") + 13, len(TEXT), 11):
        with pytest.raises(ReadError, match=r"t.json:\d+: not valid JSON: it ends early"):
            opened(written(tmp_path, {"t.json": TEXT[:end]}))


def test_a_kernel_without_a_duration_is_an_error(tmp_path):
    with pytest.raises(ReadError, match=r"t.json:\d+: the event cannot be read: it lacks 'dur'"):
        opened(written(tmp_path, {"t.json": TEXT.replace('"dur": 3.0', '"x": 3')}))
