import gzip
import math
import shutil
from collections import defaultdict

import pytest

from tests.rig.commands import as_json, invoke, read_csv, values
from tests.rig.expected import check_amd_roofline
from tests.rig.marks import thorough_if_named

PANELS = {
    "vcopy_mi100": "gfx908",
    "vcopy_mi200": "gfx90a",
    "mixbench_mi200": "gfx90a",
    "vcopy_mi300x": "gfx942",
    "vcopy_mi300x_rocpd_csv": "gfx942",
    "gemm_bf16_mi325x": "gfx942",
    "vcopy_mi350": "gfx950",
    "rocprofv3_gemm_gfx950": "gfx950",
}


def cells_of(*arguments):
    rows = as_json("analyze", *arguments)["metrics"]
    return {(r["group"], str(r["table"]), r["metric"], r["column"]): r for r in rows}


def mismatch(wanted, row):
    text = wanted["finite_only_value"] or wanted["value"]
    value = None if text == "empty" or not math.isfinite(float(text)) else float(text)
    found = {"value": row["value"], "unit": row["unit"] or "", "id": row["metric_id"]}
    expected = {
        "value": value and pytest.approx(value, rel=1e-9, abs=0),
        "unit": wanted["unit"],
        "id": wanted["metric_id"],
    }
    if wanted["rows_nan"]:
        found["counts"] = [row["nan"] + row["absent"], row["posinf"], row["neginf"]]
        expected["counts"] = [int(wanted[f"rows_{kind}"]) for kind in ("nan", "posinf", "neginf")]
    return None if found == expected else (wanted, row)


@pytest.mark.parametrize(
    "name",
    thorough_if_named(
        PANELS,
        "vcopy_mi200",
        "vcopy_mi300x",
        "vcopy_mi350",
        "vcopy_mi300x_rocpd_csv",
        "rocprofv3_gemm_gfx950",
    ),
)
def test_every_cell_of_the_panels_is_the_profilers(captures, name):
    folder, panels = captures / "amd" / name, captures / "amd" / "panels" / PANELS[name]
    kernels = {row["kernel"]: row["name"] for row in read_csv(folder / "kernels.csv")}
    runs = defaultdict(list)
    for row in read_csv(folder / "expected.csv"):
        by, _, which = row["scope"].partition(":")
        runs[by, row["norm"]].append((kernels[which] if by == "kernel" else which or "all", row))
    for (by, norm), expected in runs.items():
        ids = {group for group, _ in expected} if by == "dispatch" else ()
        chosen = [f"--dispatch={each}" for each in ids]
        cells = cells_of(folder, "--pack", panels, "--by", by, "--norm", norm, *chosen)
        faults = [
            mismatch(row, cells[group, row["table"], row["metric"], row["column"]])
            for group, row in expected
        ]
        assert [fault for fault in faults if fault][:3] == []


@pytest.mark.parametrize("name", sorted(PANELS.keys() - {"vcopy_mi100", "rocprofv3_gemm_gfx950"}))
def test_every_roofline_is_the_profilers(captures, name):
    folder = captures / "amd" / name
    check_amd_roofline(
        folder,
        lambda device: as_json("roofline", folder, f"--set=roofline_device={device}"),
        values(folder, "--by", "kernel", "-m", "_requests"),
    )


@pytest.mark.parametrize("name", ["vcopy_mi100", "vcopy_mi200", "vcopy_mi300x", "vcopy_mi350"])
def test_a_copy_of_16_mib_moves_that_much(captures, name):
    found = values(captures / "amd" / name)
    assert found["all", "l2_bytes"] == 16 << 20
    assert 14 << 20 < found["all", "dram_bytes"] < 16.1 * 2**20  # some writes stay in L2


def test_matrix_flops_are_counted_although_the_fp8_counter_is_missing(captures):
    report = as_json("roofline", captures / "amd" / "gemm_bf16_mi325x", "-k", "micro_tk")
    (kernel,) = report["kernels"]
    assert kernel["flops_by_precision"]["matrix_bf16"] == 2 * 8192**3
    assert kernel["missing_precisions"] == ["matrix_tf32", "matrix_fp8"]
    assert report["ceilings"]["origin"] == "published peaks of the MI325X"


def test_rocprof_v1_gives_each_counter_of_each_kernel(captures, tmp_path):
    folder = captures / "amd" / "rocprofv1_laplacian"
    expected = read_csv(folder / "expected.csv")
    formulas = {f"{f.upper()}({row['counter']})" for row in expected for f in ("sum", "min", "max")}
    lines = "".join(f"  {formula}: {{expr: {formula}}}\n" for formula in formulas)
    (tmp_path / "pack.yaml").write_text(f"metrics:\n  n: {{expr: SUM(1)}}\n{lines}")
    found = values(folder, "--by", "kernel", "--pack", tmp_path)
    for row in expected:
        assert found[row["kernel_name"], "n"] == int(row["dispatches"])
        for function in ("sum", "min", "max"):
            value = found[row["kernel_name"], f"{function.upper()}({row['counter']})"]
            assert value == pytest.approx(float(row[function]), rel=1e-9)
    assert found["test_function_kernel", "dram_bytes"] == 1024 * (6.8125 + 1044480)


def test_durations_of_zero_are_said_and_give_no_rate(captures):
    folder = captures / "amd" / "vcopy_mi300x"
    for command in ("analyze", "roofline"):
        assert "the duration is 0 in all 3 timed launches" in invoke(command, folder).stderr
    assert values(folder)["all", "dram_bandwidth"] is None
    (kernel,) = as_json("roofline", folder)["kernels"]
    assert (kernel["flop_rate"], kernel["levels"]["dram"]["excluded"]) == (None, "zero_duration")


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("mixbench_mi200", ["pipes_per_gpu=4", "num_hbm_channels=32"]),
        ("gemm_bf16_mi325x", ["num_xcd=8", "total_l2_chan=128", "num_memory_channels=128"]),
    ],
)
def test_a_sysinfo_as_captured_lacks_only_what_set_can_give(captures, tmp_path, name, facts):
    folder, pack = captures / "amd" / name, ("--pack", captures / "amd" / "panels" / PANELS[name])
    for path in folder.glob("*.csv"):  # gzipped on the way
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    shutil.move(tmp_path / "sysinfo_as_captured.csv.gz", tmp_path / "sysinfo.csv.gz")
    only = ("-m", "2", "-m", "5", "-m", "6", "-m", "17", "-m", "1805")
    whole = cells_of(folder, *pack, *only)
    assert cells_of(tmp_path, *pack, *only, *(f"--set={fact}" for fact in facts)) == whole
    result = invoke("analyze", tmp_path, *pack, *only)
    assert "--set num_hbm_channels=VALUE" in result.stderr
    if name == "mixbench_mi200":
        bare = cells_of(tmp_path, *pack, *only)
        lost = {key for key, row in bare.items() if row["value"] != whole[key]["value"]}
        assert {bare[key]["verdict"] for key in lost} == {"absent"}
        assert 0 < len(lost) < 20
    else:
        assert "304 CUs on one XCD" in result.stderr
