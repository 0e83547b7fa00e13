import sqlite3
from contextlib import closing

import pytest

from finitewatch.files.readers.folders import captures_among
from tests.rig.commands import as_json, refusal
from tests.rig.files import opened, times_of, written

TIMES = {"add(int, float *)": (2, 13e-6), "scan": (1, 40e-6)}
SUMMARY = """\
Time (%),Total Time (ns),Instances,Avg (ns),Med (ns),Min (ns),Max (ns),StdDev (ns),Name
39.4,26000,2,13000.0,13000.0,12000,14000,1414.2,"add(int, float *)"
60.6,40000,1,40000.0,40000.0,40000,40000,0.0,scan
"""
OF_HOST = """\
Time (%),Total Time (ns),Num Calls,Avg (ns),Med (ns),Min (ns),Max (ns),StdDev (ns),Name
100.0,9000,3,3000.0,3000.0,2000,4000,1000.0,cudaLaunchKernel
"""
TRACE = """\
Start (ns),Duration (ns),CorrId,GrdX,BlkX,Bytes (MB),Device,Name
10,900,1,,,4.194,NVIDIA L40S (0),[CUDA memcpy Host-to-Device]
20,12000,2,4,256,,NVIDIA L40S (0),"add(int, float *)"
30,14000,3,4,256,,NVIDIA L40S (1),"add(int, float *)"
40,40000,4,1,256,,NVIDIA L40S (0),scan
"""
STATS = '"Name","Calls","TotalDurationNs","AverageNs","Percentage"\n'
KERNEL_STATS = STATS + '"add(int, float *)",2,26000,13000,39.4\n"scan",1,40000,40000,60.6\n'
PROCESSING = "Processing [r.sqlite] with [/opt/nsys/reports/report.py]... \n"
FILES = {
    "summary": SUMMARY,
    "summary of 2020": SUMMARY.replace(" (ns)", "").replace("Time (%)", "Time(%)"),
    "summary in ms": SUMMARY.replace("Total Time (ns)", "Total Time (ms)")
    .replace("26000", "0.026")
    .replace(",40000,1,", ",0.04,1,"),
    "summary among others": f"{PROCESSING}{OF_HOST}\n{PROCESSING}{SUMMARY}\n{PROCESSING}{OF_HOST}",
    "summary with a total": SUMMARY + "100,66000,3,,,,,,Total\n",
    "summary with copies": SUMMARY + "1,900,1,900.0,900.0,900,900,0.0,[CUDA memset]\n",
    "summary with host calls": "Time (%),Total Time (ns),Instances,Category,Operation\n"
    '9,900,3,CUDA_API,cudaMalloc\n9,26000,2,CUDA_KERNEL,"add(int, float *)"\n'
    "9,40000,1,CUDA_KERNEL,scan\n",
    "trace": TRACE,
    "trace in us": TRACE.replace("Duration (ns)", "Duration (\u03bcs)").replace("000,", ","),
    "trace among others": f"{PROCESSING}{TRACE}\n{PROCESSING}{OF_HOST}\n{SUMMARY}",
    "rocprof": KERNEL_STATS,
    "rocprof in capitals": KERNEL_STATS.replace(STATS, STATS.upper()),
}


def write_database(path, kernels=((1, 12000), (1, 14000), (2, 40000))):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("""
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            INSERT INTO StringIds VALUES (1, 'add(int, float *)'), (2, 'scan'), (3, 'TOKEN=secret');
            CREATE TABLE TARGET_INFO_GPU (id, name);
            INSERT INTO TARGET_INFO_GPU VALUES (0, 'NVIDIA L40S'), (1, 'NVIDIA L40S');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, "end", demangledName, shortName);
        """)
        rows = [(2**60, 2**60 + ns, name, 3) for name, ns in kernels]
        database.executemany("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, ?)", rows)
        database.commit()
    return path


@pytest.mark.parametrize("name", FILES)
def test_each_report_gives_the_kernels_launches_and_times(tmp_path, name):
    assert times_of(written(tmp_path, {"x.csv": FILES[name]})) == TIMES


def test_a_summary_has_the_spread_that_the_trace_has(tmp_path):
    for text in (SUMMARY, TRACE):
        add = as_json("roofline", written(tmp_path, {"x.csv": text}))["kernels"][0]
        assert (add["std_seconds"], add["time_source"]) == (
            pytest.approx(1414.2e-9, 1e-4),
            "device",
        )


def test_the_database_gives_kernels_and_the_gpu_and_nothing_else(tmp_path):
    path = write_database(tmp_path / "a b?.sqlite")
    assert times_of(path) == TIMES
    assert opened(path).machine.gpu_model == "NVIDIA L40S"
    assert "secret" not in repr(opened(path))
    assert opened(written(tmp_path, {"x.csv": TRACE})).machine.gpu_model == "NVIDIA L40S"


def test_a_database_without_kernels_or_cut_short_is_refused(tmp_path):
    assert "--trace=cuda" in refusal("roofline", write_database(tmp_path / "a.sqlite", ()))
    path = write_database(tmp_path / "b.sqlite", [(1, 9)] * 5000)
    path.write_bytes(path.read_bytes()[:30_000])
    assert "damaged or cut short" in refusal("roofline", path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", OF_HOST),
        ("x.csv", STATS + '"hipMemcpy",3,900,300,100\n'),
        ("x.csv", "NVTX Range,Kern Inst,Total Time (ns),Avg (ns),Kernel Name\nstep,2,8,4,k\n"),
        ("1_marker_api_stats.csv", KERNEL_STATS),
        ("x.csv", "Start (ns),Duration (ns),Name,Result,CorrID,Pid,Tid\n1,9,cudaMalloc,0,1,2,2\n"),
    ],
)
def test_time_on_the_host_is_not_taken_for_a_kernel_s(tmp_path, name, text):
    assert "on the host" in refusal("roofline", written(tmp_path, {name: text}))


def test_a_run_that_has_several_reports_in_a_folder_counts_once(tmp_path):
    files = {"r_cuda_gpu_trace.csv": TRACE, "r_cuda_gpu_kern_sum.csv": SUMMARY}
    written(tmp_path, files | {"r_cuda_api_sum.csv": OF_HOST, "renamed.csv": SUMMARY})
    assert times_of(tmp_path) == TIMES
    write_database(tmp_path / "r.sqlite")
    assert times_of(tmp_path) == TIMES
    names = [
        "r.sqlite",
        *files,
        "r_cuda_gpu_kern_gb_sum_base.csv",
        "1_kernel_trace.csv",
        "1_kernel_stats.csv",
        "a.csv",
        "a.stats.csv",
    ]
    found = captures_among([tmp_path / name for name in names])
    assert [path.name for path in found] == ["r.sqlite", "1_kernel_trace.csv", "a.csv"]
