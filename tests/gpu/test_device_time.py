"""Needs pyzmq, pyarrow and PyTorch or CuPy, but no Polars. Run with `make gpu`."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from finitewatch import Client
from finitewatch.reports.roofline.measure_gpu import measure_gpu
from tests.rig.peer import Peer

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.zeros(1, device="cuda")
    return torch


@pytest.fixture
def watched(torch):
    """A client, and a function that closes it and returns its source and its records."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        peer = Peer(folder).listen()
        received = pool.submit(peer.until_goodbye)
        client = Client(peer.endpoint, job_id="job", close_timeout=30)

        def finish():
            client.close()
            messages = received.result()
            return messages[0].source, [row for message in messages for row in message.rows]

        yield client, finish
        client.close()
        received.result()
        peer.crash()


def test_a_stream_gives_the_devices_time_without_waiting_for_it(torch, watched):
    client, finish = watched
    a, stream = torch.randn(8192, 8192, device="cuda"), torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        out = a @ a
        start.record()
        for _ in range(10):
            with client.kernel("gemm", stream=stream, flops=2 * 8192**3):
                torch.matmul(a, a, out=out)
        end.record()
    assert not end.query()
    source, rows = finish()
    end.synchronize()
    assert [row["time_source"] for row in rows] == ["device"] * 10
    total_ms = sum(row["duration_ns"] for row in rows) / 1e6
    assert total_ms == pytest.approx(start.elapsed_time(end), rel=0.02)
    assert source["gpu_model"] == torch.cuda.get_device_name()
    assert str(torch.cuda.get_device_properties(0).uuid) in source["gpu_uuid"]


def test_graph_capture_is_neither_timed_nor_broken(torch, watched):
    client, finish = watched
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    outer = torch.cuda.current_stream()
    with client.kernel("before", stream=outer):
        x += 1
    with torch.cuda.graph(graph):
        with client.kernel("captured", stream=torch.cuda.current_stream()):
            x += 1
        client.flush(0.3)
    with client.kernel("replay", stream=outer):
        graph.replay()
    assert x.tolist() == [2] * 4
    assert [row["kernel"] for row in finish()[1]] == ["before", "replay"]


def test_a_cupy_stream_is_timed_too(watched):
    cupy = pytest.importorskip("cupy")
    client, finish = watched
    for stream in (cupy.cuda.Stream(), cupy.cuda.get_current_stream()):
        with stream, client.kernel("fill", stream=stream):
            cupy.ones(1 << 24)
    rows = finish()[1]
    assert [(row["time_source"], row["duration_ns"] > 0) for row in rows] == [("device", True)] * 2


def test_the_gpus_roof_is_measured_in_base_units(torch):
    roof = measure_gpu(2)
    print(roof)
    assert 5e10 < roof.bandwidth["dram"] < 1e14
    assert 1e10 < roof.compute["matrix_fp64"] < roof.compute["matrix_fp16"] < 1e17
    assert torch.get_float32_matmul_precision() == "highest"
