import math

from hypothesis import strategies as st

from finitewatch.metrics.formula import tree
from finitewatch.metrics.formula.grammar import COMPARISONS, INFIX, PREFIX


def formulas(leaves, functions, max_leaves=12):
    """`functions` maps a name to its fewest and most arguments."""

    def branches(child):
        def several(fewest, most):
            return st.lists(child, min_size=fewest, max_size=most or fewest + 2).map(tuple)

        def call(name):
            return st.builds(tree.Call, several(*functions[name]), st.just(name))

        def comparison(operands):
            symbols = st.sampled_from(sorted(COMPARISONS))
            return st.builds(
                tree.Comparison, st.just(operands), st.tuples(*[symbols] * (len(operands) - 1))
            )

        binary = st.builds(tree.Binary, several(2, 2), st.sampled_from(sorted(INFIX)))
        return st.one_of(
            binary,
            st.builds(tree.Binary, several(2, 2), st.sampled_from("+-*/")),
            st.builds(tree.Unary, several(1, 1), st.sampled_from(sorted(PREFIX))),
            st.builds(tree.Conditional, several(3, 3)),
            several(2, 3).flatmap(comparison),
            st.sampled_from(sorted(functions)).flatmap(call),
        )

    return st.recursive(leaves, branches, max_leaves=max_leaves)


SENTINEL = 777
FLOATS = st.sampled_from(
    [
        None,
        math.nan,
        math.inf,
        -math.inf,
        0.0,
        1.0,
        -1.0,
        0.5,
        2.5,
        -3.0,
        49.0,
        1e308,
        SENTINEL * 1.0,
    ]
)
INTEGERS = st.sampled_from([None, 0, 1, 2, -1, -7, 49, 1000, SENTINEL])
