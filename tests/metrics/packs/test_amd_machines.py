import json

import pytest

from tests.rig.commands import as_json
from tests.rig.files import written

COUNTERS = {
    "TCP_TOTAL_CACHE_ACCESSES_sum": 10,
    "SQ_INSTS_VALU_MFMA_MOPS_XF32": 2,
    "SQ_LDS_IDX_ACTIVE": 3,
    "SQ_LDS_BANK_CONFLICT": 1,
}


def workload(folder, facts, **others):
    def table(row):
        return f"{','.join(row)}\n{','.join(map(str, row.values()))}\n"

    files = {"pmc_perf": {"Dispatch_ID": 0, "Kernel_Name": "k"} | COUNTERS, "sysinfo": facts}
    written(folder, {f"{name}.csv": table(row) for name, row in (files | others).items()})
    return as_json("roofline", folder)


@pytest.mark.parametrize(
    ("name", "units", "fp64"),
    [
        ("AMD Instinct MI250X/MI250", 110, 23.9e12),
        ("AMD Instinct MI250X / MI250", 104, 22.6e12),
        ("AMD Instinct MI300X", 304, 81.7e12),
        ("AMD Instinct MI300X", 38, None),
    ],
)
def test_a_trace_s_gpu_has_the_roof_of_its_name_and_compute_units(tmp_path, name, units, fp64):
    trace = {
        "deviceProperties": [{"id": 0, "name": name, "numSms": units}],
        "traceEvents": [{"ph": "X", "cat": "kernel", "name": "k", "dur": 1}],
    }
    ceilings = as_json("roofline", written(tmp_path, {"t": json.dumps(trace)}))["ceilings"]
    assert ceilings.get("compute", {}).get("fp64") == fp64


@pytest.mark.parametrize(("mode", "has_roof"), [("SPX", True), ("NA", True), ("CPX", False)])
def test_a_partition_does_not_get_the_whole_gpu_s_roof(tmp_path, mode, has_roof):
    facts = {"gpu_arch": "gfx942", "gpu_model": "MI300X", "compute_partition": mode, "num_xcd": 8}
    assert bool(workload(tmp_path, facts)["ceilings"]) is has_roof


def test_xf32_is_counted_and_l1_bytes_are_in_the_unit_of_a_measured_roof(tmp_path):
    facts = {"gpu_arch": "gfx942"}
    [kernel] = workload(tmp_path, facts)["kernels"]
    assert (kernel["precision"], kernel["mean_flops"]) == ("matrix_tf32", 1024)
    assert kernel["levels"]["l1"]["mean_bytes"] == 1280
    [kernel] = workload(tmp_path, facts, roofline={"HBMBw": 4200, "L1Bw": 33000})["kernels"]
    assert kernel["levels"]["l1"]["mean_bytes"] == 640


def test_gfx950_has_64_lds_banks_whatever_an_older_profiler_has_written(tmp_path):
    [kernel] = workload(tmp_path, {"gpu_arch": "gfx950", "lds_banks_per_cu": 32})["kernels"]
    assert kernel["levels"]["lds"]["mean_bytes"] == 4 * 64 * 2
