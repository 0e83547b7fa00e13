"""Polars expressions in layers, so that a value used twice is computed once.

An expression is a tree: one that mentions an operand twice doubles in size at each level of
nesting. `bind` gives the operand a column instead. All the columns of one layer, from every
formula, are computed in one `with_columns`.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

_ONES = "_ones"
ONES = pl.col(_ONES)  # see Program.spread


class Program:
    def __init__(self) -> None:
        self._layers: list[list[pl.Expr]] = []
        self._depth_of: dict[str, int] = {}
        self._constants: dict[str, pl.Expr] = {}

    def bind(self, expr: pl.Expr) -> pl.Expr:
        if expr.meta.is_column():
            return expr
        depth = max((self._depth_of.get(name, 0) for name in expr.meta.root_names()), default=0)
        name = f"_{len(self._depth_of)}"
        if depth == len(self._layers):
            self._layers.append([])
        self._layers[depth].append(expr.alias(name))
        self._depth_of[name] = depth + 1
        return pl.col(name)

    def spread(self, scalar: pl.Expr) -> pl.Expr:
        """A float as a full column.

        Polars takes shortcuts when one operand is a scalar: it divides by multiplying with the
        reciprocal, so 49 / 49 is below 1, and `5 - x` can give -0.0, which flips an infinity.
        """
        return self.bind(ONES * scalar)

    def constant(self, value: float) -> pl.Expr:
        key = repr(value)
        if key not in self._constants:
            self._constants[key] = self.spread(pl.lit(value, pl.Float64))
        return self._constants[key]

    def run(self, frame: pl.DataFrame, outputs: Sequence[pl.Expr]) -> pl.DataFrame:
        """One row per row of `frame`. Polars skips the columns that no output needs."""
        rows = frame.height
        frame = frame.with_columns(pl.Series(_ONES, np.ones(rows)))
        # Polars would take the columns of a single row for scalars. Nulls change no aggregate.
        query = (frame.vstack(frame.clear(1)) if rows == 1 else frame).lazy()
        for layer in self._layers:
            query = query.with_columns(layer)
        return (
            query.select(_ONES, *outputs)
            .collect(
                engine="in-memory",
                # The layers already share what is worth sharing, and searching for more is slow.
                optimizations=pl.QueryOptFlags(comm_subexpr_elim=False, cluster_with_columns=False),
            )
            .drop(_ONES)
            .head(rows)
        )
