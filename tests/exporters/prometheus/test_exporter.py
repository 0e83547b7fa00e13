import math
import subprocess
from collections import Counter

import numpy as np
import pytest

from finitewatch.exporters.prometheus.labels import label
from tests.rig.offline import Offline

PACK = "metrics: {ratio: {expr: a / b, unit: ratio}, total: {expr: SUM(a)}}"


def test_kernel_counters_sum_finite_values_in_base_units():
    run = Offline()
    run.send(
        {
            "kernel": ["gemm", "gemm", "gemm", "copy"],
            "duration_ns": [1e9, 5e8, -1, 10],
            "flops": [100.0, math.inf, 1.0, None],
            "l2_bytes": [1, 2, 3, 4],
        }
    )
    scraped = run.metrics()
    assert scraped.by("kernel_launches_total", "kernel") == {"gemm": 3, "copy": 1}
    assert scraped.by("kernel_seconds_total", "kernel") == {"gemm": 1.5, "copy": 1e-8}
    assert scraped.by("kernel_flops_total", "kernel") == {"gemm": 101}
    assert scraped.by("kernel_bytes_total", "kernel", "level") == {
        ("gemm", "l2"): 6,
        ("copy", "l2"): 4,
    }


def test_finite_values_that_add_up_to_infinity_give_no_sample():
    run = Offline(PACK)
    run.send({"kernel": "k", "flops": [1e308, 1e308], "a": 1e308, "b": 1})
    scraped = run.metrics()
    assert all(math.isfinite(sample.value) for sample in scraped.all)
    assert scraped.total("kernel_launches_total") == 2


@pytest.mark.parametrize(
    ("jobs", "total", "per_job"), [(1, 50_000, 100), (40, 200, 100), (9, 2000, 400)]
)
def test_series_stay_within_their_caps_and_still_add_up(jobs, total, per_job):
    run = Offline(PACK, max_series=total, max_series_per_job=per_job)
    random = np.random.default_rng(1)
    previous, records, invalid = {}, 0, 0
    for _ in range(3):
        for job in range(jobs):
            counters = {f"c{n}": [math.nan, None, math.inf] * 20 for n in random.choice(99, 8)}
            sizes = dict.fromkeys(("flops", "dram_bytes", "l2_bytes", "l1_bytes", "lds_bytes"), 1)
            names = [f"k{n}" for n in random.integers(500, size=60)]
            row = {"kernel": names, "duration_ns": 1, "a": 1, "b": 2} | sizes | counters
            run.send(row, f"job{job}", node=f"n{random.integers(50)}")
            records, invalid = records + 60, invalid + 40 * len(counters)
        scraped = run.metrics()
        of_jobs = [
            sample
            for sample in scraped.all
            if "job_id" in sample.labels and "incident" not in sample.name
        ]
        assert len(of_jobs) == scraped.total("job_series") <= total
        assert max(Counter(sample.labels["job_id"] for sample in of_jobs).values()) <= per_job
        for name in ("kernel_records", "kernel_launches", "kernel_flops"):
            assert scraped.total(f"{name}_total") == records
        assert scraped.total("invalid_values_total") == invalid
        assert scraped.total("invalid_values_total", kind="nan") == invalid / 2
        counts = {
            (s.name, *s.labels.values()): s.value for s in of_jobs if s.name.endswith("_total")
        }
        assert all(counts[key] >= value for key, value in previous.items())
        previous = counts
    assert scraped.matching("kernel_launches_total", kernel="other")
    if jobs < 10:
        assert scraped.total("metric_value", metric="total") == records


def test_awkward_names_get_labels_of_their_own_that_promtool_accepts(program):
    long = "void kernel<" + "T, " * 2000
    names = [
        "other",
        "",
        " ",
        'q"uo\\te\n',
        "q\0",
        "日本語",
        f"{long}1>",
        f"{long}2>",
        label(long, 100),
    ]
    run = Offline(PACK)
    for job_id in ("other", "a/b\n"):
        run.send({"kernel": [*names, long], "a": math.nan, "b": None, "flops": 1}, job_id)
    scraped = run.metrics()
    labels = scraped.by("kernel_launches_total", "job_id", "kernel")
    assert list(labels.values()) == [1] * 20
    assert all(len(kernel) <= 100 and "other" not in (job, kernel) for job, kernel in labels)
    lint = subprocess.run(
        [program("promtool"), "check", "metrics"],
        input=scraped.text,
        capture_output=True,
        text=True,
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")
