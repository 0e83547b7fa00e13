"""The cells of an Nsight Compute file as numbers, in frames with a row for each."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from finitewatch.files.readers.capture import ReadContext
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.nvidia import layouts, metrics
from finitewatch.files.readers.nvidia.layouts import Facts, Launch, Metric
from finitewatch.files.readers.text.numbers import CellError, Notation, are_numbers
from finitewatch.protocol.kernel_records import DISPATCH, KERNEL

_CELLS_PER_FRAME = 1 << 18
_OF_CELL = {"line": pl.Int64, "row": pl.Int32, "metric": pl.Int32, "text": pl.String}
_OF_LAUNCH = {"launch": pl.Int64, DISPATCH: pl.Int64, KERNEL: pl.Categorical, "count": pl.Int64}


class Cells:
    def __init__(self, path: Path, context: ReadContext) -> None:
        self.facts: Facts = {"cc": {}, "model": {}}
        self.metrics: dict[Metric, int] = {}
        self.first_lines: dict[int, int] = {}  # of the metrics that hold numbers, in that order
        self._path, self._context = path, context
        self._fractions: dict[int, tuple[int, float]] = {}  # each metric's first, with its line

    def frames(self) -> Iterator[pl.DataFrame]:
        """A cell of words, such as a cache's configuration, has no value."""
        notation, unavailable = Notation(self._context.decimal), 0
        for cells in self._texts():
            unavailable += int((cells["text"].str.to_lowercase() == "n/a").sum())
            yield self._with_values(cells, notation)
        if unavailable:
            self._context.remark(f"{self._path}: {unavailable} cells read n/a, and count as absent")

    def scales(self) -> pl.Series:
        """Each metric's factor to base units. Call this after the last frame."""
        scales = [
            self._scale(*each) if each[1] in self.first_lines else 1
            for each in self.metrics.items()
        ]
        return pl.Series(scales, dtype=pl.Float64)

    def _texts(self) -> Iterator[pl.DataFrame]:
        launches: dict[Launch, int] = {}
        lists: list[list[object]] = [[] for _ in _OF_CELL]
        known, last = self.metrics, None
        for line, launch, its_metrics, cells in layouts.rows_of(
            self._path, self._context, self.facts
        ):
            if launch is not last and not launch.kernel:
                raise ReadError(f"{self._path}:{line}: the kernel has no name")
            if cells or launch not in launches:
                size = len(cells) or 1
                lists[0] += [line] * size
                lists[1] += [launches.setdefault(launch, len(launches))] * size
                lists[2] += [known.setdefault(each, len(known)) for each in its_metrics] or [None]
                lists[3] += cells or [""]
            last = launch
            if len(lists[0]) >= _CELLS_PER_FRAME:
                yield _frame(lists, launches)
                launches, lists = {}, [[] for _ in _OF_CELL]
        if launches:
            yield _frame(lists, launches)

    def _with_values(self, cells: pl.DataFrame, notation: Notation) -> pl.DataFrame:
        known, text = list(self.metrics), cells["text"]
        has_unit = pl.Series([bool(each.unit) for each in known], dtype=pl.Boolean)
        is_kept = are_numbers(text).fill_null(text != "") | has_unit.gather(cells["metric"])
        is_kept = (is_kept & (text.str.to_lowercase() != "no data")).fill_null(False)
        rest = (each["text"] for each in Cells(self._path, ReadContext())._texts())
        try:
            plain = notation.plain(text.set(~is_kept, None), lambda: rest)
        except CellError as error:
            line, metric = cells.select("line", "metric").row(error.row)
            raise ReadError(f"{self._path}:{line}: metric {known[metric].name}: {error}") from None
        cells = cells.drop("text").with_columns(value=plain.cast(pl.Float64))
        for metric, line in _firsts(cells.filter(is_kept)).select("metric", "line").rows():
            self.first_lines.setdefault(metric, line)
        fractions = _firsts(cells.filter(pl.col("value").is_finite(), pl.col("value") % 1 != 0))
        for metric, line, value in fractions.select("metric", "line", "value").rows():
            self._fractions.setdefault(metric, (line, value))
        return cells

    def _scale(self, metric: Metric, index: int) -> float:
        place = f"{self._path}:{self.first_lines[index]}"
        measure, scale = metrics.measure_of(metric.name), metrics.to_base(metric.unit)
        if measure and not metric.unit:
            if fraction := self._fractions.get(index):
                raise ReadError(
                    f"{self._path}:{fraction[0]}: the units row or column is missing, and "
                    f"{fraction[1]:g} cannot be {metric.name} in base units. Export the file again."
                )
            self._context.remark(
                f"{self._path}: the units row or column is missing, so times are read as "
                "nanoseconds and sizes as bytes"
            )
        elif measure and not measure.fits(metric.unit):
            raise ReadError(f"{place}: {metric.unit!r:.40} is no unit of {measure.name}")
        elif scale is None:
            self._context.remark(
                f"{place}: the unit {metric.unit!r:.40} is unknown, so {metric.name} is as written"
            )
        return scale or 1.0


def _firsts(cells: pl.DataFrame) -> pl.DataFrame:
    return cells.filter(pl.col("metric").is_first_distinct())


def _frame(lists: list[list[object]], launches: dict[Launch, int]) -> pl.DataFrame:
    cells = pl.DataFrame(dict(zip(_OF_CELL, lists, strict=True)), _OF_CELL).with_columns(
        pl.col("text")
        .str.replace(r"\s*(\{\d+\}|(^|\s)\(.*\))$", "")  # the count or the values of the instances
        # A raw page prints scaled values with six digits and a point, in every locale.
        .str.replace(r"^(-?\d+\.\d{6})$", "${1}e0")
    )
    described = pl.DataFrame(
        [
            (hash(each.identity), _whole(each.id), each.kernel, _whole(each.invocations))
            for each in launches
        ],
        _OF_LAUNCH,
        orient="row",
    )
    return cells.drop("row").hstack(described[cells["row"]])


def _whole(text: str) -> int | None:
    digits = re.sub(r"[^0-9]", "", text)[:18]
    return int(digits) if digits else None
