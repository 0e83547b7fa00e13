import math
import statistics

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finitewatch.files.readers.generic import arrow_files
from finitewatch.reports.analysis import totals
from tests.rig.commands import as_json, invoke, refusal, values
from tests.rig.files import written
from tests.rig.offline import Offline

RECORDS = """\
kernel,duration_ns,hits,misses
"gemm<a, b>",100,3,1
copy,200,0,0
"gemm<a, b>",300,nan,2
"gemm<a, b>",-5,1,3
"""
PACK = """\
metrics:
  ratio: {expr: hits / (hits + misses), unit: ratio}
  per_cu: {expr: SUM(misses) / $cus}
  half: {expr: 'CONCAT(kernel, "/2")'}
"""
WHOLE = """\
metrics:
  median: {expr: MEDIAN(x)}
  q: {expr: "QUANTILE(x, 0.25)"}
  mean: {expr: AVG(x)}
  deviation: {expr: STD(x)}
  spread: {expr: AVG(ABS(x - mean))}
  above: {expr: x > AVG(x)}
  deep: {expr: MAX(x - MIN(x - MEDIAN(x))) + spread}
"""


@pytest.fixture
def arguments(tmp_path):
    path = written(tmp_path, {"run.csv": RECORDS, "pack.yaml": PACK})
    return path, "--pack", tmp_path / "pack.yaml"


def test_each_value_comes_with_what_it_left_out(arguments):
    report = as_json("analyze", *arguments)
    rows = {row["metric"]: row for row in report["metrics"]}
    assert rows["ratio"] == {
        **{"group": "all", "table": None, "metric_id": None, "metric": "ratio", "column": None},
        **{"unit": "ratio", "value": 0.5, "verdict": "finite", "cause": None},
        **{"nan": 2, "posinf": 0, "neginf": 0, "out_of_range": 0, "absent": 0},
    }
    assert (rows["duration_ns"]["value"], rows["duration_ns"]["out_of_range"]) == (200, 1)
    assert {tuple(row.values()) for row in report["invalid_values"]} == {
        ("duration_ns", "out_of_range", "bounds", 1),
        ("hits", "nan", "input", 1),
        ("ratio", "nan", "input", 1),
        ("ratio", "nan", "zero_division", 1),
    }


def test_a_missing_fact_costs_only_the_metrics_that_need_it(arguments):
    found = values(*arguments)
    assert (found["all", "per_cu"], found["all", "ratio"]) == (None, 0.5)
    assert "Pass --set cus=VALUE" in invoke("analyze", *arguments).stderr
    assert values(*arguments, "--set", "cus=4")["all", "per_cu"] == 1.5
    assert (
        "no formula uses $cuss; did you mean cus?"
        in invoke("analyze", *arguments, "--set=cuss=4").stderr
    )
    (row,) = as_json("analyze", *arguments, "--set=cus=0", "-m", "per_cu")["metrics"]
    assert (row["value"], row["verdict"], row["cause"]) == (None, "posinf", "zero_division")


def test_filters_and_groups(arguments):
    assert values(*arguments, "--by=kernel", "-k", "GEMM", "-m", "ratio", "-m", "h*") == {
        ("gemm<a, b>", "ratio"): 0.5,
        ("gemm<a, b>", "half"): "gemm<a, b>/2",
        ("gemm<a, b>", "hits"): 2,
        ("gemm<a, b>", "duration_ns"): 200,
    }
    assert values(*arguments, "--dispatch=3", "-m", "misses") == {("3", "misses"): 3}
    assert values(*arguments, "-m", "half") == {("all", "half"): None}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--dispatch=9", "there is no dispatch 9"),
        ("--kernel=conv", "no kernel's name has 'conv'"),
        ("--metric=ratoi", "did you mean ratio?"),
        ("--set=max_sclk=fast", "'fast' is no finite number"),
        ("--set=cus", "--set takes VAR=VALUE"),
        ("--job-id=7", "or else a daemon's job"),
    ],
)
def test_a_choice_of_nothing_is_an_error(arguments, option, message):
    assert message in refusal("analyze", *arguments, option)


def test_the_table_and_its_summary(arguments):
    result = invoke("analyze", *arguments, "--by=kernel", "-m", "ratio")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert lines[0] == ["gemm<a,", "b>"]
    assert ["ratio", "0.5", "ratio", "1", "NaN"] in lines
    assert ["ratio", "-", "ratio", "1", "NaN"] in lines
    assert "1 NaN (zero_division): a denominator was 0" in result.stderr


def test_a_counter_in_another_letter_case_is_the_formulas(arguments):
    clean = values(*arguments)
    arguments[0].write_text(RECORDS.replace("hits,misses", "HITS,Misses"))
    assert values(*arguments) == clean


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.integers(-50, 50).map(float) | st.just(math.inf)),
        min_size=1,
        max_size=12,
    )
)
def test_quantiles_and_nested_aggregates_see_all_tables_of_their_group(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("whole")
    pl.DataFrame(rows, ["kernel", "x"], orient="row").write_parquet(folder / "run.parquet")
    (folder / "pack.yaml").write_text(WHOLE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow_files, "_CELLS_PER_TABLE", 40)
        patch.setattr(totals, "_CELLS_PER_FRAME", 1)
        found = values(folder, "--pack", folder / "pack.yaml", "--by=kernel")
    for kernel in {kernel for kernel, _ in rows}:
        every = [x for name, x in rows if name == kernel]
        if not (xs := [x for x in every if math.isfinite(x)]):
            assert {value for key, value in found.items() if key[0] == kernel} == {None}
            continue
        mean, median = statistics.mean(xs), statistics.median(xs)
        spread = statistics.mean(abs(x - mean) for x in xs)
        expected = {
            "median": median,
            "q": pl.Series(xs).quantile(0.25, "linear"),
            "mean": mean,
            "deviation": statistics.stdev(xs) if xs[1:] else None,
            "spread": spread,
            "above": statistics.mean(x > mean for x in every),
            "deep": max(xs) - (min(xs) - median) + spread,
        }
        assert {name: found[kernel, name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_counters_that_never_share_a_launch_give_one_point_in_a_file_and_in_a_stream(tmp_path):
    sets = [
        {"SQ_INSTS_VALU_ADD_F64": [1, 3], "SQ_INSTS_VALU_MUL_F64": [2, 2]},
        {"SQ_INSTS_VALU_TRANS_F64": [0, 0], "SQ_INSTS_VALU_FMA_F64": [4, math.nan]},
        {"SQ_INSTS_VALU_MFMA_MOPS_F8": [1, 1], "SQ_LDS_IDX_ACTIVE": [5, 5]},
        {"SQ_LDS_BANK_CONFLICT": [6, 6], "TCP_TOTAL_CACHE_ACCESSES_sum": [10, 10]},
    ]
    run = Offline()
    for number, counters in enumerate(sets):
        frame = pl.DataFrame({"kernel": "k", "duration_ns": 10} | counters, strict=False)
        frame.write_ipc(tmp_path / f"{number}.arrow")
        run.send(frame)
    for report in (run.roofline(), as_json("roofline", tmp_path)):
        (kernel,) = report["kernels"]
        assert kernel["flops_by_precision"] == {"fp64": 64 * 12, "matrix_fp8": 512}
        assert kernel["mean_flops"] == 64 * 12 + 512
        assert kernel["levels"]["l1"]["mean_bytes"] == 1280  # the fp8 counter shows a gfx942
        assert kernel["levels"]["lds"]["excluded"] == "invalid_bytes"
    assert values(tmp_path)["all", "flop_rate"] == pytest.approx(1280e8)


def test_a_ratio_over_several_kernels_covers_those_that_have_all_its_inputs(tmp_path):
    frame = pl.DataFrame(
        [("a", 1000, 5000, 3, None), ("a", 1000, None, None, 1), ("c", 2000, 2000, 1, 1)]
        + [("b", 1, None, 100, None)] * 50,
        ["kernel", "duration_ns", "flops", "TCC_HIT_sum", "TCC_MISS_sum"],
        orient="row",
    )
    frame.write_parquet(tmp_path / "run.parquet")
    found = values(tmp_path)
    assert found["all", "flop_rate"] == pytest.approx(1e9 * 12_000 / 4000)
    assert found["all", "l2_hit_rate"] == pytest.approx(70)
    run = Offline(max_series_per_job=200, max_series=400)
    for job in range(50):  # so that each has room for one pooled series
        run.send(frame, f"{job}")
    assert run.metrics().total("metric_value", job_id="0") == pytest.approx(70)


def test_a_page_keeps_a_kernels_name_as_text(tmp_path):
    path = written(tmp_path, {"a.csv": "kernel,duration_ns,flops,dram_bytes\n<script>x,1,2,3\n"})
    assert invoke("roofline", path, "-o", tmp_path / "a.html").exit_code == 0
    page = (tmp_path / "a.html").read_text()
    assert ("<svg" in page, "<script>" in page, "&lt;script&gt;x" in page) == (True, False, True)
