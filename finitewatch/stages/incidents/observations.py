"""A rule that opens no incident: it keeps blind spots, headroom and growth for the job's report."""

from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.incidents.state import IncidentState
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.message import Message

_MAX_BLIND_SPOTS = 16
_MAX_OBSERVED_HEADROOMS = 256


def note_observations(
    state: IncidentState, message: Message, evidence: Evidence, _thresholds: Thresholds
) -> None:
    if evidence.growth and message.sender in state.ranks:
        state.growth[message.sender] = evidence.growth
    if evidence.blind_spots:
        notes = dict.fromkeys([*state.blind_spots, *evidence.blind_spots])
        state.blind_spots = list(notes)[:_MAX_BLIND_SPOTS]
    for name, tensor in evidence.observed_headroom.items():
        state.observed_headroom.pop(name, None)  # so that the oldest is the first
        state.observed_headroom[name] = tensor
        if len(state.observed_headroom) > _MAX_OBSERVED_HEADROOMS:
            del state.observed_headroom[next(iter(state.observed_headroom))]
