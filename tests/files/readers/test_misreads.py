"""Files that have a wrong reading which looks right."""

import json

import pytest

from finitewatch.files.readers import by_dispatch
from finitewatch.files.readers.nvidia import cells
from finitewatch.files.readers.text import csv_file
from tests.rig.commands import as_json, invoke, refusal
from tests.rig.files import opened, times_of, written

RAW = "ID,Process ID,Kernel Name,dram__bytes.sum,gpu__time_duration.sum\n"
UNITS, ROWS = ",,,Mbyte,us\n", "0,42,a,8.39,12.5\n1,42,b,4.25,40.25\n"
LONG = '"ID","Process ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
COUNTERS = "Dispatch_Id,Agent_Id,Process_Id,Kernel_Name,Counter_Name,Counter_Value,"
COUNTERS += "Start_Timestamp,End_Timestamp\n"
PLAIN = "kernel,duration_ns,flops\n"


def read(folder, text):
    return opened(written(folder, {"x.csv": text}))


def ncu_rows(microseconds, unit="Mbyte", launches=2):
    metrics = f"dram__bytes.sum,{unit},2", f"gpu__time_duration.sum,us,{microseconds}"
    return "".join(f"{n},42,k{n % 2},{metric}\n" for n in range(launches) for metric in metrics)


def amd_rows(counters, start=100, launches=2):
    return "".join(
        f"{n},2,42,k{n % 2},{name},{n},{start + 50 * n},{2 * start + 50 * n}\n"
        for name in counters
        for n in range(launches)
    )


@pytest.mark.parametrize("text", [UNITS + ROWS, ROWS + UNITS, ROWS.replace("\n", "\n" + UNITS, 1)])
def test_the_row_of_units_counts_wherever_sorting_has_put_it(tmp_path, text):
    records = read(tmp_path, RAW + text).records
    assert records["gpu__time_duration.sum"] == [12_500, 40_250]
    assert records["dram__bytes.sum"] == pytest.approx([8.39e6, 4.25e6])


def test_each_joined_run_has_its_own_units_even_without_its_header(tmp_path):
    records = read(tmp_path, RAW + UNITS + ROWS + UNITS.replace("us", "ms") + ROWS).records
    assert records["gpu__time_duration.sum"] == [12_500, 40_250, 12.5e6, 40.25e6]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RAW + ROWS, "x.csv:2: the units row or column is missing"),
        (LONG + "0,42,k,gpu__time_duration.sum,,12.5\n", "x.csv:2: the units row or column is"),
        (RAW + ",,,us,Mbyte\n" + ROWS, "'us' is no unit of size"),
        (RAW + ROWS + UNITS + UNITS.replace("us", "ms"), "x.csv:5: this is a second row of units"),
        (LONG + ncu_rows(1, "Mword"), "'Mword' is no unit of size"),
    ],
)
def test_units_that_are_missing_or_unknown_are_refused(tmp_path, text, cause):
    assert cause in refusal("roofline", written(tmp_path, {"x.csv": text}))


def test_whole_numbers_without_units_and_an_unknown_unit_elsewhere_get_a_note(tmp_path):
    assert "units row or column is missing" in read(tmp_path, RAW + "0,42,a,8,12\n").remarks[0]
    assert "'furlong' is unknown" in read(tmp_path, LONG + "0,42,k,x__y.sum,furlong,2\n").remarks[0]


@pytest.mark.parametrize(("unit", "size"), [("MiB", 2**21), ("Kibyte", 2048), ("GB", 2e9)])
def test_binary_prefixes_are_powers_of_1024(tmp_path, unit, size):
    assert read(tmp_path, LONG + ncu_rows(1, unit)).records["dram__bytes.sum"] == [size, size]


RUNS = {
    "ncu": (LONG, ncu_rows(1), ncu_rows(3)),
    "ncu raw": (RAW, UNITS + "0,42,k0,2,1\n1,42,k1,2,1\n", UNITS + "0,42,k0,2,3\n1,42,k1,2,3\n"),
    "rocprofv3": (COUNTERS, amd_rows(["SQ_WAVES"], 1000), amd_rows(["SQ_WAVES"], 3000)),
    "plain": ('"kernel","duration_ns"\n', "k0,1000\nk1,1000\n", "k0,3000\nk1,3000\n"),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("between", ["", "{}", "\ufeff{}"], ids=["no header", "header", "BOM"])
def test_joined_runs_all_count_although_their_ids_are_the_same(tmp_path, kind, between):
    header, first, second = RUNS[kind]
    path = written(tmp_path, {"x.csv": header + first + between.format(header) + second})
    assert times_of(path) == {"k0": (2, 2e-6), "k1": (2, 2e-6)}


def test_passes_in_any_folders_are_joined_and_repeated_runs_are_not(tmp_path):
    files = {
        f"{folder}/1_counter_collection.csv": COUNTERS + amd_rows([counter], 1000)
        for folder, counter in (
            ("passes/read", "FETCH_SIZE"),
            ("passes/write", "WRITE_SIZE"),
            ("runs/a", "SQ_WAVES"),
            ("runs/b", "SQ_WAVES"),
        )
    }
    written(tmp_path, files)
    assert times_of(tmp_path / "passes") == {"k0": (1, 1e-6), "k1": (1, 1e-6)}
    assert times_of(tmp_path / "runs") == {"k0": (2, 1e-6), "k1": (2, 1e-6)}


def test_the_replays_of_a_range_are_one_launch(tmp_path):
    counters = {"cat": "cuda_profiler_range", "name": "k", "args": {"dram__bytes.sum": 64}}
    replays = [{"ph": "X", "cat": "kernel", "name": "k", "dur": dur} for dur in (1, 2, 3)]
    path = written(tmp_path, {"x": json.dumps({"traceEvents": [counters, *replays]})})
    assert times_of(path) == {"k": (1, 2e-6)}


@pytest.mark.parametrize(
    "launch", ["cudaLaunchKernel", "cuLaunchKernelEx", "hipExtModuleLaunchKernel"]
)
def test_the_time_to_launch_a_kernel_is_not_its_time(tmp_path, launch):
    shapes = {"Input Dims": [[2, 4], [4, 8]], "Input type": ["float", "float"]}
    events = [
        {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 1, "dur": 9, "args": shapes},
        {"ph": "X", "cat": "cuda_runtime", "name": launch, "ts": 2, "dur": 5},
    ]
    report = as_json("roofline", written(tmp_path, {"x": json.dumps({"traceEvents": events})}))
    assert [(k["mean_seconds"], k["mean_flops"]) for k in report["kernels"]] == [(None, 128)]
    assert "launches but no device kernels" in report["warnings"][0]


@pytest.mark.parametrize(
    "rows",
    [
        "a,1,10\nb,2,30\nTotal,3,40\n",
        "Grand Total,3,40\na,1,10\nb,2,30\n",
        "a,1,10\na Total,1,10\nb,2,30\nb Total,2,30\nGrand Total,3,40\n",
        "a,1,10\nb,2,30\nsum,3,40\nAverage,1.5,20\n",
        "a,1,10\nb,2,30\nSumme,3,\n",
    ],
)
def test_a_row_that_sums_up_others_is_left_out_with_a_note(tmp_path, rows):
    capture = read(tmp_path, PLAIN + rows)
    assert capture.records["kernel"] == ["a", "b"]
    assert "is left out" in capture.remarks[0]


@pytest.mark.parametrize(
    ("rows", "notes"),
    [
        ("a,1,10\nSum,1,10\nb,2,30\n", 0),
        ("a,1,10\nb,2,30\nsum,3,40\na,1,10\nb,2,30\nsum,3,40\n", 0),
        ("a,1,10\nb,2,30\nMax,2,30\nTotal,70,9\n", 2),
    ],
)
def test_a_kernel_may_be_named_sum_or_total(tmp_path, rows, notes):
    capture = read(tmp_path, PLAIN + rows)
    assert len(capture.records["kernel"]) == rows.count("\n")
    assert ["counts as a kernel" in each for each in capture.remarks] == [True] * notes


@pytest.mark.parametrize(
    ("times", "note"),
    [
        ("1700000000000930000,1700000000000940000", "good to 10 us only"),
        ("1.70000000001E+18,1.70000000002E+18", "good to 10 ms only"),
        ("1700000000000930017,1700000000000940000", None),
        ("1000,2000", None),
    ],
)
def test_timestamps_that_a_spreadsheet_has_cut_get_a_note(tmp_path, times, note):
    remarks = read(tmp_path, f"Index,KernelName,BeginNs,EndNs\n0,k,{times}\n").remarks
    assert [note in each for each in remarks] == [True] * bool(note)


@pytest.mark.parametrize(
    "text", [PLAIN + "größe,1,1\nb?d,1,1\n", RAW + ",,,byte,µs\n0,42,b?d,1,1\n"]
)
def test_one_stray_byte_spoils_only_itself(tmp_path, text):
    capture = read(tmp_path, text.encode().replace(b"?", b"\xff"))
    assert capture.records["kernel"] in (["größe", "b\ufffdd"], ["b\ufffdd"])
    assert "x.csv:3: the line is not UTF-8" in capture.remarks[0]


@pytest.mark.parametrize("value", ["2,5", "1 000", "1,000.5", "50%"])
def test_a_pack_s_number_in_another_notation_is_refused(tmp_path, value):
    pack = f"variables:\n  scale: {value}\nmetrics:\n  m: {{expr: $scale * x}}\n"
    result = invoke("check", "--pack", written(tmp_path, {"p.yaml": pack}))
    assert result.exit_code == 2
    assert "p.yaml:2" in result.stderr
    assert "decimal point" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        COUNTERS + amd_rows(["SQ_WAVES", "FETCH_SIZE"], launches=300),
        LONG
        + "".join(
            sorted(ncu_rows(7, launches=300).splitlines(True), key=lambda row: "dram" in row)
        ),
    ],
    ids=["rocprofv3", "ncu"],
)
def test_a_file_too_large_to_hold_gives_the_same_records(tmp_path, monkeypatch, text):
    whole = read(tmp_path, text).records
    monkeypatch.setattr(by_dispatch, "_CELLS_PER_RANGE", 1000)
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 16_000)
    monkeypatch.setattr(cells, "_CELLS_PER_FRAME", 250)
    assert len(whole["kernel"]) == 300
    # A dispatch whose rows lie far apart is joined as passes are, which keeps only its duration.
    timeless = dict.fromkeys(["Start_Timestamp", "End_Timestamp"])
    assert read(tmp_path, text).records | timeless == whole | timeless


def test_the_shared_files_give_what_is_expected_of_them(captures):
    folder = captures.parent / "files"
    notes = {
        "trace_launches_without_kernels.json": "CUDA launches but no device kernels",
        "rocprof_timestamps_cut_to_15_digits.csv": "all end in 0000",
        "plain_total_row.csv": "'Total' sums up others",
        "utf8_one_stray_byte.csv": ":5: the line is not UTF-8",
        "ncu_units_row_deleted.csv": "units row or column is missing",
    }
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        result = invoke("roofline", folder / name, "--format", "json")
        assert notes.get(name, "") in result.stderr
        assert name in notes or "kernels" in expected
        if "kernels" in expected:
            found = {
                k["kernel"]: pytest.approx(
                    {key: k[key] for key in ("launches", "mean_seconds")}
                    | {"mean_dram_bytes": k["levels"]["dram"]["mean_bytes"]}
                )
                for k in json.loads(result.stdout)["kernels"]
            }
            assert found == expected["kernels"]
