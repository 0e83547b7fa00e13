import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from finitewatch.metrics.packs.catalog import load_catalog
from finitewatch.metrics.packs.rules import check_types
from finitewatch.protocol.kernel_records import QUANTITIES
from finitewatch.protocol.source import Ceilings
from tests.rig.offline import Offline, catalog_of

ROOT = Path(__file__).parents[3]
RATES = ("flop_rate", "dram_bandwidth", "dram_intensity")
PER_PASS = {"SQ": 8, "TCC": 4, "TCP": 4, "GRBM": 2}


@pytest.mark.parametrize("name", ["gfx908", "gfx90a", "gfx942", "gfx950", "sm_70", "sm_120", "sm_"])
def test_each_architecture_has_a_sound_dozen_beside_its_quantities(name):
    rules = load_catalog().rules_for({"gpu_arch": name})
    check_types(rules.metrics.values())
    assert len(rules.metrics.keys() - set(QUANTITIES)) >= 12
    assert not rules.not_streamable


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx950"])
def test_the_groups_for_rocprofv3_fit_a_pass_each_and_give_every_metric(name):
    job = yaml.safe_load((ROOT / "examples" / "rocprofv3" / f"{name}.yaml").read_text())["jobs"][0]
    run = Offline()
    facts = {"gpu_arch": name, "num_xcd": 1, "cu_per_gpu": 4, "max_waves_per_cu": 32}
    for group in job["pmc_groups"]:
        assert Counter(counter.split("_")[0] for counter in group) <= Counter(PER_PASS)
        counters = {counter: 1 if re.search("32B|CONFLICT", counter) else 9 for counter in group}
        run.send({"kernel": ["k"], "duration_ns": 5} | counters, variables=facts)
    (kernel,) = run.roofline()["kernels"]
    assert kernel["missing_precisions"] == []
    assert [point["excluded"] for point in kernel["levels"].values()] == [None] * 4
    expected = run.catalog.rules_for(facts).metrics.keys() - {*QUANTITIES, *RATES}
    assert expected - run.metrics().by("metric_value", "metric").keys() == set()


def test_gfx950_counts_reads_by_their_size():
    run = Offline()
    reads = {f"TCC_EA0_RDREQ{size}_sum": n for size, n in {"": 6, "_32B": 1, "_64B": 2}.items()}
    writes = {"TCC_EA0_WRREQ_sum": 3, "TCC_EA0_WRREQ_64B_sum": 1, "TCC_BUBBLE_sum": 0}
    run.send({"kernel": ["k"], "TCC_EA0_RDREQ_128B_sum": 3} | reads | writes)
    assert run.roofline()["kernels"][0]["levels"]["dram"]["mean_bytes"] == 544 + 128


@pytest.mark.parametrize(
    ("model", "facts", "bandwidth"),
    [
        ("NVIDIA H100 80GB HBM3", {}, 3350e9),
        ("NVIDIA H100 PCIe", {}, 2000e9),
        ("Tesla T4", {}, 320e9),
        ("AMD Radeon Graphics", {"gpu_chip_id": 30112, "cu_per_gpu": 256}, 8000e9),
        ("MI350", {"gpu_chip_id": 30112, "cu_per_gpu": 128}, None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", {}, None),
        ("NVIDIA H200 NVL", {}, None),
        (None, {}, None),
    ],
)
def test_only_a_whole_known_gpu_gets_published_peaks(model, facts, bandwidth):
    roof = load_catalog().roof(model, facts, None)
    assert (roof and roof.bandwidth["dram"]) == bandwidth


def test_a_users_peaks_replace_others_one_by_one():
    example = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference/roofline.md").read_text(), re.DOTALL
    )[1]
    catalog = catalog_of(example)
    roof = catalog.roof("NVIDIA H100 80GB HBM3", {}, None)
    assert (roof.compute["matrix_bf16"], roof.compute["fp64"]) == (790e12, 33.5e12)
    measured = catalog.roof("NVIDIA H100 80GB HBM3", {}, Ceilings({"dram": 3e12}, {}))
    assert (measured.bandwidth, measured.compute) == ({"dram": 3e12}, {"matrix_bf16": 790e12})
    assert catalog.roof("NVIDIA GeForce RTX 4090", {}, None).origin == "our measurements"
