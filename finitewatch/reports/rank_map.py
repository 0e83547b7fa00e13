"""A grid of ranks by steps, around the origin. In a large job, equal rows are merged."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from finitewatch.stages.incidents.timelines import RankTimeline, StepRange

LEGEND = {
    "origin": "first NaN or Inf",
    "received": "received it from another rank",
    "invalid": "NaN or Inf",
    "damaged": "weights damaged",
    "skipped": "skipped by the loss scaler",
    "clean": "clean",
    "reported": "reported; its details are no longer kept",
    "unreported": "not reported",
}
_STEPS, _BEFORE_ORIGIN = 40, 14
_SEPARATE_ROWS, _MAX_ROWS = 16, 24
_NAMED_RUNS = 3


@dataclass(frozen=True, slots=True)
class Row:
    title: str
    nodes: str
    cells: tuple[str, ...]  # keys of LEGEND


@dataclass(frozen=True, slots=True)
class RankMap:
    steps: range
    rows: list[Row]
    hidden_ranks: int

    @property
    def legend(self) -> dict[str, str]:
        shown = {cell for row in self.rows for cell in row.cells}
        return {kind: text for kind, text in LEGEND.items() if kind in shown}

    def to_json(self) -> dict[str, Any]:
        """History keeps this. A row's cells are runs, each of a kind and a length."""
        rows = [
            [row.title, row.nodes, [[kind, len(list(run))] for kind, run in groupby(row.cells)]]
            for row in self.rows
        ]
        return {"first_step": self.steps.start, "rows": rows, "hidden_ranks": self.hidden_ranks}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RankMap":
        rows = [
            Row(title, nodes, tuple(kind for kind, length in runs for _ in range(length)))
            for title, nodes, runs in stored["rows"]
        ]
        first = stored["first_step"]
        return cls(range(first, first + len(rows[0].cells)), rows, stored["hidden_ranks"])


def rank_map(
    timelines: Sequence[RankTimeline], incidents: Sequence[Mapping[str, Any]]
) -> RankMap | None:
    ranges = [each_range for timeline in timelines for each_range in timeline.ranges]
    if not ranges:
        return None
    first, last = min(s.first_step for s in ranges), max(s.last_step for s in ranges)
    origins = {
        (site["rank"], site["node"], site["step"]): None
        for incident in incidents
        for site in (incident["origin"], *incident["candidates"])
        if site["step"] is not None
    }
    faults = {
        (c.location.rank, c.location.node, s.first_step) for c in timelines for s in _faults(c)
    }
    marked = [origin for origin in origins if origin in faults]  # drops origins in earlier runs
    start = max(first, min(last - _STEPS + 1, marked[0][2] - _BEFORE_ORIGIN if marked else last))
    steps = range(start, min(start + _STEPS, last + 1))
    groups: dict[tuple[int, tuple[str, ...]], list[RankTimeline]] = defaultdict(list)
    for index, timeline in enumerate(sorted(timelines, key=lambda each: each.location.rank or 0)):
        row_key = index if len(timelines) <= _SEPARATE_ROWS else 0
        groups[row_key, _cells(timeline, steps, marked)].append(timeline)
    order = list(LEGEND)
    kept = set(sorted(groups, key=lambda key: min(map(order.index, key[1])))[:_MAX_ROWS])
    return RankMap(
        steps,
        [_row(group, key[1]) for key, group in groups.items() if key in kept],
        sum(len(group) for key, group in groups.items() if key not in kept),
    )


def _faults(timeline: RankTimeline) -> list[StepRange]:
    return [each for each in timeline.ranges if each.kind not in ("clean", "reported")]


def _cells(
    timeline: RankTimeline, steps: range, origins: Sequence[tuple[Any, ...]]
) -> tuple[str, ...]:
    cells = ["unreported"] * len(steps)
    for first, last, kind in timeline.ranges:
        for step in range(max(first, steps.start), min(last + 1, steps.stop)):
            cells[step - steps.start] = kind
    for rank, node, step in origins:
        is_here = (rank, node) == (timeline.location.rank, timeline.location.node) and step in steps
        if is_here and cells[step - steps.start] != "received":
            cells[step - steps.start] = "origin"
    return tuple(cells)


def _row(group: Sequence[RankTimeline], cells: tuple[str, ...]) -> Row:
    ranks = sorted({each.location.rank or 0 for each in group})
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}\N{EN DASH}{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    nodes = {each.location.node for each in group}
    title = f"rank{'s' * (len(ranks) > 1)} {spans}"
    return Row(
        title if len(runs) <= _NAMED_RUNS else f"{len(ranks):,} ranks, from {ranks[0]}",
        nodes.pop() if len(nodes) == 1 else f"{len(nodes):,} nodes",
        cells,
    )
