import pytest

from tests.rig.commands import as_json, invoke, refusal
from tests.rig.files import written

WORKLOAD = {
    "run/pmc_perf.csv": """\
Dispatch_ID,Kernel_Name,SQ_WAVES,SQ_INSTS,SQ_BUSY_CU_CYCLES,GRBM_GUI_ACTIVE,TCC_HIT[0],TCC_HIT[1],\
SQ_ACCUM_PREV_HIRES,Start_Timestamp,End_Timestamp
0,k,2,10,100,20,1,7,999,0,1000
1,k,0,30,900,60,3,9,999,0,3000
""",
    "run/SQ_LEVEL_WAVES.csv": "Kernel_Name,SQ_WAVES,SQ_ACCUM_PREV_HIRES\nk,4,40\nk,5,100\n",
    "run/sysinfo.csv": "gpu_arch,num_xcd,total_l2_chan,num_hbm_channels,max_mclk,max_waves_per_cu,"
    "cu_per_gpu\ngfx942,2,2,4,1000,32,304\n",
    "run/roofline.csv": "device,HBMBw\n0,50\n",
}
PANEL = """\
Panel Config:
  id: 900
  data source:
  - raw_csv_table: {{id: 900, source: sysinfo.csv}}
  - metric_table:
      id: 901
      title: Ours
      header: {{metric: Metric, value: Avg, unit: Unit, peak: Peak, pop: Percent of Peak}}
      metric:
        Row:
          value: {value}
          units: (Req + $normUnit)
          {more}
"""


def cells(folder, value, *options, more="", panel=None):
    panel = panel or PANEL.format(value=value, more=more)
    written(folder, WORKLOAD | {"panels/0900.yaml": panel})
    rows = as_json("analyze", folder / "run", "--pack", folder / "panels", *options)["metrics"]
    return {(row["metric"], row["column"]): row for row in rows}


@pytest.mark.parametrize(
    ("formula", "more", "expected"),
    [
        ("SUM(SQ_INSTS) / SUM($denom)", "", 20),
        ("SUM(NOISE_CLAMP(SQ_INSTS - 20, SQ_INSTS))", "", 10),
        ("$num_memory_channels + $hbmBandwidth + $HBMBw_empirical_peak", "", 4 + 128 + 50),
        ("AVG(SQ_ACCUM_PREV_HIRES / SQ_WAVES)", "coll_level: SQ_LEVEL_WAVES", 15),
        (
            "AVG(SQ_ACCUM_PREV_HIRES / $GRBM_GUI_ACTIVE_PER_XCD)",
            "coll_level: SQ_LEVEL_WAVES",
            11 / 3,
        ),
        ("AVG(SQ_WAVES)", "coll_level: SQ_IFETCH_LEVEL", None),
        ("SUM(SQ_LEVEL_WAVES_ACCUM)", "", 140),
        ("$numActiveCUs", "", 28),  # from a mean of 80
        ("$numActiveCUs + 0 * SUM(1)", "", 29),  # from a ratio of sums of 100
        ("AVG(SQ_LOST / SQ_WAVES if SQ_WAVES != 0 else 0)", "", None),
        ("AVG(SQ_INSTS) / AVG(SQ_WAVES)", "", 20),
    ],
)
def test_formulas_of_2025_and_2026(tmp_path, formula, more, expected):
    value = cells(tmp_path, formula, more=more)["Row", "Avg"]["value"]
    assert value == (expected and pytest.approx(expected))


@pytest.mark.parametrize(
    ("norm", "value", "posinf"),
    [("per_kernel", 20, 0), ("per_wave", 5, 1), ("per_cycle", 1, 0), ("per_second", 1e7, 0)],
)
def test_normalisations(tmp_path, norm, value, posinf):
    row = cells(tmp_path, "AVG(SQ_INSTS / $denom)", "--norm", norm)["Row", "Avg"]
    assert (row["value"], row["posinf"]) == (pytest.approx(value), posinf)
    assert row["unit"] == f"Req {norm.replace('_', ' ')}"


def test_a_percentage_of_the_peak_can_be_a_flag(tmp_path):
    for flag, expected in (("true", 25), ("false", None)):
        found = cells(tmp_path, "AVG(SQ_INSTS)", more=f"peak: 80\n          pop: {flag}")
        assert found["Row", "Percent of Peak"]["value"] == expected


def test_a_template_gives_a_box_for_each_channel(tmp_path):
    panel = """\
Panel Config:
  data source:
  - metric_table:
      id: 1802
      header: {metric: Channel, expr: Expression}
      metric:
        Channel ::_1: {expr: "TCC_HIT[::_1]"}
        placeholder_range: {"::_1": $total_l2_chan}
      cli_style: simple_box
"""
    found = cells(tmp_path, "", panel=panel)
    assert [row["value"] for row in found.values()] == [1, 1.5, 2, 2.5, 3, 7, 7.5, 8, 8.5, 9]
    assert found["Channel 1", "Q3"]["metric_id"] == "18.2.1"
    assert len(cells(tmp_path, "", "--set=total_l2_chan=3", panel=panel)) == 15
    checked = as_json("check", "--pack", tmp_path / "panels")["metrics"]
    assert [bool(row["analyze_only"]) for row in checked] == [False, True, True, True, False]


def test_panels_of_another_architecture_are_used_with_a_note(tmp_path):
    written(tmp_path, WORKLOAD | {"gfx90a/a.yaml": PANEL.format(value="AVG(SQ_INSTS)", more="")})
    result = invoke("analyze", tmp_path / "run", "--pack", tmp_path / "gfx90a")
    assert "9.1.0  Row      20" in result.stdout
    assert "the panels are for gfx90a, and the capture is from a gfx942" in result.stderr


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("__import__('os').getcwd()", "0900.yaml:11: 901:Row:Avg, column 17: unexpected '.'"),
        ("AVG(SQ_INSTS / $denom", "0900.yaml:11: 901:Row:Avg, column 22: expected ','"),
        ("AVG(kernel)", "0900.yaml:11: metric 901:Row:Avg"),
        ("QUANTILE(SQ_INSTS, 7)", "the second argument of QUANTILE must be from 0 to 1"),
        ("[a, b]", "0900.yaml:11: expected text"),
    ],
)
def test_a_bad_panel_names_file_line_and_cause(tmp_path, value, message):
    written(tmp_path, WORKLOAD | {"panels/0900.yaml": PANEL.format(value=value, more="")})
    for command in (["check"], ["analyze", tmp_path / "run"]):
        assert message in refusal(*command, "--pack", tmp_path / "panels")


PARTS = """\
_weighted_avg: {Issued: {weight_counter: SQ_WAVES}, Busy: {weight_counter: GRBM_GUI_ACTIVE}}
        Issued:
          value: SUM(SQ_INSTS) / SUM(SQ_WAVES)
          _collectable_id: collect.issued
        Busy: {value: SUM(SQ_BUSY_CU_CYCLES) / SUM(GRBM_GUI_ACTIVE)}
        Both: {value: "COLLECT_SUM(Issued, Busy)"}"""


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("COLLECT_SUM(Issued, Busy)", 40 / 2 + 1000 / 80),
        ("COLLECT_SUM(Both, Busy)", 40 / 2 + 2 * 1000 / 80),
        ("WEIGHTED_AVG(Issued, Busy)", (40 + 1000) / (2 + 80)),
    ],
)
def test_a_row_combines_other_rows(tmp_path, formula, expected):
    assert cells(tmp_path, formula, more=PARTS)["Row", "Avg"]["value"] == pytest.approx(expected)


def test_a_part_without_weight_does_not_spoil_a_weighted_average(tmp_path):
    found = cells(tmp_path, "WEIGHTED_AVG(Issued, Busy)", "--dispatch", 1, more=PARTS)
    assert found["Row", "Avg"]["value"] == 900 / 60


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("COLLECT_SUM(Issued, Idle)", "names 'Idle', which is no row"),
        ("COLLECT_SUM(Row)", "a part of itself"),
        ("WEIGHTED_AVG(Issued, Both)", "needs a weight_counter for Both"),
    ],
)
def test_a_row_that_combines_unknown_rows_is_refused(tmp_path, formula, cause):
    written(tmp_path, WORKLOAD | {"p/0900.yaml": PANEL.format(value=formula, more=PARTS)})
    assert cause in refusal("analyze", tmp_path / "run", "--pack", tmp_path / "p")
