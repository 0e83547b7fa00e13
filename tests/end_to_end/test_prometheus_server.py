import math
import subprocess
from collections import Counter

import numpy as np
import pyarrow.compute as pc

from finitewatch import Client
from tests.rig.waiting import eventually

SENTINEL = 140737488355328
PACK = f"""
metrics:
  ratio: {{expr: "hits / requests", unit: ratio, min: 0, max: 1}}
  label: {{expr: 'CONCAT(kernel, "/", hits)'}}
counters:
  power_watts: {{min: 0, sentinels: [{SENTINEL}]}}
"""
# What is written into a healthy record, and the verdicts that must follow.
FAULTS = [
    ({"hits": math.nan}, [("hits", "nan", "input"), ("ratio", "nan", "input")]),
    ({"hits": math.inf}, [("hits", "posinf", "input"), ("ratio", "posinf", "input")]),
    ({"flops": -math.inf}, [("flops", "neginf", "input")]),
    ({"hits": 0.0, "requests": 0}, [("ratio", "nan", "zero_division")]),
    ({"requests": 0}, [("ratio", "posinf", "zero_division")]),
    ({"hits": -1.0, "requests": 0}, [("ratio", "neginf", "zero_division")]),
    ({"hits": 500.0}, [("ratio", "out_of_range", "bounds")]),
    ({"power_watts": SENTINEL}, [("power_watts", "out_of_range", "sentinel")]),
    ({"power_watts": -3.0}, [("power_watts", "out_of_range", "bounds")]),
    ({"requests": None}, [("requests", "absent"), ("ratio", "absent")]),
]
HEALTHY = {"duration_ns": 1000, "flops": 1e6, "hits": 25.0, "requests": 100, "power_watts": 300.0}
SENDERS = [("4711", "gpu1"), ("4711", "gpu2"), ("team/run 7", "gpu1"), ("jöb", "gpu3")]


def test_prometheus_scrapes_exactly_the_injected_counts(serve, monitoring, program):
    daemon = serve(pack=PACK)
    query = monitoring.start_prometheus(daemon).query
    random = np.random.default_rng(7)
    invalid, absent, places = Counter(), Counter(), Counter()
    for job_id, node in SENDERS:
        rows = [HEALTHY | {"kernel": f"k{index % 7}", "index": index} for index in range(1000)]
        for index in random.choice(1000, random.integers(60, 200), replace=False):
            change, verdicts = FAULTS[random.integers(len(FAULTS))]
            rows[index] |= change
            for name, kind, *cause in verdicts:
                places[job_id, node, index, name] += 1
                if kind == "absent":
                    absent[job_id, node, name] += 1
                else:
                    invalid[job_id, node, name, kind, *cause] += 1
        with Client(daemon.endpoint, job_id=job_id, node=node) as client:
            for start in range(0, 1000, 130):
                client.send(rows[start : start + 130])
            assert client.flush(30)

    records = dict.fromkeys(SENDERS, 1000)
    eventually(lambda: query("finitewatch_kernel_records_total", "job_id", "node") == records, 60)
    labels = ["job_id", "node", "metric"]
    assert query("finitewatch_invalid_values_total", *labels, "kind", "cause") == invalid
    assert query("finitewatch_absent_values_total", *labels) == absent
    ratios = 'finitewatch_metric_value{metric="ratio"}'  # series by kernel can trail the counts
    assert set(eventually(lambda: query(ratios, "job_id", "kernel")).values()) == {0.25}
    assert query("up") == {(): 1}

    lint = subprocess.run(
        [program("promtool"), "check", "metrics"],
        input=daemon.get("/metrics")[1],
        capture_output=True,
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, b"")

    nulls = Counter()
    for job_id in dict(SENDERS):
        clean = daemon.records(job_id, "clean")
        for name in [*HEALTHY, "ratio"]:
            assert pc.all(pc.is_finite(clean[name])).as_py()
            gaps = clean.filter(pc.is_null(clean[name])).to_pylist()
            nulls.update((job_id, row["_node"], row["index"], name) for row in gaps)
        assert pc.unique(clean["power_watts"].drop_null()).to_pylist() == [300]
        assert pc.unique(clean["ratio"].drop_null()).to_pylist() == [0.25]
        assert clean["label"].null_count == 0
        quarantined = daemon.records(job_id, "quarantine").to_pylist()
        assert Counter(
            (job_id, *(row[key] for key in ("_node", "metric", "kind", "cause")))
            for row in quarantined
        ) == {key: count for key, count in invalid.items() if key[0] == job_id}
    assert nulls == places
