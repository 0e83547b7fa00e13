import json
import math
import random

import pytest

from finitewatch import Client
from tests.rig.commands import as_json, invoke, refusal
from tests.rig.files import written


def compared(folder, before, after, *options):
    """Each side has each kernel's times in microseconds."""
    for name, times in (("a", before), ("b", after)):
        rows = (f"{kernel},{1000 * time:e}\n" for kernel, each in times.items() for time in each)
        written(folder, {name: "kernel,duration_ns\n" + "".join(rows)})
    return as_json("compare", folder / "a", folder / "b", *options)


def changes(report):
    return {kernel["kernel"]: kernel["change"] for kernel in report["kernels"]}


def test_kernels_are_slower_faster_new_or_gone_with_the_largest_change_first(tmp_path):
    before = {
        "up": [100, 101, 99],
        "down": [50, 51, 49],
        "gone": [5],
        "same": [70, 71],
        "once": [90],
    }
    after = {
        "up": [130, 131, 129],
        "down": [40, 41, 39],
        "new": [9],
        "same": [71, 72],
        "once": [97],
    }
    report = compared(tmp_path, before, after)
    assert list(changes(report).items()) == [
        *(("up", "slower"), ("down", "faster"), ("new", "new"), ("gone", "gone"))
    ]
    assert [
        report["kernels"][0][key] for key in ("ratio", "noise", "seconds_added")
    ] == pytest.approx([1.3, 0.05, 90e-6])
    assert report["summary"] == (
        "Of 6 kernels: 1 slower, 1 faster, 1 new, 1 gone. The largest change is up: slower +30%, "
        "+90 µs over its launches."
    )
    assert (report["unchanged"][0]["noise"], report["unchanged"][0]["noise_source"]) == (
        0.1,
        "assumed",
    )
    assert "up" not in changes(compared(tmp_path, before, after, "--threshold", 40))


@pytest.mark.parametrize("launches", [(2, 2), (5, 5), (30, 30), (4, 9), (200, 50)])
def test_noise_alone_is_rarely_taken_for_a_change(tmp_path, launches):
    draw = random.Random(0).lognormvariate
    runs = [
        {f"k{n}": [draw(5, 0.2) for _ in range(count)] for n in range(200)} for count in launches
    ]
    assert len(changes(compared(tmp_path, *runs))) <= 5


def test_a_kernel_that_runs_at_several_sizes_is_compared_launch_by_launch(tmp_path):
    jitter, sizes = random.Random(0).gauss, [20, 900, 20, 4000, 150, 20]
    before, after = (
        {"k": [size * scale * jitter(1, 0.01) for size in sizes]} for scale in (1, 1.2)
    )
    assert changes(compared(tmp_path, before, after)) == {"k": "slower"}


def test_a_change_that_the_noise_hides_and_more_launches_are_both_shown(tmp_path):
    sizes = [20, 20, 20, 1000]
    compared(tmp_path, {"k": sizes * 10}, {"k": [1.6 * size for size in sizes] * 11})
    words = " ".join(invoke("compare", tmp_path / "a", tmp_path / "b").stdout.split())
    for part in (
        "1 kernel vary too much",
        "40 launches in 10.6 ms",
        "44 launches in 18.7 ms",
        "uncertain +60%",
    ):
        assert part in words


def test_invalid_values_count_per_record(tmp_path):
    head, row = "kernel,duration_ns,a,b,c\n", "k,9,nan,inf,1\n"
    written(tmp_path, {"a": head + row, "b": head + row.replace("inf,1", "1,-inf") * 3})
    found = as_json("compare", tmp_path / "a", tmp_path / "b")["invalid_values"]
    assert {(each["metric"], each["change"], each["before"], each["after"]) for each in found} == {
        ("b", "gone", 1, 0),
        ("c", "new", 0, 3),
    }


def test_a_real_capture_differs_only_in_the_kernel_that_was_made_slower(captures, tmp_path):
    path = next((captures / "nvidia" / "kineto-a100-alexnet").glob("trace.json"))
    assert as_json("compare", path, path)["kernels"] == []
    kernels, trace = as_json("roofline", path)["kernels"], json.loads(path.read_text())
    slowest = max(kernels, key=lambda kernel: kernel["time_share"])["kernel"]
    for event in trace["traceEvents"]:
        if event.get("name") == slowest:
            event["dur"] *= 1.2
    report = as_json("compare", path, written(tmp_path, {"t.json": json.dumps(trace)}))
    assert changes(report) == {slowest: "slower"}
    assert report["kernels"][0]["ratio"] == pytest.approx(1.2)


def test_names_stay_text_in_the_page_and_the_csv(tmp_path):
    compared(tmp_path, {"=<script>": [10]}, {"=<script>": [20]})
    invoke("compare", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c.html")
    page = (tmp_path / "c.html").read_text()
    assert ("<script>" in page, "=&lt;script&gt;" in page) == (False, True)
    rows = invoke("compare", tmp_path / "a", tmp_path / "b", "--format", "csv").stdout
    assert "\n'=<script>,slower,2.0," in rows


def test_a_second_job_or_a_missing_one_is_not_ignored(tmp_path):
    for command in ("roofline", "analyze"):
        assert "finitewatch compare" in refusal(command, "--job-id", "a", "--job-id", "b")
    assert "name two" in refusal("compare", tmp_path)


def test_jobs_are_compared_with_each_other_and_with_a_file(daemon, tmp_path):
    for job_id, scale, value in (("monday", 1.0, 1.0), ("friday", 1.5, math.nan)):
        with Client(daemon.endpoint, job_id=job_id) as client:
            times = [scale * 1000 * each for each in (60, 100, 140) * 30]
            client.send({"kernel": "k", "duration_ns": times, "x": value})
    path = written(tmp_path, {"a": "kernel,duration_ns\nk,100000\n"})
    for names in (["monday", "friday"], [path, "--job-id", "friday"]):
        report = as_json("compare", *names, "--url", daemon.url)
        assert changes(report) == {"k": "slower"}
        assert [(each["metric"], each["after"]) for each in report["invalid_values"]] == [("x", 90)]
    report = as_json("compare", "--job-id", "monday", "--job-id", "friday", "--url", daemon.url)
    # 99% of the difference of two means of 90, with deviations of 32.8% and 49.3%.
    assert report["kernels"][0]["noise"] == pytest.approx(
        2.66 * math.hypot(0.328, 0.493) / 90**0.5, 0.01
    )
    assert "no such file or folder" in refusal("compare", "monday", "sunday", "--url", daemon.url)
