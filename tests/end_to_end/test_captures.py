import json
from xml.etree import ElementTree

import pytest

from tests.rig.commands import as_json
from tests.rig.daemon_process import finitewatch
from tests.rig.expected import check_amd_roofline, near


def send(daemon, *arguments):
    sent = finitewatch("send", *arguments, "--to", daemon.endpoint, "--format", "json")
    assert sent.returncode == 0, sent.stderr
    return json.loads(sent.stdout)["sent"]


@pytest.mark.parametrize(("name", "records"), [("mixbench_mi200", 167), ("vcopy_mi200", 3)])
def test_a_real_capture_gives_the_expected_roofline(captures, serve, name, records):
    folder, daemon = captures / "amd" / name, serve(draws=True)
    assert send(daemon, folder)[0]["records"] == records
    assert daemon.metrics().by("kernel_records_total", "job_id", "node") == {
        (name, "node0"): records
    }
    report = daemon.roofline(name)
    check_amd_roofline(folder, {"0": report}.get, {})

    assert daemon.stop() == 0
    (written,) = (daemon.data_dir / "rooflines").iterdir()
    assert json.loads((written / "latest.json").read_text()) == report
    assert "FLOP/byte" in "".join(ElementTree.parse(written / "latest.svg").getroot().itertext())


def test_the_daemon_and_the_command_draw_the_same_points_from_every_kind_of_file(captures, serve):
    daemon = serve()
    paths = [
        *(captures / "amd" / n for n in ("vcopy_mi300x_rocpd_csv", "gemm_bf16_mi325x")),
        *(captures / "amd" / n for n in ("rocprofv1_laplacian", "rocprofv3_gemm_gfx950")),
        *(captures / "nvidia" / f"ncu-{n}" for n in ("long-2020-two-runs", "gui-export")),
        *(captures / "nvidia" / n for n in ("ncu-long-launch-failed-nan", "kineto-h100-bert")),
    ]
    send(daemon, *paths)
    for path in paths:
        live, alone = daemon.roofline(path.name), as_json("roofline", path)
        assert live["ceilings"] == alone["ceilings"]
        for theirs, ours in zip(live["kernels"], alone["kernels"], strict=True):
            assert theirs["counts"] == ours["counts"]
            figures = ("mean_seconds", "mean_flops", "flop_rate")
            assert {k: theirs[k] for k in figures} == near({k: ours[k] for k in figures}, 1e-12)


def test_the_daemon_computes_every_cell_of_the_panels_that_check_does_not_list(captures, serve):
    panels, folder = captures / "amd" / "panels", captures / "amd" / "gemm_bf16_mi325x"
    daemon = serve(config=f"packs: [{panels}]")
    send(daemon, folder, "--job-id", "j")

    def cells(*arguments):
        rows = as_json("analyze", *arguments, "--by", "kernel", "-k", "micro_tk")["metrics"]
        return {f"{row['table']}:{row['metric']}:{row['column']}": row for row in rows}

    live, alone = cells("--job-id", "j", "--url", daemon.url), cells(folder, "--pack", panels)
    for name, row in live.items():
        assert row == alone[name] | near({"value": alone[name]["value"]}, 1e-9)
    checked = as_json("check", "--pack", panels / "gfx942")["metrics"]
    listed = {row["metric"] for row in checked if row["analyze_only"]}
    assert {"301:Wavefront Occupancy:Value", "1802:0:Median"} <= listed
    missing = [name.split(":") for name in alone.keys() - live.keys()]
    assert {f"{t}:{'0' if m.isdigit() else m}:{c}" for t, m, c in missing} == listed

    scraped = daemon.metrics()
    assert scraped.matching("metric_value", metric="201:IPC:Avg", unit="Instr/cycle")
    assert not scraped.matching("incident_info")
