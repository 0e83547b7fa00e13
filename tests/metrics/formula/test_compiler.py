import math
import statistics

import polars as pl
import pytest
import yaml

from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.grammar import MAX_DEPTH
from finitewatch.metrics.formula.parser import parse
from finitewatch.metrics.formula.printer import show
from finitewatch.stages.kernels.scope import Scope

inf, nan = math.inf, math.nan


def compute(formula, variables=None, **columns):
    frame = pl.DataFrame(columns or {"unused": [0, 0]})
    scope = Scope(frame.schema, variables or {}, {})
    value = scope.compiler.compile(parse(formula))
    return scope.program.run(frame, [value.expr.alias("result")])["result"].to_list()


@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        ("x > 0", [nan, 1.0, None], [0.0, 1.0, None]),
        ("x == x", [nan, inf], [0.0, 1.0]),
        ("0 < x <= 2", [0, 2, 3], [0.0, 1.0, 0.0]),
        ("x != None", [nan, None], [1.0, 0.0]),
        ("x / 49", [49.0, 98.0], [1.0, 2.0]),
        ("x / (50 - 1)", [49.0, 98.0], [1.0, 2.0]),
        ("1 / (x * 0)", [-1], [inf]),
        ("SUM(2 - 1) + AVG(x)", [3.0], [4.0]),
        ("1 / (5 - x)", [5.0, 6.0], [inf, -1.0]),
        ("MOD(x, 7)", [1e17, -1.0, None], [5.0, 6.0, None]),
        ("MOD(7, x)", [-2, 0, None], [-1.0, nan, None]),
        ("ROUND(x, 0)", [0.5, 1.5, 2.5, inf], [0.0, 2.0, 2.0, inf]),
        ("ROUND(x, 2)", [0.125, 1e308], [0.12, 1e308]),
        ("TO_INT(x)", [-1.9, 1.9, nan, inf], [-1.0, 1.0, nan, inf]),
        ("MAX(x, 1)", [nan, 0.0, inf, None], [nan, 1.0, inf, None]),
        ("CLAMP(x, -inf, 1e6)", [inf, -inf, nan, 3.0], [1e6, -inf, nan, 3.0]),
        ("NAN_TO_NUM(x, -1, inf, 0)", [nan, inf, -inf, None], [-1.0, inf, 0.0, None]),
        ("NOISE_CLAMP(x, 100)", [-3.0, 3.0, nan], [0.0, 3.0, nan]),
        ("COALESCE(missing, x, 7)", [None, nan, 1.0], [7.0, nan, 1.0]),
        ("SUM_PRESENT(missing, x, x)", [None, 2], [None, 4.0]),
        ("missing + x", [1, 2], [None, None]),
        ("1 / x if x != 0 else None", [0, 4, None], [None, 0.25, None]),
        ("x - --inf", [1.0, inf], [-inf, nan]),
        ("missing and x", [0, 1], [0.0, None]),
        ('CONCAT("r", x, "/", 1 / x)', [2, 0, None], ["r2/0.5", "r0/inf", None]),
        ('"hot" if x > 1 else "nan"', [2.0, nan], ["hot", "nan"]),
    ],
)
def test_values(formula, x, expected):
    assert repr(compute(formula, x=x)) == repr(expected)


@pytest.mark.parametrize(
    "formula",
    [
        "end - start",
        "end + -start",
        "(2 * end - 2 * start) / 2",
        "COALESCE(z, end) - MAX(start, 0)",
    ],
)
@pytest.mark.parametrize(("dtype", "start"), [(pl.Int64, 2**62), (pl.UInt64, 2**64 - 9)])
def test_integers_are_subtracted_exactly_and_never_wrap(formula, dtype, start):
    end = pl.Series([start + 1, start - 3], dtype=dtype)
    assert compute(formula, end=end, start=pl.Series([start] * 2, dtype=dtype)) == [1.0, -3.0]


def test_a_product_too_large_for_an_integer_does_not_wrap():
    assert compute("x * x * x - 1", x=[2**62]) == [2.0**186]


def test_variables_are_numbers_or_text():
    formula = 'x * $lanes if $arch == "gfx90a" else None'
    assert compute(formula, {"lanes": 64, "arch": "gfx90a"}, x=[2]) == [128.0]
    assert compute(formula, {"lanes": 64}, x=[2]) == [None]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("AVG(x)", 4.0),
        ("MIN(x)", 1.0),
        ("MAX(x)", 9.0),
        ("SUM(x)", 16.0),
        ("MEDIAN(x)", 3.0),
        ("QUANTILE(x, 0.25)", 1.75),
        ("STD(x)", statistics.stdev([1, 2, 4, 9])),
        ("ROUND(100 * AVG(x / MAX(x)), 0)", 44.0),
        ("SUM(1)", 7.0),
        ("SUM(x * nan)", None),
    ],
)
def test_aggregates_cover_finite_values_only(formula, expected):
    assert compute(formula, x=[1.0, nan, 2.0, inf, None, 4.0, 9.0])[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "column", "cause"),
    [
        ('x + "a"', 5, "CONCAT joins text"),
        ('x if x else "a"', 3, "mix text and numbers"),
        ('x < "a"', 3, "mix text and numbers"),
        ("ROUND(x, x)", 10, "digits"),
        ("QUANTILE(x, 2)", 13, "from 0 to 1"),
    ],
)
def test_a_type_error_points_at_its_column(formula, column, cause):
    with pytest.raises(FormulaError, match=f"column {column}: .*{cause}"):
        compute(formula, x=[1])


@pytest.mark.parametrize("pattern", ["MAX({}, 0)", "({} > 0)", "COALESCE({}, 0)", "({} + 0)"])
def test_nesting_does_not_double_the_work_at_each_level(pattern):
    formula = "x"
    for _ in range(MAX_DEPTH - 5):
        formula = pattern.format(formula)
    assert compute(formula, x=[1.0]) == [1.0]


def test_every_formula_in_amds_panels_parses_and_round_trips(captures):
    def cells(node):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from cells(value)
            elif isinstance(value, list):
                yield from (cell for item in value for cell in cells(item))
            elif key in ("value", "avg", "min", "max", "peak", "pop", "expr") and "(" in str(value):
                yield value.replace("::_1", "0")

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    files = (captures / "amd" / "panels").glob("*/*.yaml")
    found = {cell for file in files for cell in cells(yaml.load(file.read_text(), loader))}
    assert len(found) > 900
    for formula in map(parse, found):
        assert parse(show(formula)) == formula
