"""Adds up the sums of several kernels, so that the built-in ratios stay correct.

If only one kernel reports FLOPs, those FLOPs over the time of all kernels would be a wrong rate. So
a built-in metric with several inputs covers only the kernels that have them all, each weighted by
its launches.
"""

from collections.abc import Mapping, Sequence

import polars as pl

from finitewatch.metrics.packs.rules import Rules
from finitewatch.protocol.source import Variable
from finitewatch.stages.kernels.quantities import complete_quantities
from finitewatch.stages.totals.merging import merge_rows


def pool_kernels(
    kernels: pl.DataFrame, keys: Sequence[pl.Expr], rules: Rules, variables: Mapping[str, Variable]
) -> pl.DataFrame:
    """`kernels` has one row for each kernel. Its only text columns are those of `keys`."""
    kernels = complete_quantities(kernels, rules, variables)
    weighted = []
    for summary in rules.summaries.values():
        parts = [part for part in summary.parts if part.owner]
        if parts and all(f"n:{part.column}" in kernels for part in parts):
            has_all = pl.all_horizontal(pl.col(f"n:{part.column}") > 0 for part in parts)
            launches = pl.when(has_all).then("launches")
            for part in parts:
                mean = pl.col(f"sum:{part.column}") / pl.col(f"n:{part.column}")
                weighted += [
                    launches.alias(f"n:{part.pooled}"),
                    (launches * mean).alias(f"sum:{part.pooled}"),
                ]
    names = [key.meta.output_name() for key in keys]
    return merge_rows(kernels.with_columns(*weighted, *keys), names)
