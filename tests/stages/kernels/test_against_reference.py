import json
import math
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.grammar import FUNCTIONS
from finitewatch.metrics.formula.printer import show
from tests.rig import reference
from tests.rig.offline import Offline
from tests.rig.strategies import FLOATS, INTEGERS, SENTINEL, formulas

pytestmark = pytest.mark.slow

PER_RECORD = {
    name: FUNCTIONS[name]
    for name in FUNCTIONS.keys() - {"AVG", "SUM", "STD", "MEDIAN", "QUANTILE", "CONCAT"}
} | {"MIN": (2, 3), "MAX": (2, 3), "ROUND": (1, 1)}
TYPES = {"x": pa.float64(), "y": pa.float64(), "i": pa.int64(), "j": pa.int64()}
LIMITS = {"y": (None, 1e100, [SENTINEL]), "j": (-1, None, [SENTINEL]), "first": (-5, 500, [])}


def leaves(*more_names):
    names = st.builds(tree.Name, st.sampled_from([*TYPES, *TYPES, "missing", *more_names]))
    numbers = st.builds(tree.Number, st.sampled_from([0, 1, 2, 0.5, 49.0, math.inf, math.nan]))
    return st.one_of(names, names, numbers, st.just(tree.Absent()))


ROWS = st.lists(
    st.fixed_dictionaries(
        {"kernel": st.sampled_from("ab"), "x": FLOATS, "y": FLOATS, "i": INTEGERS, "j": INTEGERS}
    ),
    min_size=1,
    max_size=30,
)


def pack_of(metrics):
    def limits(name):
        return dict(zip(("min", "max", "sentinels"), LIMITS.get(name, ()), strict=False))

    return json.dumps(
        {
            "metrics": {name: {"expr": show(f)} | limits(name) for name, f in metrics.items()},
            "counters": {name: limits(name) for name in ("y", "j")},
        }
    )


def cells_of(row, metrics):
    cells = {}
    for name in [*TYPES, *metrics]:
        if name in metrics:
            cell = reference.evaluate(metrics[name], cells)
        else:
            cell = reference.counter(row[name])
        cells[name] = reference.limited(cell, *LIMITS.get(name, ()))
    return cells


@settings(max_examples=settings.default.max_examples // 2)
@given(
    formulas(leaves(), PER_RECORD),
    st.lists(formulas(leaves("first", "first"), PER_RECORD), min_size=6, max_size=6),
    ROWS,
)
def test_the_stages_agree_with_a_plain_loop_over_rows(first, others, rows):
    metrics = {"first": first} | {f"m{index}": other for index, other in enumerate(others)}
    expected = [cells_of(row, metrics) for row in rows]
    run = Offline(pack_of(metrics))
    run.send(pa.Table.from_pylist(rows, pa.schema({"kernel": pa.string()} | TYPES)))

    for record, cells in zip(run.records("clean").to_dicts(), expected, strict=True):
        finite = {n: c.value if c.verdict == "finite" else None for n, c in cells.items()}
        assert {name: record[name] for name in cells} == pytest.approx(finite)

    invalid = {
        (index, name, cell.verdict, cell.cause)
        for index, cells in enumerate(expected)
        for name, cell in cells.items()
        if cell.verdict not in ("finite", "absent")
    }
    quarantine = run.records("quarantine").select("_record", "metric", "kind", "cause").rows()
    assert sorted(quarantine) == sorted(invalid)

    scraped = run.metrics()
    counts = Counter(cell[1:] for cell in invalid)
    assert scraped.by("invalid_values_total", "metric", "kind", "cause") == counts
    absent = Counter(name for cells in expected for name in cells if cells[name].value is None)
    assert scraped.by("absent_values_total", "metric") == absent
    means = scraped.by("metric_value", "kernel", "metric")
    for kernel, name in [(kernel, name) for kernel in "ab" for name in metrics]:
        mine = [c[name] for row, c in zip(rows, expected, strict=True) if row["kernel"] == kernel]
        values = [cell.value for cell in mine if cell.verdict == "finite"]
        if not values:
            assert (kernel, name) not in means
        elif max(map(abs, values)) < 1e100:
            tolerance = 1e-9 * max(map(abs, values))
            assert means[kernel, name] == pytest.approx(sum(values) / len(values), abs=tolerance)
