"""Values that the operator has declared expected. They are counted, but open no incident."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from finitewatch.protocol.patterns import covers, matches
from finitewatch.protocol.tensor_records import Role


@dataclass(frozen=True, slots=True)
class Expected:
    name: str
    job_id: str = "*"


def patterns_for(expected: Sequence[Expected], job_id: str) -> list[str]:
    return [each.name for each in expected if matches(each.job_id, job_id)]


def is_expected(name: str, patterns: Sequence[str]) -> bool:
    return any(covers(pattern, name) for pattern in patterns)


def without_expected_buffers(rows: pl.DataFrame, patterns: Sequence[str]) -> pl.DataFrame:
    """Clears a record's damage if it names every damaged buffer, and all of them are expected."""
    listed = pl.col("damaged_buffers")
    lists = {text: text.split("\n") for text in rows["damaged_buffers"].drop_nulls().unique()}
    if not lists:
        return rows
    known = {name for names in lists.values() for name in names if is_expected(name, patterns)}
    is_whole = (listed.str.count_matches("\n") + 1 == pl.col("damaged")).fill_null(False)
    is_excused = is_whole & listed.is_in([text for text in lists if known.issuperset(lists[text])])
    is_named = pl.col("tensor").is_in(list(known)) & (pl.col("phase") == "forward")
    return rows.filter(~(is_excused & (pl.col("only_buffers").fill_null(0) > 0))).with_columns(
        damaged=pl.when(is_excused).then(0).otherwise("damaged"),
        role=pl.when(is_named).then(pl.lit(Role.COUNTED.value)).otherwise("role"),
    )
