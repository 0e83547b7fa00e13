import contextlib
import gzip
import io
import json
import math
import sqlite3
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finitewatch.files.readers.errors import ReadError
from tests.rig.commands import refusal
from tests.rig.files import opened, written

H200 = Path(__file__).parents[2] / "fixtures" / "h200"
RECORDS = {
    "kernel": ["a", "2026"],
    "precision": ["fp32", None],
    "duration_ns": [2**60 + 1, None],
    "hits": [math.nan, 0.125],
    "Dispatch_ID": [7, 9],
}
FRAME = pl.DataFrame(RECORDS).with_columns(note=pl.lit("secret"), _record=1)


def saved(write):
    content = io.BytesIO()
    write(content)
    return content.getvalue()


FILES = {
    "csv": saved(FRAME.write_csv),
    "spreadsheet": b"Run 3\r\n\r\nKERNEL;Precision;Duration ns;hits;dispatch_id\r\n;;;;\r\n"
    + f"a;fp32;{2**60 + 1};-nan(ind);7\r\n2026;;N/A;0,125;9\r\n".encode(),
    "json lines": "".join(f"{json.dumps(row)}\n" for row in FRAME.to_dicts()).encode(),
    "json list": json.dumps(FRAME.to_dicts(), indent=2).replace("NaN", '"NaN"').encode(),
    "parquet": saved(FRAME.write_parquet),
    "arrow": saved(FRAME.cast({"kernel": pl.Categorical}).write_ipc),
    "arrow stream": saved(FRAME.write_ipc_stream),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", FILES)
def test_our_columns_are_read_from_any_container_whatever_its_name(tmp_path, kind, pack):
    assert repr(opened(written(tmp_path, {"data.bin": pack(FILES[kind])})).records) == repr(RECORDS)


TEXTS = {
    "csv": "kernel,duration_ns\ncafé €,2\n",
    "json": '{"kernel": "café €", "duration_ns": 2}\n',
    "ncu": '==PROF== Connected\n"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
    '"0","café €","Duration","µs","2"\n',
}
ENCODINGS = ["utf-8", "utf-8 BOM", "utf-16-le", "utf-16-le BOM", "utf-16-be BOM", "cp1252"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("kind", "encoding"),
    [(kind, each) for kind in TEXTS for each in ENCODINGS if (kind, each) != ("json", "cp1252")],
)
def test_text_gives_the_same_records_however_it_was_saved(tmp_path, kind, encoding, line_end, pack):
    text = "\ufeff" * encoding.endswith("BOM") + TEXTS[kind].replace("\n", line_end)
    capture = opened(written(tmp_path, {"x": pack(text.encode(encoding.split()[0]))}))
    assert capture.records["kernel"] == ["café €"]
    assert ["Windows-1252" in each for each in capture.remarks] == [True] * (encoding == "cp1252")
    assert capture.records == opened(written(tmp_path, {"y": TEXTS[kind]})).records


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "x:1: the file is empty"),
        ("".encode("utf-16"), "x:1: the file is empty"),
        (b"a,b\n1,2\n", "x:1: the format is unknown"),
        (TEXTS["csv"].encode("utf-32"), "x:1: the format is unknown"),
        (b"NVR\0\2\0\0\0", "LC_ALL=C ncu --import"),
        (FILES["parquet"][:-20], "x, row 1: the file is damaged or cut short"),
        (FILES["json lines"][:-20], "x:2: not valid JSON: it ends early"),
        (b'{"kernel": "a", "flops": 1}\n{"flops": 2}\n', "x:2: column kernel: the name is missing"),
        (b'{"kernel": "a", "flops": "many"}\n', 'x:1: column flops: "many" is not a number'),
        (
            b"kernel,time_source\na,wall\n",
            "x:2: column time_source: 'wall' is none of device, host",
        ),
    ],
)
def test_what_cannot_be_read_gets_its_cause_and_exit_2(tmp_path, content, message):
    for command in ("analyze", "roofline"):
        assert message in refusal(command, written(tmp_path, {"x": content}))


def test_a_rocpd_database_gets_the_command_that_exports_it(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "my run.db")) as database:
        database.execute("CREATE TABLE rocpd_pmc_event (id)")
    for path in (tmp_path, tmp_path / "my run.db"):
        assert f"rocpd convert -i '{tmp_path}/my run.db' --output-format csv" in refusal(
            "analyze", path
        )


SAMPLES = [
    *FILES.values(),
    (H200 / "ncu_long.csv").read_bytes()[:2500],
    b"Dispatch_Id,Agent_Id,Kernel_Name,Counter_Name,Counter_Value,Start_Timestamp,End_Timestamp\n"
    b"1,2,k,SQ_WAVES,1.5,3,4\n1,2,k,SQ_INSTS,2,3,4\n",
    b"Index,KernelName,SQ_WAVES,BeginNs,EndNs\n0,k,1,2,3\n1,k,1,2,3\n",
    b'{"traceEvents": [{"cat": "kernel", "name": "k", "dur": 1, "args": {"External id": 2}}]}',
]
EDITS = st.tuples(
    st.integers(0, 2500),
    st.integers(0, 9),
    st.sampled_from([b"", *map(str.encode, '",\n;-e.[{\0'), b"\xff"]),
)


@given(
    st.sampled_from([s for s in SAMPLES if s[:3] not in (b"PAR", b"ARR", b"\xff" * 3)]),
    st.lists(EDITS, max_size=3),
)
def test_a_damaged_text_is_read_or_refused_and_never_crashes(tmp_path_factory, content, edits):
    for start, length, insertion in edits:
        start %= len(content) + 1
        content = content[:start] + insertion + content[start + length :]
    path = written(tmp_path_factory.getbasetemp(), {"damaged/x": content})
    try:
        assert None not in opened(path).records["kernel"]
    except ReadError as error:
        assert str(error).startswith(f"{path}:")
