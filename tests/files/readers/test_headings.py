import pytest

from tests.rig.commands import as_json, refusal
from tests.rig.files import opened, times_of, written


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Kernel Name,Duration (us),FLOPs,DRAM Bytes", "k,2,3000,4096"),
        ("name;time_ms;FLOP count;bytes", "k;0,002;3000;4096"),
        ("ID,Kernel Name,GPU Time [\u00b5s],kFLOP,HBM traffic (KiB)", "7,k,2,3,4"),
        ("KernelName\tDurationNs\tFlops\tDramBytes", "k\t2000\t3000\t4096"),
        ("Op,Latency (seconds),Total FLOPs,Bytes moved (kB)", "k,2e-6,3000,4.096e0"),
        ("Function,Calls,Total time (us),Avg FLOPs,Total DRAM bytes", "k,2,4,3000,8192"),
        ("kernel,elapsed_microseconds,flops,dram_bytes,Time (%)", "k,2,3000,4096,100"),
    ],
)
def test_headings_in_any_usual_spelling_give_the_same_kernel(tmp_path, header, row):
    [kernel] = as_json("roofline", written(tmp_path, {"x": f"{header}\n{row}\n"}))["kernels"]
    found = kernel["mean_seconds"], kernel["mean_flops"], kernel["levels"]["dram"]["mean_bytes"]
    assert found == pytest.approx((2e-6, 3000, 4096))
    assert kernel["launches"] == 1 + ("Calls" in header)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("Name,Duration,FLOPs", "Duration names no known unit"),
        ("Name,Duration (ticks),FLOPs", "Duration (ticks) names no known unit"),
        ("Name,Time (us),DRAM bytes (words)", "names no known unit"),
        ("Name,Time (us),Duration (ms)", "name the same quantity"),
        ("Name,Calls,Time (us)", "may be a total or a mean"),
        ("Name,Total Time (us),Avg (us)", "no column is named like Calls"),
        ("Name,Age,Height", "the format is unknown"),
    ],
)
def test_a_heading_with_several_readings_is_refused(tmp_path, header, cause):
    assert cause in refusal("roofline", written(tmp_path, {"x": f"{header}\nk,2,3\n"}))


def test_a_total_time_beside_flops_that_may_be_a_mean_is_refused(tmp_path):
    text = "Name,Calls,Total Time (ms),FLOPs\nk,100,50,1e13\n"
    assert "may be a total or a mean" in refusal("roofline", written(tmp_path, {"x": text}))


def test_a_kernel_without_calls_is_left_out_and_a_launch_s_number_is_no_count(tmp_path):
    files = {
        "a": "Name,Calls,Avg (us)\nk,2,3\nidle,0,0\n",
        "b": "kernel,launch,time_us\nk,5,3\nk,6,3\n",
    }
    written(tmp_path, files)
    assert times_of(tmp_path / "a") == times_of(tmp_path / "b") == {"k": (2, 3e-6)}


def test_rates_and_other_times_are_not_taken_for_amounts(tmp_path):
    text = "Name,Time (us),GFLOPS,GFLOP/s,DRAM (GB/s),Start (us),CPU time (us),Memory (MB)\n"
    records = opened(written(tmp_path, {"x": text + "k,2,3,4,5,6,7,8\n"})).records
    assert records["duration_ns"] == [2000]
    assert not records.keys() & {"flops", "dram_bytes"}


def test_a_table_with_our_own_names_keeps_its_columns_and_its_launches(tmp_path):
    path = written(tmp_path, {"x": "kernel,duration_ns,count,time_ms,bytes\nk,2000,9,5,7\n"})
    assert times_of(path) == {"k": (1, 2e-6)}
    assert opened(path).records["bytes"] == opened(path).records["dram_bytes"] == [7]
