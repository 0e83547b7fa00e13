import json
import re
from pathlib import Path

import pytest

from tests.rig.commands import as_json, invoke, read_csv, values
from tests.rig.expected import near

H200 = Path(__file__).parents[2] / "fixtures" / "h200"
NCU = (
    "long-fp64-stdout long-launch-failed-nan long-sgemm long-2020-two-runs long-windows-bom "
    "details-fp8-rules details-decimal-comma details-all-na details-all-french-na gui-export "
    "raw-scaled-units raw-decimal-comma"
)
TRACES = "h100-bert a100-range-counters a100-alexnet a100-triton rocm-mi250 rocm-graph-vllm"
NAMES = [*(f"ncu-{name}" for name in NCU.split()), *(f"kineto-{name}" for name in TRACES.split())]


def measured(kernel, instructions):
    """As expected.csv has it: summed over the launches, and without estimates."""
    counts = {name: count["finite"] for name, count in kernel["counts"].items()}
    levels = kernel["levels"] if kernel["bytes_source"] == "measured" else {}
    is_counted = kernel["flops_source"] == "measured"
    moved = {level: point["mean_bytes"] for level, point in levels.items()}
    seconds = kernel["mean_seconds"]
    found = {
        "launches": kernel["launches"],
        "timed_launches": counts["duration_ns"],
        "duration_s": seconds and seconds * counts["duration_ns"],
        "tensor_instructions": instructions and instructions * kernel["launches"],
        "flops_per_s": kernel["flop_rate"] if is_counted else None,
        "dram_bytes_per_s": moved.get("dram") and moved["dram"] / seconds,
    }
    for name, mean in {**kernel["flops_by_precision"], "total": kernel["mean_flops"]}.items():
        found[f"flops_{name}"] = mean and mean * counts["flops"] if is_counted else None
    for level, mean in moved.items():
        found[f"bytes_{level}"] = mean and mean * counts[f"{level}_bytes"]
        found[f"ai_{level}"] = levels[level]["intensity"]
    return found


@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_has_the_expected_figures_and_no_others(captures, name):
    folder = captures / "nvidia" / name
    report, metrics = as_json("roofline", folder), as_json("analyze", folder, "--by", "kernel")
    kernels = {kernel["kernel"]: kernel for kernel in report["kernels"]}
    rows = {(row["group"], row["metric"]): row["value"] for row in metrics["metrics"]}
    expected = {row.pop("kernel"): row for row in read_csv(folder / "expected.csv")}
    assert kernels.keys() == expected.keys()
    unavailable = sum(int(row.pop("unavailable_cells")) for row in expected.values())
    for kernel, row in expected.items():
        found = measured(kernels[kernel], rows.get((kernel, "tensor_instructions")))
        wanted = {key: float(value) if value else None for key, value in row.items()}
        assert {key: found.get(key) for key in wanted} == near(wanted, 1e-6)
    not_available = re.findall(r"(\d+) cells read n/a", " ".join(metrics["remarks"]))
    not_finite = sum(row["count"] for row in metrics["invalid_values"] if "__" in row["metric"])
    assert sum(map(int, not_available)) + not_finite == unavailable


def test_a_failed_launch_is_said_and_has_no_figure(captures):
    path = captures / "nvidia" / "ncu-long-launch-failed-nan" / "capture.csv"
    assert set(values(path).values()) == {None}
    said = invoke("analyze", path).stderr
    assert "capture.csv:5: ncu said: ==ERROR== LaunchFailed" in said
    assert "(input): the profiler wrote NaN or Inf" in said
    assert "duration_ns was NaN in every launch" in invoke("roofline", path).stderr


@pytest.mark.parametrize("name", ["h100-bert", "rocm-mi250", "rocm-graph-vllm"])
def test_an_operators_flops_count_once_over_its_kernels(captures, tmp_path, name):
    folder = captures / "nvidia" / f"kineto-{name}"
    (tmp_path / "pack.yaml").write_text("metrics: {total: {expr: SUM(flops)}}")
    total = values(folder, "--pack", tmp_path)["all", "total"]
    products = sum(int(row["flops_from_shapes"]) for row in read_csv(folder / "expected_ops.csv"))
    assert products <= total * (1 + 1e-12) < 1.1 * products  # the rest is attention and the like


@pytest.mark.parametrize("name", ["ncu_long.csv", "ncu_wide.csv"])
def test_tensor_flops_of_a_real_hopper_are_those_of_the_shapes(name):
    found = values(H200 / name, "--by", "dispatch")
    assert found["0", "flops_matrix_bf16"] == 2 * 4096**3
    for launch, precision in enumerate(("fp16", "tf32", "fp8", "fp64"), 2):
        assert found[str(launch), f"flops_matrix_{precision}"] == 2 * 2048**3
    assert found["6", "flops_fp32"] == pytest.approx(2 * 2048**3, rel=1e-3)
    assert found["7", "flops"] == 2**26


def test_a_real_trace_has_every_kernel_with_estimates_only_outside_a_graph():
    for name, source in (("trace_eager.json", {"estimated", None}), ("trace_graph.json", {None})):
        events = json.loads((H200 / name).read_text())["traceEvents"]
        report = as_json("roofline", H200 / name)
        assert {k["kernel"] for k in report["kernels"]} == {
            event["name"] for event in events if event.get("cat") == "kernel"
        }
        assert {kernel["flops_source"] for kernel in report["kernels"]} == source
        assert report["ceilings"]["origin"] == "published peaks of the H200 SXM"
        assert not any(p["above_roof"] for k in report["kernels"] for p in k["levels"].values())
