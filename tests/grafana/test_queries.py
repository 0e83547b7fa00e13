"""The queries of the committed JSON, against a real Prometheus that scrapes a real daemon."""

import json
import math
import re
import time
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest

from finitewatch.agent.client.client import InternalClient
from finitewatch.protocol.tensor_records import timing_row
from tests.rig.daemon_process import DaemonProcess
from tests.rig.monitoring import Monitoring
from tests.rig.waiting import eventually

FOLDER = Path(__file__).parents[2] / "grafana" / "dashboards"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in FOLDER.iterdir()}
JOB = """lab\\ana's "run" `x` (v1.2|b) {ü} & 100%"""
BANDWIDTH, COMPUTE = {"dram": 2e12, "l2": 5e12}, {"fp32": 2e13, "matrix_bf16": 4e14}
KERNELS = {
    "kernel": ["gemm<8, 'T'>", "relu", "softmax"],
    "duration_ns": [90_000, 4_000, 10_000],
    "flops": [2e10, 1e6, 3e7],
    "dram_bytes": [4e7, 6e6, math.nan],
    "l2_bytes": [2e8, 8e6, 2e7],
    "precision": ["bf16", "fp32", "fp32"],
}
ROOFS = {
    "only bandwidth": {"bandwidth": {"dram": 2e12}},
    "only compute": {"compute": {"fp32": 2e13}},
    "no roof": None,
}


def training(phase):
    step = {"record": "step", "loss_scale": 1024.0, "headroom": 3.0, "abs_max": 21835.0}
    step |= {"dtype": "float16", "module": "mlp", "tensor": "output"}
    fault = {"turn": 5, "step": 5, "fault_turn": 5, "fault_step": 5}
    origin = {"record": "tensor", "role": "origin", "module": "mlp", "tensor": "output", "nan": 7}
    clean = [step | {"turn": turn, "step": turn} for turn in range(5)]
    return [*clean, fault | origin | {"phase": phase}, fault | step | {"damaged": 1, "skips": 1}]


class Grafana:
    """Asks Prometheus as Grafana would, with the variables filled in."""

    def __init__(self, daemon, prometheus):
        self.daemon, self.prometheus = daemon, prometheus

    @cached_property
    def jobs(self):
        """The value of each of the variable's options, by its text."""
        variable = DASHBOARDS["job"]["templating"]["list"][1]
        query = re.fullmatch(r"query_result\((.+)\)", variable["query"])[1].replace(
            "$__range", "1h"
        )
        labels = (each["metric"] for each in self.prometheus.api("query", query=query)["result"])
        lines = ("{" + ",".join(f'{k}="{v}"' for k, v in each.items()) + "} 1 0" for each in labels)
        pattern = variable["regex"].strip("/").replace("(?<", "(?P<")
        return dict(re.search(pattern, line).group("text", "value") for line in lines)

    def run(self, target, job=JOB, later=0):
        instance = re.escape(self.daemon.url.removeprefix("http://")).replace("\\", "\\\\")
        values = {"__range": "3600s", "__interval": "1m", "__rate_interval": "1m"}
        quoted = self.jobs[job].replace('"', '\\"')
        values |= {"{job:doublequote}": f'"{quoted}"', "instance": instance}
        expr = re.sub(r"\$(\{.*?\}|[a-z_]+)", lambda found: values[found[1]], target["expr"])
        now = time.time() + later
        if target.get("instant"):
            return self.prometheus.api("query", query=expr, time=now)["result"]
        answer = self.prometheus.api("query_range", query=expr, start=now - 60, end=now, step=1)
        return [each | {"value": each["values"][-1]} for each in answer["result"]]

    def panel(self, dashboard, title, *labels, **options):
        """The last value of each of the panel's queries, keyed by `labels`."""
        [panel] = [each for each in DASHBOARDS[dashboard]["panels"] if each["title"] == title]
        found = {}
        for target in panel["targets"]:
            for series in self.run(target, **options):
                key = tuple(series["metric"].get(label) for label in labels)
                found.setdefault(key, []).append(float(series["value"][1]))
        return found

    def roofline(self, job):
        return self.panel("job", "Roofline", "series", "point", job=job)


@pytest.fixture(scope="module")
def grafana(tmp_path_factory, program):
    folder = tmp_path_factory.mktemp("dashboards")
    with ExitStack() as stack:
        daemon = DaemonProcess(folder, config="journal: {checkpoint_seconds: 1}").start()
        stack.callback(daemon.kill)
        prometheus = stack.enter_context(closing(Monitoring(folder, program)))
        prometheus.start_prometheus(daemon)

        def client(job_id, **source):
            made = InternalClient(daemon.endpoint, job_id=job_id, node="n1", **source)
            return stack.enter_context(made)

        def deliver(sender, kernels=None, tensors=None):
            if kernels:
                sender.send(kernels)
            if tensors:
                sender.send_tensor_records(tensors)
            assert sender.flush(30)

        rank = {"rank": 0, "world_size": 1}
        roof = {"bandwidth": BANDWIDTH, "compute": COMPUTE}
        deliver(client(JOB, gpu_uuid="GPU-a", ceilings=roof, **rank), KERNELS, training("forward"))
        with mock.patch("finitewatch.agent.client.identity.program", return_value="another"):
            deliver(client("second", gpu_uuid="GPU-a", **rank), tensors=training("backward"))
            deliver(client("alone", gpu_uuid="GPU-b", **rank), tensors=training("forward"))
        for number, seconds in ((1, 1.0), (2, 1.3)):
            rows = [timing_row("steps", period, "Net", 1, seconds) for period in range(5)]
            deliver(client(JOB, rank=number, gpu_uuid=f"GPU-{number}"), tensors=rows)
        reporter = client("n1", reporter="node")
        reporter.send_gpu_records([{"gpu_uuid": "GPU-c", "conditions": "hw_slowdown power_cap"}])
        deliver(reporter)
        deliver(client("bad data", gpu_uuid="GPU-a", **rank), tensors=training("input"))
        for job_id, ceilings in ROOFS.items():
            relu = {name: column[1:2] for name, column in KERNELS.items()}
            deliver(client(job_id, ceilings=ceilings), relu)
        warned = client("warned")
        deliver(warned, {"kernel": "k", "hits": [1.0] * 200})
        deliver(warned, {"kernel": "k", "hits": [math.nan]})
        refused = client("warned")
        refused.send({"hits": [1]})
        assert not refused.flush(30)
        daemon.jobs()  # until this, series by kernel can trail the counts
        caught_up = time.time()

        # What was sent last has been scraped, and every rule has run since.
        eventually(lambda: prometheus.query(f"timestamp(up) > {caught_up}"))
        eventually(lambda: prometheus.query("sum(finitewatch_refused_messages_total) > 0"))
        eventually(lambda: prometheus.query('incident:finitewatch_active:max{job_id="warned"}'))
        eventually(lambda: prometheus.query("count(finitewatch_gpu_suspect) == 2"))
        eventually(lambda: prometheus.query('{__name__=~".+:increase1m", job_id="warned"}'))
        eventually(lambda: prometheus.query("finitewatch_commit_timestamp_seconds > 0"))
        yield Grafana(daemon, prometheus)


@pytest.mark.parametrize("name", sorted(DASHBOARDS))
def test_every_query_of_every_panel_returns_finite_data(grafana, name):
    for panel in DASHBOARDS[name]["panels"]:
        for target in panel.get("targets", ()):
            values = [float(series["value"][1]) for series in grafana.run(target)]
            assert values and all(map(math.isfinite, values)), (panel["title"], target["expr"])


def test_every_column_and_legend_names_a_label_that_its_query_returns(grafana):
    for panel in (panel for each in DASHBOARDS.values() for panel in each["panels"]):
        named = set(re.findall(r"{{(\w+)}}", json.dumps(panel.get("targets"))))
        for step in panel.get("transformations", ()):
            named |= {n for n in step["options"].get("includeByName", ()) if "Value" not in n}
        found = {
            label
            for target in (panel["targets"] if named else ())
            for job in (JOB, "warned")
            for series in grafana.run(target, job)
            for label in series["metric"]
        }
        assert named <= found, panel["title"]


def test_the_variables_offer_every_job_and_the_daemon(grafana):
    assert set(grafana.jobs) == set(grafana.daemon.jobs())
    assert grafana.jobs["bad data"] == "bad data"  # so that a link can name a job by its id
    _, variable = DASHBOARDS["daemon"]["templating"]["list"]
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    values = grafana.prometheus.api(f"label/{label}/values", **{"match[]": selector})
    assert values == [grafana.daemon.url.removeprefix("http://")]


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_annotations_carry_the_summaries_of_incidents(grafana, name):
    annotations = DASHBOARDS[name]["annotations"]["list"]
    for annotation, job in zip(annotations, (JOB, "warned"), strict=True):
        marks = [series["metric"] for series in grafana.run(annotation, job)]
        [incident] = grafana.daemon.report(job)["incidents"]
        assert [mark["summary"] for mark in marks if mark["job_id"] == job] == [incident["summary"]]


def test_jobs_are_counted_by_severity(grafana):
    titles = ("Critical jobs", "Jobs with warnings", "Healthy jobs")
    assert [grafana.panel("cluster", title)[()] for title in titles] == [[4], [1], [3]]


def test_a_gpu_is_suspect_for_unrelated_jobs_or_for_what_it_reports(grafana):
    found = grafana.panel("cluster", "Why each GPU is suspect", "gpu_uuid", "reason")
    assert found == {("GPU-a", "unrelated_jobs"): [1], ("GPU-c", "hw_slowdown"): [1]}
    assert grafana.prometheus.query(
        'gpu_uuid_node:finitewatch_origin_jobs:count7d{gpu_uuid="GPU-a"}'
    )


def test_a_straggler_is_shown_with_its_job(grafana):
    assert grafana.panel("job", "Stragglers", "rank") == {("2",): [pytest.approx(1.3)]}


def test_a_count_that_is_born_above_zero_shows_in_full(grafana):
    found = grafana.panel("job", "Invalid tensor elements by node", "node", "kind")
    assert found == {("n1", "nan"): [7]}


@pytest.mark.parametrize("later", [0, 1800], ids=["now", "after its series are gone"])
def test_the_origin_is_that_of_the_chosen_job_alone(grafana, later):
    labels = ("job_id", "severity", "rank", "step", "phase", "module", "gpu_uuid")
    found = grafana.panel("job", "Origin", *labels, later=later)
    seconds = grafana.daemon.metrics().total("incident_last_timestamp_seconds", job_id=JOB)
    origin = (JOB, "critical", "0", "5", "forward", "mlp", "GPU-a")
    assert found == {origin: [pytest.approx(seconds * 1000, abs=1)]}


def test_the_points_of_the_roofline_are_those_of_the_api(grafana):
    expected = {
        (level, kernel["kernel"]): pytest.approx([point["intensity"], kernel["flop_rate"]])
        for kernel in grafana.daemon.roofline(JOB)["kernels"]
        for level, point in kernel["levels"].items()
        if not point["excluded"]
    }
    assert len(expected) == 5
    drawn = grafana.roofline(JOB)
    assert {key: xy for key, xy in drawn.items() if not key[0].startswith("roof ")} == expected


def test_the_roofs_meet_at_the_ridges_of_the_api_and_span_every_point(grafana):
    drawn, ridges = grafana.roofline(JOB), grafana.daemon.roofline(JOB)["ceilings"]["ridges"]
    intensities = [x for (series, _), (x, _) in drawn.items() if series in BANDWIDTH]
    for level, bandwidth in BANDWIDTH.items():
        x, y = drawn[f"roof {level}", "start"]
        assert x < min(intensities) and y == pytest.approx(x * bandwidth)
        assert drawn[f"roof {level}", "end"] == pytest.approx([ridges["matrix_bf16"][level], 4e14])
    for precision, peak in COMPUTE.items():
        assert drawn[f"roof {precision}", "start"] == pytest.approx([ridges[precision]["l2"], peak])
        x, y = drawn[f"roof {precision}", "end"]
        assert x > max(intensities) and y == peak


@pytest.mark.parametrize(
    ("job", "roofs"),
    [("only bandwidth", ["roof dram"]), ("only compute", ["roof fp32"]), ("no roof", [])],
)
def test_a_job_with_half_a_roof_or_none_has_its_points_and_that_half(grafana, job, roofs):
    drawn = grafana.roofline(job)
    assert {series for series, _ in drawn} == {"dram", "l2", *roofs}
    assert all(x > 0 and y > 0 for x, y in drawn.values())
    for roof in roofs:
        assert drawn[roof, "start"][0] < drawn["dram", "relu"][0] < drawn[roof, "end"][0]


def test_a_job_with_no_kernels_is_told_so_in_the_legend_of_the_roofline(grafana):
    [(series, _)] = grafana.roofline("second")
    assert "this job sent no kernel" in series
