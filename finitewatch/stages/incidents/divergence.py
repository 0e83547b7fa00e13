"""The divergence rules: join the faults of a job's ranks into incidents.

Faults are related by their steps, and never by their time of arrival.
"""

from finitewatch.protocol.exit_codes import STOPPED
from finitewatch.protocol.messages import MessageType
from finitewatch.stages.incidents.evidence import Evidence, Fault, Steps
from finitewatch.stages.incidents.ranks import Episode, Rank
from finitewatch.stages.incidents.runs import rank_of
from finitewatch.stages.incidents.state import Incident, IncidentState
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.message import Message

_KEPT_EPISODES = 4  # of each rank, besides its first in each incident
_KEPT_LEAD_UP = 16


def detect_divergence(
    state: IncidentState, message: Message, evidence: Evidence, thresholds: Thresholds
) -> None:
    rank = rank_of(state, message) if evidence.steps or evidence.faults else None
    if rank is None:
        return
    if evidence.steps:
        _note_steps(state, rank, evidence.steps)
    if not (evidence.faults or rank.episodes):
        return
    source = evidence.steps.source if evidence.steps else rank.step_source
    touched = [_merge_fault(state, message, rank, fault, source) for fault in evidence.faults]
    for episode in state.latest_episodes(rank):
        episode.is_over = rank.turn > episode.last_turn
        if incident := state.incident_of(episode):
            incident.add(episode)
    for episode in touched:
        _update_incident(state, message, episode, thresholds)
    while len(rank.episodes) > _KEPT_EPISODES:
        if oldest := state.episodes.get(key := rank.episodes.pop(0)):
            rank.forgotten_step = max(rank.forgotten_step, oldest.last_step)
        state.retire(key)


def detect_death(
    state: IncidentState, message: Message, _evidence: Evidence, thresholds: Thresholds
) -> None:
    """A process that exits with an error during a fault is taken to have died of that fault."""
    if message.type is not MessageType.GOODBYE:
        return
    exit_code = message.exit_code
    if (own := state.ranks.get(message.sender)) is not None:
        ranks = [own]
    elif exit_code is not None and message.source.attempt <= state.attempt:
        # A sender with no steps is the launcher. Its exit code applies to all ranks on its node.
        ranks = [rank for rank in state.ranks.values() if rank.location.node == message.source.node]
    else:
        return
    for rank in ranks:
        rank.has_ended = True
        for episode in state.latest_episodes(rank) if exit_code else ():
            if not (exit_code in STOPPED or episode.is_over or episode.is_routine or episode.died):
                episode.died = True
                _update_incident(state, message, episode, thresholds)


def _note_steps(state: IncidentState, rank: Rank, steps: Steps) -> None:
    rank.add_spans(steps.spans)
    state.seconds += steps.seconds
    state.profiled_seconds += steps.profiled_seconds
    # All ranks skip the same steps, so count one.
    if steps.skipped and rank is next(iter(state.ranks.values())):
        state.skipped_steps += steps.skipped
    if steps.turn > rank.turn:
        rank.turn, rank.step, rank.step_source = steps.turn, steps.step, steps.source
        rank.loss_scale, rank.headroom = steps.loss_scale, steps.headroom or rank.headroom


def _merge_fault(
    state: IncidentState, message: Message, rank: Rank, fault: Fault, step_source: str
) -> Episode:
    key = f"{state.run}:{fault.first_turn}:{message.sender}"
    if key not in state.episodes:
        span = fault.first_step, fault.first_step, fault.first_turn
        state.episodes[key] = Episode(key, message.sender, rank.location, step_source, *span)
    if key not in rank.episodes:
        rank.episodes.append(key)
    episode = state.episodes[key]
    episode.last_turn = max(episode.last_turn, fault.last_turn)
    episode.last_step = max(episode.last_step, fault.last_step)
    episode.bad_losses = max(episode.bad_losses, fault.bad_losses)
    episode.skips = max(episode.skips, fault.skips)
    episode.damaged = max(episode.damaged, fault.damaged)
    scales = [scale for scale in (episode.least_scale, fault.least_scale) if scale is not None]
    episode.least_scale = min(scales, default=None)
    steps = [n for n in (episode.first_bad_loss_step, fault.first_bad_loss_step) if n is not None]
    episode.first_bad_loss_step = min(steps, default=None)
    for tensor in fault.tensors:
        episode.add_tensor(tensor)
    if fault.lead_up:
        episode.lead_up = fault.lead_up[-_KEPT_LEAD_UP:]
    return episode


def _update_incident(
    state: IncidentState, message: Message, episode: Episode, thresholds: Thresholds
) -> None:
    incidents = [i for i in state.incidents if i.run == state.run and i.first_step is not None]
    is_critical = bool(episode.evidence(thresholds))
    if not (is_critical or episode.bad_losses):
        for incident in incidents:
            _add_if_same_step(incident, episode)
        return
    related = [each for each in incidents if _is_related(each, episode, is_critical)]
    related.sort(key=lambda each: not each.is_critical)  # an incident that has paged keeps its id
    known = related[0] if related else _ongoing_burst(state, message, thresholds)
    incident = known or state.open_incident(message, "divergence", thresholds)
    if not incident.is_critical:
        incident.reason = "divergence"
    before = incident.first_step
    starts = [episode.first_step, *(i.first_step for i in related if i.first_step is not None)]
    incident.first_step = min(starts)
    incident.last_step = max([episode.last_step, *(each.last_step for each in related)])
    incident.is_critical |= is_critical
    incident.last_ns, incident.attempt = message.at_ns, max(incident.attempt, state.attempt)
    for other in related[1:]:
        for member in state.members(other):
            incident.add(member)
        incident.burst = incident.burst or other.burst
        state.incidents.remove(other)
    incident.add(episode)
    if before != incident.first_step:
        for each in state.episodes.values():
            _add_if_same_step(incident, each)


def _is_related(incident: Incident, episode: Episode, is_critical: bool) -> bool:
    assert incident.first_step is not None
    if episode.incident_id == incident.incident_id:
        return True
    if not incident.admits(episode):
        return False
    # A bad batch reaches the other ranks within a step. A fault that starts later is related only
    # if the earlier one is critical and still lasts, even when the steps between have not arrived.
    if abs(episode.first_step - incident.first_step) <= 1:
        return True
    if episode.first_step < incident.first_step:
        return is_critical and (not episode.is_over or episode.last_step + 1 >= incident.first_step)
    is_within = bool(incident.unresolved) or episode.first_step <= incident.last_step + 1
    return incident.is_critical and is_within


def _add_if_same_step(incident: Incident, episode: Episode) -> None:
    """A rank with no evidence of its own, such as a pipeline stage, may still be the origin."""
    is_free = episode.incident_id is None and incident.admits(episode)
    if is_free and episode.first_step == incident.first_step:
        incident.add(episode)


def _ongoing_burst(
    state: IncidentState, message: Message, thresholds: Thresholds
) -> Incident | None:
    """A divergence during a burst joins that burst's incident, so that one fault pages once."""
    for incident in reversed(state.incidents):
        burst = incident.burst
        is_only_burst = incident.run == state.run and incident.first_step is None
        if (
            burst
            and is_only_burst
            and message.uptime - burst.evidence_at <= thresholds.burst_seconds
        ):
            return incident
    return None
