import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.errors import FormulaError
from finitewatch.metrics.formula.grammar import FUNCTIONS, MAX_DEPTH
from finitewatch.metrics.formula.parser import parse
from finitewatch.metrics.formula.printer import show
from finitewatch.metrics.formula.tree import Binary, Name, Number, Unary
from tests.rig.strategies import formulas

INF = Number(math.inf)


def minus(node):
    return Unary((node,), "-")


LEAVES = st.one_of(
    st.builds(Number, st.integers(0, 2**64 - 1) | st.floats(min_value=0.0) | st.just(math.nan)),
    st.builds(Name, st.text(min_size=1)),
    st.builds(Name, st.sampled_from(["a", "inf", "if", "nanos", "TCC_HIT[3]", "x.sum", "AVG"])),
    st.builds(tree.Text, st.text() | st.text("\\\"'`n")),
    st.builds(tree.Variable, st.sampled_from(["denom", "inf", "if"])),
    st.just(tree.Absent()),
)


@settings(max_examples=4 * settings.default.max_examples)
@given(formulas(LEAVES, FUNCTIONS, max_leaves=25))
def test_printing_and_parsing_again_gives_the_same_tree(formula):
    assert parse(show(formula)) == formula


PIECES = [*"ab1.e+-*/%()<>=!,$'\"`[] \\", "inf", "nan", " if ", " else ", " not ", "MAX(", "None"]


@settings(max_examples=10 * settings.default.max_examples)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=20))
def test_any_text_gives_a_tree_that_round_trips_or_an_error_inside_it(text):
    try:
        formula = parse(text)
    except FormulaError as error:
        assert 0 <= error.offset <= len(text)
    else:
        assert parse(show(formula)) == formula


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("inf", INF),
        ("inff", INF),
        ("Infinity", INF),
        ("1e999", INF),
        ("-inf", minus(INF)),
        ("-inff", minus(INF)),
        ("--inf", minus(minus(INF))),
        ("nan", Number(math.nan)),
        ("NaN", Number(math.nan)),
        ("a - -inf", Binary((Name("a"), minus(INF)), "-")),
        ("a--1", Binary((Name("a"), minus(Number(1))), "-")),
        ("1e-3-.5", Binary((Number(0.001), Number(0.5)), "-")),
    ],
)
def test_non_finite_literals_and_runs_of_signs(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "name", ["info", "inflight", "nanos", "inf_count", "nan.sum", "TCC_HIT[3]", "dram__bytes.sum"]
)
def test_names_stay_names(name):
    assert parse(f"-{name}") == minus(Name(name))


@pytest.mark.parametrize(
    ("text", "bracketed"),
    [
        ("a - b - c * d / e", "(a - b) - ((c * d) / e)"),
        ("-a ** -b ** c", "-(a ** (-(b ** c)))"),
        ("not a < b and c or d", "((not (a < b)) and c) or d"),
        ("a if b else c if d else e + 1", "a if b else (c if d else (e + 1))"),
    ],
)
def test_precedence_is_pythons(text, bracketed):
    assert parse(text) == parse(bracketed)
    assert show(parse(bracketed)) == text


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("1 + SQR(x)", 5, "did you mean SQRT?"),
        ("avg(x)", 1, "did you mean AVG?"),
        ("a iff b else c", 3, "did you mean if?"),
        ("a if b", 7, "expected 'else'"),
        ("(a + b", 7, "to close the '(' at column 1"),
        ("a +", 4, "found the end"),
        ("", 1, "found the end"),
        ("a = b", 3, "write == to compare"),
        ("CLAMP(a, 0)", 1, "takes 3 arguments, not 2"),
        ("2x", 1, "'2x' is not a number"),
        ("'open", 1, "never closed"),
        ("__import__('os').system('true')", 17, "unexpected '.'"),
    ],
)
def test_an_error_points_at_its_column(text, column, cause):
    with pytest.raises(FormulaError) as caught:
        parse(text)
    message, shown, caret = caught.value.pointing_into(text).split("\n")
    assert message.startswith(f"column {column}: ")
    assert cause in message
    assert (shown, caret) == (f"    {text}", " " * (3 + column) + "^")


@pytest.mark.parametrize(
    "text", ["(" * 5000 + "a", "-" * 5000 + "a", "a+" * 5000 + "a", "ABS(" * 5000, "a" * 40_000]
)
def test_a_formula_past_the_limits_is_an_error_and_no_crash(text):
    with pytest.raises(FormulaError, match=r"nests more than|longer than"):
        parse(text)


@pytest.mark.parametrize("opening", ["ABS(", "(1 - ", "(-"])
def test_the_deepest_formulas_round_trip(opening):
    depth = MAX_DEPTH // 2 - 1
    formula = parse(opening * depth + "a" + ")" * depth)
    assert parse(show(formula)) == formula
