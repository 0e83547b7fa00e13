import csv
import json
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from tests.rig.daemon_process import finitewatch
from tests.rig.waiting import eventually

LEVELS = {"hbm": "dram", "l2": "l2", "l1": "l1", "lds": "lds"}


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def as_the_profiler_puts_it(kernel):
    flops = kernel["flops_by_precision"]
    points = {theirs: kernel["levels"][ours] for theirs, ours in LEVELS.items()}
    return {
        "calls": kernel["launches"],
        "mean_duration": kernel["mean_seconds"] * 1e9,
        "valu_flops": flops["fp16"] + flops["fp32"] + flops["fp64"],
        "total_flops": kernel["mean_flops"],
        "gflops": kernel["flop_rate"] / 1e9,
        **{
            f"mfma_flops_{name.replace('fp', 'f')}": flops[f"matrix_{name}"]
            for name in ("fp16", "bf16", "fp32", "fp64")
        },
        **{f"{level}_bytes": point["mean_bytes"] for level, point in points.items()},
        **{f"ai_{level}": points[level]["intensity"] for level in ("hbm", "l2", "l1")},
    }


def ceilings_as_the_profiler_puts_them(ceilings, precision):
    units = [precision, f"matrix_{precision}"]
    return {
        "valu_peak": ceilings["compute"][units[0]] / 1e9,
        "mfma_peak": ceilings["compute"][units[1]] / 1e9,
        **{f"{theirs}_bw": ceilings["bandwidth"][ours] / 1e9 for theirs, ours in LEVELS.items()},
        **{
            f"{theirs}_ridge": max(ceilings["ridges"][unit][ours] for unit in units)
            for theirs, ours in LEVELS.items()
        },
    }


@pytest.mark.parametrize(("name", "records"), [("mixbench_mi200", 167), ("vcopy_mi200", 3)])
def test_a_real_capture_gives_the_expected_roofline(captures, serve, name, records):
    folder, daemon = captures / "amd" / name, serve()
    sent = finitewatch("send", folder, "--to", daemon.endpoint, "--format", "json")
    assert sent.returncode == 0, sent.stderr
    assert json.loads(sent.stdout)["sent"][0]["records"] == records
    assert daemon.metrics().by("kernel_records_total", "job_id", "node") == {
        (name, "node0"): records
    }

    report = daemon.roofline(name)
    expected = defaultdict(dict)
    for row in read_csv(folder / "expected_roofline.csv"):
        expected[row["scope"]][row["quantity"]] = float(row["value"])
    kernels = {kernel["kernel"]: kernel for kernel in report["kernels"]}
    numbers = {row["name"]: row["kernel"] for row in read_csv(folder / "kernels.csv")}
    assert kernels.keys() == numbers.keys()
    for kernel, number in numbers.items():
        wanted = pytest.approx(expected[f"kernel:{number}"], rel=1e-9, abs=0)
        assert as_the_profiler_puts_it(kernels[kernel]) == wanted
    for precision in ("fp32", "fp64"):
        wanted = pytest.approx(expected[f"ceiling:0:{precision.upper()}"], rel=1e-9)
        assert ceilings_as_the_profiler_puts_them(report["ceilings"], precision) == wanted

    assert daemon.stop() == 0
    (written,) = (daemon.data_dir / "rooflines").iterdir()
    assert json.loads((written / "latest.json").read_text()) == report
    assert "FLOP/byte" in "".join(ElementTree.parse(written / "latest.svg").getroot().itertext())


def test_another_architecture_gets_no_figures_from_the_gfx90a_pack(captures, serve):
    daemon = serve()
    folder = captures / "amd" / "vcopy_mi300x"
    assert finitewatch("send", folder, "--to", daemon.endpoint, "--job-id", "j").returncode == 0
    (kernel,) = daemon.roofline("j")["kernels"]
    assert (kernel["launches"], kernel["mean_seconds"], kernel["mean_flops"]) == (3, 0, None)
    assert kernel["levels"]["dram"]["excluded"] == "zero_duration"
    assert "no pack computes FLOPs from these gfx942" in daemon.roofline("j")["warnings"][0]
    eventually(lambda: list(daemon.data_dir.glob("rooflines/*/latest.svg")))
