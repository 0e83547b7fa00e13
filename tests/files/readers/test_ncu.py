import pytest

from finitewatch.files.readers.decimal import Decimal
from finitewatch.files.readers.errors import ReadError
from tests.rig.files import opened, written

START = '"ID","Process ID","Process Name","Kernel Name","CC"'
LAUNCH = '"0","77","secret-app","gemm<a, b>","9.0"'
HEADER = f'{START},"Section Name","Metric Name","Metric Unit","Metric Value","Rule Type"\n'
DETAILS = f"""\
loss, "epoch 1, kernel
==PROF== Connected to process 77 (secret-app)
{HEADER}{LAUNCH},"SOL","Duration","usecond","1,234.50",
{LAUNCH},"SOL","Memory Throughput","%","12.50",
"GPU ID","GPU Name"
"0","Quadro"
{LAUNCH},"Memory","Memory Throughput","Gbyte/second","2",
{LAUNCH},"Memory","","","","INF"
{LAUNCH},"Launch","Function Cache Configuration","","CachePreferNone",
"""
NAMES = (
    "gpu__time_duration.sum",
    "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "dram__bytes.sum.per_second",
)
QUOTED = ",".join(f'"{name}"' for name in NAMES)
RECORDS = {"kernel": ["gemm<a, b>"], "Dispatch_ID": [0], "time_source": ["device"]} | dict(
    zip(NAMES, ([1_234_500], [12.5], [2e9]), strict=True)
)


@pytest.mark.parametrize(
    "content",
    [
        DETAILS,
        DETAILS.replace("\n", "\r\n").encode("utf-16"),
        DETAILS.replace("1,234.50", "1.234,50").replace("12.50", "12,50").replace('",', '";'),
        DETAILS.replace("1,234.50", "1\u202f234,50").replace("12.50", "12,50 (6; 6,50)"),
        DETAILS.replace(HEADER, HEADER.lower() + ",,,\n"),
        DETAILS + f'{LAUNCH},"Again","Duration (gpu__time_duration.sum)","ms","1.23",\n',
        f'{START},{QUOTED}\n"","","","","","ms","%","byte/s"\n{LAUNCH},"1.234500","12,50","2.000.000.000"\n',
        f"ID,Function Name,{NAMES[0]} [ns],{NAMES[1]} [%],{NAMES[2]} [Kbyte/us]\n"
        '0,"gemm<a, b>",1234500,12.5,2\n',
        f'ID,0\nFunction Name,"gemm<a, b>"\n{NAMES[0]} [ms],1.2345\n{NAMES[1]} [%],12.5 {{8}}\n'
        f'group:x__y,"a,b"\n{NAMES[2]} [Mbyte/s],2000\n',
    ],
)
def test_every_layout_and_locale_gives_the_same_record(tmp_path, content):
    assert opened(written(tmp_path, {"a.csv": content})).records == RECORDS


def test_joined_runs_and_columns_of_launches_stay_apart(tmp_path):
    assert opened(written(tmp_path, {"a.csv": DETAILS * 2})).records["Dispatch_ID"] == [0, 0]
    export = (
        f"ID,3,4\nFunction Name,a,b\nDevice Name,NVIDIA L40S,NVIDIA L40S\n{NAMES[0]} [us],1,n/a\n"
    )
    capture = opened(written(tmp_path, {"a.csv": export}))
    assert (capture.records[NAMES[0]], capture.machine.gpu_model) == ([1000, None], "NVIDIA L40S")


def test_a_summary_stands_for_each_of_its_launches(tmp_path):
    summary = (
        '"Process ID","Kernel Name","Invocations","Metric Name","Metric Unit","Minimum","Maximum",'
        f'"Average"\n"7","k","3","{NAMES[0]}","ns","1","9","4.50"\n'
    )
    assert opened(written(tmp_path, {"a.csv": summary})).records[NAMES[0]] == [4.5] * 3


@pytest.mark.parametrize(("cell", "as_point"), [("117.344", 117.344), ("2,816", 2816)])
def test_a_lone_ambiguous_number_is_refused_until_the_option_settles_it(tmp_path, cell, as_point):
    path = written(tmp_path, {"a.csv": f'{HEADER}{LAUNCH},"SOL","Duration","ns","{cell}"\n'})
    with pytest.raises(ReadError, match=f'a.csv:2: .*"{cell}" may be .* --decimal point or'):
        opened(path)
    assert opened(path, Decimal.POINT).records[NAMES[0]] == [as_point]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM\n", ":1: ncu wrote no table.*NVGPUCTR"),
        (HEADER, ":1: there is a header but no launch"),
        (DETAILS[: DETAILS.index("234")], ":4: a quote is never closed"),
        (DETAILS[: DETAILS.index(',"usecond')], ":4: the row has 7 cells and needs 9"),
        (DETAILS.replace("12.50", "high"), ':5: metric gpu__.*: "high" is not a number'),
        (DETAILS.replace("usecond", "weeks"), ":4: 'weeks' is no unit of time"),
        (DETAILS.replace('"0","77"', '"x","77"'), ":4: 'x' is no launch's ID"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(tmp_path, content, message):
    with pytest.raises(ReadError, match=f"(?s)a.csv{message}"):
        opened(written(tmp_path, {"a.csv": content}))


def test_a_table_is_found_between_any_amount_of_the_programs_output(tmp_path):
    content = "step 1 loss 2.5\n" * 100_000 + DETAILS.replace("==PROF==", "") + "1,2," * 9 + "\n"
    assert opened(written(tmp_path, {"a.log": content})).records == RECORDS


def test_runs_on_two_kinds_of_gpu_name_neither(tmp_path):
    capture = opened(written(tmp_path, {"a.csv": DETAILS + DETAILS.replace('"9.0"', '"8.6"')}))
    assert (capture.machine.variables, "different GPUs" in capture.remarks[0]) == ({}, True)
