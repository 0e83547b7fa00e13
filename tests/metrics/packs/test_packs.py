import pytest

from finitewatch.metrics.packs.catalog import load_catalog
from finitewatch.metrics.packs.pack import Limits
from finitewatch.yaml_file import SettingsError
from tests.rig.offline import catalog_of

PACK = """\
metrics:
  l2_hit_ratio: {expr: "hits / (hits + misses)", unit: ratio, min: 0, max: 1}
  clipped:      {expr: "CLAMP(stalls - waits, -inf, 1e6) if waits != 0 else None", max: 1e6}
counters:
  power_watts:  {min: 0, sentinels: [140737488355328, 0x7FFFFFFFFFFFFFF1]}
"""


@pytest.mark.parametrize(
    "content",
    [
        PACK.encode(),
        PACK.replace("\n", "\r\n").encode("utf-8-sig"),
        PACK.encode("utf-16"),
    ],
)
def test_a_pack_adds_to_the_built_in_ones(tmp_path, content):
    (tmp_path / "pack.yaml").write_bytes(content)
    rules = load_catalog([tmp_path]).rules_for({"gpu_arch": "gfx90a"})
    assert {"l2_hit_ratio", "clipped", "dram_bytes"} <= rules.metrics.keys()
    assert rules.limits["clipped"] == Limits(max=1e6)
    assert rules.limits["power_watts"] == Limits(0, None, (2**47, 2**63 - 15))


@pytest.mark.parametrize(
    ("pack", "line", "cause"),
    [
        ("metrics:\n  a: {expr: x}\n  b:\n    unit: s\n    expr: SQR(x)", 5, "did you mean SQRT?"),
        ("metrics:\n  a:\n    exp: x", 3, "did you mean expr?"),
        ("metrics:\n  a: {unit: s}", 2, "expr: this key is required"),
        ("metrics:\n  a: {expr: x}\n  b:", 3, "metric b has no expr"),
        ("metrics:\n  a: x / y", 2, "expected keys and values"),
        ("metric:\n  a: {expr: x}", 1, "did you mean metrics?"),
        ("metrics:\n  a: {expr: x}\n  a: {expr: y}", 3, "a is already on line 2"),
        ("metrics:\n  a: {expr: b}\n  b: {expr: a + 1}", "[23]", "depends on itself"),
        ("metrics:\n  a: {expr: kernel + 1}", 2, "needs a number"),
        ("metrics:\n  a: {expr: 'CONCAT(x, y)'}\n  b: {expr: a * 2}", 3, "needs a number"),
        ("metrics:\n  a: {expr: x, min: 2, max: 1}", 2, "min (2) is above max (1)"),
        ("metrics:\n  flops: {expr: AVG(x)}", 2, "cannot use aggregates"),
        ("metrics:\n  kernel: {expr: x}", 2, "choose another name"),
        ("counters:\n  x:\n    sentinels:\n      - 1\n      - many", 5, "found 'many'"),
        ("counters:\n  x: {sentinels: 5}", 2, "expected a list"),
        ("metrics:\n\ta: {expr: x}", 2, "not valid YAML"),
        ("metrics:\n  a: {expr: MAX(x, y)}", 2, "quote"),
        ("", 1, "no metrics"),
        ("- a", 1, "expected keys and values"),
    ],
)
def test_a_bad_pack_names_file_line_and_cause(pack, line, cause):
    with pytest.raises(SettingsError, match=rf"pack\.yaml:{line}: ") as caught:
        catalog_of(pack)
    assert cause in str(caught.value)


def test_a_pack_for_one_architecture_leaves_others_alone():
    catalog = load_catalog()
    assert "dram_bytes" in catalog.rules_for({"gpu_arch": "gfx90a:sramecc+:xnack-"}).metrics
    assert "flops_matrix_fp8" in catalog.rules_for({"gpu_arch": "gfx941"}).metrics
    assert "flops_fp32" not in catalog.rules_for({"gpu_arch": "gfx908"}).metrics
    assert "dram_bytes" not in catalog.rules_for({"gpu_arch": "gfx1100"}).metrics


def test_metrics_that_a_stream_cannot_compute_are_listed_with_the_reason():
    rules = catalog_of("""
metrics:
  fine: {expr: 100 * AVG(x) / SUM(y)}
  also_fine: {expr: fine * 2}
  median: {expr: MEDIAN(x)}
  nested: {expr: AVG(x / fine)}
  mixed: {expr: x - AVG(x)}
""").rules_for({})
    assert rules.summaries.keys() - rules.not_streamable.keys() >= {"fine", "also_fine"}
    assert {name: why for name in rules.listed if (why := rules.not_streamable.get(name))} == {
        "median": "MEDIAN cannot be merged across batches",
        "nested": "it has an aggregate inside AVG",
        "mixed": "it mixes an aggregate with each record's x",
    }
