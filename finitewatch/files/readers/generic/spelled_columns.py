"""Computes the roofline's quantities from columns that have other headings and units."""

from collections.abc import Collection

import polars as pl

from finitewatch.files.readers.text.headings import Heading, Statistic, heading_of
from finitewatch.protocol.kernel_records import DEVIATION, DURATION, LAUNCHES, QUANTITIES


class DoubtError(Exception):
    """The headings have more than one reading."""


def spelled_columns(names: Collection[str]) -> dict[str, tuple[str, pl.Expr]]:
    """For each of our own columns that `names` lacks, the column that gives it, and how."""
    headings = {
        name: heading
        for name in names
        if name not in (*QUANTITIES, LAUNCHES, DEVIATION)
        and (heading := heading_of(name))
        and heading.quantity not in names
    }
    counts = [name for name, heading in headings.items() if heading.quantity == LAUNCHES]
    times = {each.statistic: name for name, each in headings.items() if each.quantity == DURATION}
    count = counts[0] if counts and times else LAUNCHES if LAUNCHES in names else None
    found = {LAUNCHES: (count, pl.col(count))} if count and count != LAUNCHES else {}
    total = next((n for n, each in headings.items() if each.statistic is Statistic.TOTAL), None)
    own = next((name for name in names if name in QUANTITIES), None)
    if total and own and counts:
        raise DoubtError(_ambiguity(counts[0], own))
    if not count and times.keys() >= {Statistic.TOTAL, Statistic.MEAN}:
        raise DoubtError(f"{times[Statistic.TOTAL]} is a total, but no column is named like Calls")
    if (name := times.get(Statistic.DEVIATION)) and headings[name].scale:
        found[DEVIATION] = name, _scaled(name, headings[name])
    for quantity in QUANTITIES:
        fitting = {
            name: heading
            for name, heading in headings.items()
            if heading.quantity == quantity and heading.statistic is not Statistic.DEVIATION
        }
        if fitting:
            found[quantity] = _per_launch(fitting, count)
    return found


def _per_launch(headings: dict[str, Heading], count: str | None) -> tuple[str, pl.Expr]:
    known = {name: heading for name, heading in headings.items() if heading.scale}
    if not known:
        name, heading = next(iter(headings.items()))
        example = "Duration (us)" if heading.quantity == DURATION else "DRAM Bytes (MiB)"
        raise DoubtError(f"column {name} names no known unit; name one, as in {example}")
    # A total has more digits than a mean.
    order = [Statistic.TOTAL, Statistic.MEAN]
    for statistic in order if count else [Statistic.NONE, *order]:
        fitting = [name for name, heading in known.items() if heading.statistic is statistic]
        if len(fitting) > 1:
            raise DoubtError(f"columns {' and '.join(fitting)} name the same quantity; keep one")
        if fitting:
            value = _scaled(fitting[0], known[fitting[0]])
            return fitting[0], value / pl.col(count) if count and statistic is order[0] else value
    raise DoubtError(_ambiguity(str(count), next(iter(known))))


def _ambiguity(count: str, name: str) -> str:
    return (
        f"with a column {count}, {name} may be a total or a mean; begin its heading with Total "
        "or Avg"
    )


def _scaled(name: str, heading: Heading) -> pl.Expr:
    return pl.col(name).cast(pl.Float64) * (heading.scale or 1)
