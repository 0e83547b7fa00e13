"""Which steps each rank of a job's latest run has reported, and which of them were faulty."""

from collections import defaultdict
from typing import NamedTuple

from finitewatch.stages.incidents.ranks import Episode, RankLocation, Span
from finitewatch.stages.incidents.state import IncidentState


class StepRange(NamedTuple):
    first_step: int
    last_step: int
    kind: str  # reported, clean, skipped, invalid, received or damaged


class RankTimeline(NamedTuple):
    location: RankLocation
    spans: list[Span]  # safe to share, because a rank replaces its list and never edits it
    forgotten_step: int
    faults: list[StepRange]

    @property
    def ranges(self) -> tuple[StepRange, ...]:
        """Where two ranges overlap, the later one in the tuple applies."""
        return *_reported(self.spans, self.forgotten_step), *self.faults


def timelines_of(state: IncidentState) -> tuple[RankTimeline, ...]:
    faults: dict[str, list[StepRange]] = defaultdict(list)
    for episode in state.episodes.values():
        faults[episode.sender] += _fault_ranges(episode)
    return tuple(
        RankTimeline(rank.location, rank.spans, rank.forgotten_step, faults[sender])
        for sender, rank in state.ranks.items()
    )


def _reported(spans: list[Span], forgotten_step: int) -> list[StepRange]:
    """A step is known to be clean only after the last fault that has been forgotten."""
    reported = [
        StepRange(low, high, "reported") for *_, low, high in spans if low <= forgotten_step
    ]
    return reported + [
        StepRange(max(low, forgotten_step + 1), high, "clean")
        for *_, low, high in spans
        if high > forgotten_step
    ]


def _fault_ranges(episode: Episode) -> list[StepRange]:
    first, last = episode.first_step, episode.last_step
    is_skip = episode.is_routine and episode.incident_id is None
    ranges = [StepRange(first, last, "skipped" if is_skip else "invalid")]
    if episode.first_damage and isinstance(step := episode.first_damage["step"], int):
        ranges.append(StepRange(max(step, first + 1), last, "damaged"))
    elif episode.damaged:  # by an earlier fault
        ranges.append(StepRange(first, last, "damaged"))
    if episode.is_received and not is_skip:
        ranges.append(StepRange(first, first, "received"))
    return ranges
