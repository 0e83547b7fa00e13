import gzip

import pytest

from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.text import csv_file
from tests.rig.files import opened, written

LONG = (
    "Dispatch_ID,Grid_Size,Kernel_Name,Start_Timestamp,End_Timestamp,Counter_Name,Counter_Value\n"
)
V3 = LONG.replace("Dispatch_ID", "Process_Id,Agent_Id,Dispatch_Id")
AGENTS = """\
Node_Id,Logical_Node_Id,Agent_Type,Cu_Count,Num_Xcc,Name,Product_Name
0,0,CPU,128,1,EPYC,EPYC
1,1,GPU,104,1,gfx90a,MI210
2,2,GPU,304,8,gfx942,MI300X
"""
T = 13_000_000_000_000_000


def columns(path, *names):
    records = opened(path).records
    return list(zip(*(records[name] for name in names), strict=True))


@pytest.mark.parametrize("block_bytes", [1 << 20, 130])
def test_passes_of_2026_join_by_id_and_instances_add_up(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", block_bytes)
    first = [f"1,64,a,{T},{T + 11},SQ_WAVES,{n}" for n in (1, 2, 4)] + ["2,64,b,0,5,SQ_WAVES,N/A"]
    second = ["2,64,b,0,8,TCC_HIT[0],nan", f"1,64,a,{T},{T + 99},TCC_HIT[0],3"]
    files = {
        f"results_pmc_perf_{index}.csv.gz": gzip.compress((LONG + "\n".join([*rows, ""])).encode())
        for index, rows in enumerate([first, second])
    }
    written(tmp_path, files)
    found = columns(tmp_path, "Dispatch_ID", "kernel", "SQ_WAVES", "TCC_HIT[0]", "duration_ns")
    assert repr(found) == "[(1, 'a', 7.0, 3.0, 11.0), (2, 'b', None, nan, 6.5)]"


def test_wide_passes_of_2022_join_by_occurrence(tmp_path):
    header = "Index,KernelName,grd,vgpr,{},BeginNs,EndNs\n"
    files = {
        "pmc_perf_0.csv": header.format("SQ_WAVES")
        + "0,a,1,8,1,0,10\n1,b,1,8,2,0,4\n2,a,1,8,3,0,6\n",
        "pmc_perf_1.csv": header.format("SQ_INSTS") + "0,b,1,8,20,0,6\n1,a,1,8,10,0,20\n",
        "sysinfo.csv": "host_name,gpu_soc,numCU,sclk,L2Banks,name\nn1,gfx908,120,1502,32,mi100\n",
    }
    written(tmp_path, files)
    assert columns(tmp_path, "kernel", "Arch_VGPR", "SQ_WAVES", "SQ_INSTS", "duration_ns") == [
        ("a", 8, 1, 10, 15),
        ("b", 8, 2, 20, 5),
        ("a", 8, 3, None, 6),
    ]
    machine = opened(tmp_path).machine
    assert (machine.node, machine.gpu_model) == ("n1", "mi100")
    assert {"gpu_arch": "gfx908", "max_sclk": 1502}.items() <= machine.variables.items()


def test_rocprofv3_keeps_processes_apart_and_finds_their_gpu(tmp_path):
    files = {
        "host/7_counter_collection.csv": f"{V3}7,Agent 2,1,64,a,0,5,SQ_WAVES,1\n",
        "host/7_agent_info.csv": AGENTS,
        "host/7_kernel_trace.csv": "Agent_Id,Dispatch_Id,Kernel_Name\nAgent 2,1,a\n",
        "host/8_counter_collection.csv": f"{V3}8,2,1,64,a,0,7,SQ_WAVES,2\n",
        "host/8_agent_info.csv": AGENTS,
    }
    written(tmp_path, files)
    assert columns(tmp_path, "Dispatch_ID", "GPU_ID", "SQ_WAVES") == [(1, 1, 1), (1, 1, 2)]
    assert opened(tmp_path).machine.variables == {
        "cu_per_gpu": 304,
        "num_xcd": 8,
        "gpu_arch": "gfx942",
    }
    written(tmp_path, {"host/9_counter_collection.csv": f"{V3}9,1,1,64,a,0,7,SQ_WAVES,2\n"})
    with pytest.raises(ReadError, match="are from different GPUs"):
        opened(tmp_path)


def test_rocprofv3s_pass_folders_are_one_program(tmp_path):
    files = {
        "pass_1/h/7_counter_collection.csv": f"{V3}7,2,1,64,a,0,4,SQ_WAVES,1\n",
        "pass_2/h/8_counter_collection.csv": f"{V3}8,2,1,64,a,0,6,SQ_INSTS,2\n",
    }
    written(tmp_path, files)
    assert columns(tmp_path, "SQ_WAVES", "SQ_INSTS", "duration_ns") == [(1, 2, 5)]


def test_a_short_pass_file_leaves_its_counters_absent_and_says_so(tmp_path):
    files = {
        "pmc_perf.csv": "Kernel_Name,SQ_WAVES\na,1\nb,2\n",
        "SQ_LEVEL_WAVES.csv": "Kernel_Name,SQ_ACCUM_PREV_HIRES\na,5\n",
    }
    written(tmp_path, files)
    assert columns(tmp_path, "SQ_LEVEL_WAVES_ACCUM") == [(5,), (None,)]
    assert "has 1 dispatches and the workload has 2" in opened(tmp_path).remarks[-1]


def test_a_number_in_a_later_block_settles_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 128)
    rows = 'k;117.344\n"two\nlines";1\n' * 9
    path = written(tmp_path, {"a.csv": f"Kernel_Name;SQ_WAVES\n{rows}k;1.234.567\n"})
    assert columns(path, "kernel", "SQ_WAVES")[:2] == [("k", 117344), ("two\nlines", 1)]
    path.write_text(f"Kernel_Name;SQ_WAVES\n{rows.replace('.', '')}k;many\n")
    with pytest.raises(ReadError, match=":29: column SQ_WAVES"):
        opened(path)


def test_rows_that_someone_has_sorted_still_meet_their_own_passes(tmp_path):
    header = "Dispatch_ID,Kernel_Name,{}\n"
    first = header.format("SQ_WAVES") + "1,a,2\n0,a,1\n"
    second = header.format("SQ_ACCUM_PREV_HIRES") + "0,a,10\n1,a,20\n"
    written(tmp_path, {"old/pmc_perf.csv": first, "old/SQ_LEVEL_WAVES.csv": second})
    written(
        tmp_path, {"new/results_pmc_perf_0.csv": first, "new/results_SQ_LEVEL_WAVES.csv": second}
    )
    for folder in ("old", "new"):
        found = columns(tmp_path / folder, "SQ_WAVES", "SQ_LEVEL_WAVES_ACCUM")
        assert sorted(found) == [(1, 10), (2, 20)]
