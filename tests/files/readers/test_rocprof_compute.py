import gzip
import math

import polars as pl
import pytest

from finitewatch.files.readers.decimal import Decimal
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.text.numbers import Notation, typed
from tests.rig.files import opened

COUNTERS = """\
Dispatch_ID,Kernel_Name,pid,obj_1,SQ_WAVES,TCC_HIT_sum,Start_Timestamp,End_Timestamp
0,"add<a, b>()",77,0x7f00,1024,12.5,13000000000000001,13000000000000004
1,copy,77,0x7f01,,nan,13000000000000011,13000000000000010
"""
RECORDS = {
    "kernel": ["add<a, b>()", "copy"],
    "Dispatch_ID": [0, 1],
    "SQ_WAVES": [1024, None],
    "TCC_HIT_sum": [12.5, math.nan],
    "Start_Timestamp": [13000000000000001, 13000000000000011],
    "End_Timestamp": [13000000000000004, 13000000000000010],
    "duration_ns": [3, -1],
    "time_source": ["device", "device"],
}
HEADER, BODY = COUNTERS.split("\n", 1)


def records(folder, content, decimal=None):
    (folder / "pmc_perf.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return opened(folder, decimal).records


@pytest.mark.parametrize(
    "content",
    [
        COUNTERS,
        COUNTERS.replace("\n", "\r\n").encode("utf-8-sig"),
        COUNTERS.encode("utf-16"),
        COUNTERS.replace(",", ";").replace("a; b", "a, b").replace("12.5", "12,5"),
        COUNTERS.replace(",", "\t").replace("a\t b", "a, b"),
        COUNTERS.replace(",1024,", ',"1 024",').replace(",,nan", ",N/A,-nan(ind)"),
        f"Run of Tuesday\n\n{HEADER},,\n,,,\n{BODY}\n\n",
        f"{HEADER.lower()}\n{BODY}",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_records(tmp_path, content):
    assert repr(records(tmp_path, content)) == repr(RECORDS)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("8.1097E+14", 8.1097e14),
        ("1,234,567", 1234567),
        ("98,46,176", 9846176),
        ("1.234.567,5", 1234567.5),
        ("0,125", 0.125),
        ("-1.#INF", -math.inf),
        ("Infinity", math.inf),
        ("#DIV/0!", math.nan),
        ("TRUE", 1),
    ],
)
def test_numbers(cell, expected):
    assert repr(typed(Notation(None).plain(pl.Series([cell])))[0]) == repr(expected)


def test_an_added_column_of_words_is_left_out_with_a_remark(tmp_path):
    content = "Kernel_Name,Remarks,Energy\na,checked on 3 May,1\nb,,2\n"
    assert records(tmp_path, content) == {
        "kernel": ["a", "b"],
        "Energy": [1, 2],
        "Dispatch_ID": [0, 1],
    }
    assert "column Remarks holds text" in opened(tmp_path).remarks[1]
    with pytest.raises(ReadError, match=':3: column Energy: "two" is not a number'):
        records(tmp_path, content.replace("2", "two"))


def test_an_ambiguous_number_names_the_option_that_settles_it(tmp_path):
    content = "Kernel_Name;SQ_WAVES\nk;117.344\n"
    with pytest.raises(ReadError, match=r"csv:2: .* may be 117.344 or 117344. Pass --decimal"):
        records(tmp_path, content)
    assert records(tmp_path, content, Decimal.POINT)["SQ_WAVES"] == [117.344]
    assert records(tmp_path, content, Decimal.COMMA)["SQ_WAVES"] == [117344]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: the file is empty"),
        (b"\x89PNG\0\xff\xfe", ":1: found no header with a Kernel_Name column"),
        (HEADER, ":1: there is a header but no row"),
        (COUNTERS[:-25], ":3: the row has 7 cells and the header has 8; is the file cut short"),
        (COUNTERS.replace("1024", "many"), ':2: column SQ_WAVES: "many" is not a number'),
        (COUNTERS[: COUNTERS.index("b>")], ":2: a quote is never closed; is the file cut short"),
        (COUNTERS + COUNTERS.replace("WAVES", "INSTS"), ":4: a second header with other columns"),
        (gzip.compress(COUNTERS.encode())[:-9], r":\d: the gzip stream ends early"),
        (COUNTERS.replace("copy", ""), ":3: column Kernel_Name: the name is missing"),
        (COUNTERS.replace("pid", "SQ_WAVES"), ":1: there are 2 columns SQ_WAVES"),
        ("Kernel_Name,Counter_Name,Counter_Value\n", ":1: there is no Dispatch_ID column"),
    ],
)
def test_a_bad_file_gets_its_name_line_and_cause(tmp_path, content, message):
    with pytest.raises(ReadError, match=f"pmc_perf.csv{message}"):
        records(tmp_path, content)


def test_only_known_facts_are_forwarded_and_a_zero_gets_a_remark(tmp_path):
    (tmp_path / "pmc_perf.csv").write_text(COUNTERS)
    (tmp_path / "sysinfo.csv").write_text(
        "command,hostname,gpu_model,gpu_arch,cu_per_gpu,max_sclk,max_mclk\n"
        "train --token secret,n7,MI210,gfx90a,104,0,\n"
    )
    (tmp_path / "roofline.csv").write_text(
        "device,HBMBw,hbmBwHigh,L2Bw,MFMAF16Flops,MFMABF16Flops\n,GB/s,,,,\n2,1.5,9,0,160,170\n3,1,1,1,1,1\n"
    )
    capture = opened(tmp_path)
    assert (capture.machine.node, capture.machine.gpu_model) == ("n7", "MI210")
    facts = {k: v for k, v in capture.machine.variables.items() if "empirical" not in k}
    assert facts == {"gpu_arch": "gfx90a", "cu_per_gpu": 104, "max_sclk": 0, "pass_files": 0}
    assert capture.machine.variables["HBMBw_empirical_peak"] == 1.5
    assert "says that max_sclk is 0; pass --set max_sclk=VALUE" in capture.remarks[0]
    assert capture.machine.ceilings.bandwidth == {"dram": 1.5e9}
    assert capture.machine.ceilings.compute == {"matrix_fp16": 160e9, "matrix_bf16": 170e9}
