import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from finitewatch.stages.column_names import FIRST, JOB, TRAITS
from finitewatch.stages.totals.bounded import TableLimit, TotalsMerger, limit_rows

SMALL = st.integers(0, 4)
ROWS = st.lists(
    st.tuples(*map(st.sampled_from, ("xyz", "abcde", "pq")), st.integers(1, 7), SMALL),
    min_size=1,
    max_size=8,
)


def sums_of(rows, first, with_v):
    jobs, names, kinds, traits, values = map(list, zip(*rows, strict=True))
    keys = {JOB: jobs, "name": names, "kind": kinds, FIRST: range(first, first + len(rows))}
    frame = pl.DataFrame(keys | {TRAITS: traits, "count": values})
    value = pl.col("count").cast(pl.Float64)
    of_v = {"n:v": pl.lit(1, pl.Int64), "sum:v": value, "min:v": value, "max:v": value, "m2:v": 0.0}
    return frame.with_columns(**of_v) if with_v else frame


def merged_by_polars(rows, keys):
    """Each row is of one value."""
    merged = [pl.min(FIRST), pl.col(TRAITS).bitwise_or(), pl.sum("count")]
    if "n:v" in rows:
        deviations = (pl.col("sum:v").var(ddof=0) * pl.sum("n:v")).alias("m2:v")
        merged += [pl.sum("n:v", "sum:v"), pl.min("min:v"), pl.max("max:v"), deviations]
    return rows.group_by(keys).agg(merged)


@given(st.lists(st.tuples(ROWS, st.booleans()), min_size=1, max_size=6), SMALL, SMALL, SMALL)
def test_adding_rows_pass_by_pass_equals_grouping_them_all(passes, per_job, named, others):
    bound = TableLimit(("name",), per_job, 2 * named, others, kept=("kind",))
    frames = [sums_of(rows, 10 * index, with_v) for index, (rows, with_v) in enumerate(passes)]
    table, adder = frames[0].clear(), TotalsMerger(bound.keys, bound)
    for frame in frames:
        table = adder.add(table, [frame])
    whole = limit_rows(merged_by_polars(pl.concat(frames, how="diagonal"), bound.keys), bound)
    added = pl.col("^(n|sum|m2):v$").fill_null(0)
    assert_frame_equal(
        *(each.with_columns(added).sort(FIRST) for each in (table, whole)), check_column_order=False
    )
