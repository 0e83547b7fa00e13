"""What one training process has reported.

Every step record of a fault names the turn in which that fault began, and all that is kept of them
merges by minimum or maximum. So neither the order of batches nor a lost one changes what is known.
"""

from dataclasses import dataclass, field

from finitewatch.stages.incidents.thresholds import Thresholds

TensorInfo = dict[str, bool | int | float | str | None]  # one tensor's place and counts

_KEPT_SPANS = 16
_KEPT_TRAIL = 6


@dataclass(frozen=True, slots=True)
class RankLocation:
    rank: int | None
    node: str
    gpu_uuid: str | None


@dataclass(slots=True)
class Episode:
    """A run of faulty turns on one rank."""

    key: str
    sender: str
    place: RankLocation
    step_source: str
    first_step: int
    last_step: int
    last_turn: int
    bad_losses: int = 0
    first_bad_loss_step: int | None = None
    skips: int = 0
    damaged: int = 0
    least_scale: float | None = None
    died: bool = False
    is_over: bool = False
    first: TensorInfo | None = None
    first_damage: TensorInfo | None = None
    trail: list[TensorInfo] = field(default_factory=list)
    incident_id: str | None = None

    @property
    def is_received(self) -> bool:
        return self.first is not None and self.first["role"] == "received"

    @property
    def is_routine(self) -> bool:
        """A loss scaler that has overflowed on purpose, as far as can be told."""
        return self.least_scale is not None and self.skips > 0 and not self.bad_losses

    def evidence(self, thresholds: Thresholds) -> list[str]:
        """Why it is critical, the gravest first."""
        scale = self.least_scale
        found = {
            "damaged_weights": self.damaged > 0,
            "job_died": self.died,
            "loss_stays_invalid": self.bad_losses >= thresholds.bad_losses,
            "steps_keep_being_skipped": self.skips >= thresholds.skipped_steps,
            "loss_scale_collapsed": scale is not None and scale < thresholds.min_loss_scale,
        }
        return [name for name, holds in found.items() if holds]

    def add_site(self, site: TensorInfo) -> None:
        if site["role"] in ("origin", "received"):
            self.first = site
        elif site["role"] == "damage":
            self.first_damage = min(filter(None, (self.first_damage, site)), key=_position)
        else:
            self.trail = sorted([*self.trail, site], key=_position)[:_KEPT_TRAIL]


def _position(site: TensorInfo) -> tuple[int, int]:
    return int(site["turn"] or 0), int(site["order"] or 0)


@dataclass(slots=True)
class Rank:
    place: RankLocation
    turn: int = -1  # the latest, which the next four describe
    step: int | None = None
    step_source: str = "inferred"
    loss_scale: float | None = None
    headroom: TensorInfo | None = None
    has_ended: bool = False
    heard_at: float = 0.0
    spans: list[tuple[int, int, int, int]] = field(default_factory=list)  # turns, then steps
    episodes: list[str] = field(default_factory=list)  # keys of the latest few
    forgotten_step: int = -1  # the last of any episode before those

    def add_spans(self, spans: list[tuple[int, int, int, int]]) -> None:
        joined: list[tuple[int, int, int, int]] = []
        for span in sorted([*self.spans, *spans]):
            if joined and span[0] <= joined[-1][1] + 1:
                first, last, low, high = joined.pop()
                span = (first, max(last, span[1]), min(low, span[2]), max(high, span[3]))
            joined.append(span)
        self.spans = joined[-_KEPT_SPANS:]

    def has_reported(self, step: int) -> bool:
        return any(low <= step <= high for _, _, low, high in self.spans)
