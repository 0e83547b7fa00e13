"""Joins the faults of a job's ranks into incidents, by step and never by time of arrival."""

from finitewatch.protocol.limits import HEARTBEAT_SECONDS
from finitewatch.stages.incidents.evidence import Evidence, Fault, Steps
from finitewatch.stages.incidents.ranks import Episode, Rank, RankLocation
from finitewatch.stages.incidents.state import MAX_RANKS, EntryContext, Incident, IncidentState
from finitewatch.stages.incidents.thresholds import Thresholds

_KEPT_EPISODES = 4  # of each rank, besides its first in each incident
_STOPPED = (130, 143)  # by SIGINT or SIGTERM, which is someone's decision
_LIVE_SECONDS = 3 * HEARTBEAT_SECONDS


def take_steps(
    watch: IncidentState, heard: EntryContext, batch: Evidence, thresholds: Thresholds
) -> None:
    rank = _rank_of(watch, heard) if batch.steps or batch.faults else None
    if rank is None:
        return
    if batch.steps:
        _advance(watch, rank, batch.steps)
    source = batch.steps.source if batch.steps else rank.step_source
    touched = [_merge(watch, heard, rank, fault, source) for fault in batch.faults]
    for episode in watch.latest_episodes(rank):
        episode.is_over = rank.turn > episode.last_turn
        if incident := watch.incident_of(episode):
            incident.add(episode)
    for episode in touched:
        _judge(watch, heard, episode, thresholds)
    while len(rank.episodes) > _KEPT_EPISODES:
        if oldest := watch.episodes.get(key := rank.episodes.pop(0)):
            rank.forgotten_step = max(rank.forgotten_step, oldest.last_step)
        watch.retire(key)


def take_goodbye(
    watch: IncidentState, heard: EntryContext, exit_code: int | None, thresholds: Thresholds
) -> None:
    if (own := watch.ranks.get(heard.sender)) is not None:
        ranks = [own]
    elif exit_code is not None and heard.source.attempt <= watch.attempt:
        # A sender that trains nothing is the launcher, and speaks for the ranks of its machine.
        ranks = [rank for rank in watch.ranks.values() if rank.place.node == heard.source.node]
    else:
        return
    for rank in ranks:
        rank.has_ended = True
        for episode in watch.latest_episodes(rank) if exit_code else ():
            if not (exit_code in _STOPPED or episode.is_over or episode.is_routine or episode.died):
                episode.died = True
                _judge(watch, heard, episode, thresholds)


def _rank_of(watch: IncidentState, heard: EntryContext) -> Rank | None:
    source = heard.source
    if heard.sender not in watch.ranks:
        is_taken = (source.rank or 0) in watch.rank_numbers
        if watch.ranks and (is_taken or source.attempt != watch.attempt):
            is_going_on = any(
                not rank.has_ended and heard.seconds - rank.heard_at < _LIVE_SECONDS
                for rank in watch.ranks.values()
            )
            if is_going_on and source.attempt < watch.attempt:
                return None  # a straggler from before the restart
            # Processes that each train alone, as in a sweep, are all rank 0 at once.
            if not is_going_on or source.attempt > watch.attempt or (source.world_size or 1) > 1:
                watch.start_run()
        if len(watch.ranks) >= MAX_RANKS:
            return None
        watch.ranks[heard.sender] = Rank(RankLocation(source.rank, source.node, source.gpu_uuid))
        watch.rank_numbers.add(source.rank or 0)
        watch.attempt = source.attempt
        watch.world_size = max(watch.world_size, source.world_size or 0)
    watch.ranks[heard.sender].heard_at = heard.seconds
    return watch.ranks[heard.sender]


def _advance(watch: IncidentState, rank: Rank, steps: Steps) -> None:
    rank.add_spans(steps.spans)
    watch.seconds += steps.seconds
    watch.profiled_seconds += steps.profiled_seconds
    if rank is next(iter(watch.ranks.values())):  # all ranks skip together
        watch.skipped_steps += steps.skipped
    if steps.turn > rank.turn:
        rank.turn, rank.step, rank.step_source = steps.turn, steps.step, steps.source
        rank.loss_scale, rank.headroom = steps.loss_scale, steps.headroom or rank.headroom


def _merge(
    watch: IncidentState, heard: EntryContext, rank: Rank, fault: Fault, step_source: str
) -> Episode:
    key = f"{watch.run}:{fault.first_turn}:{heard.sender}"
    if key not in watch.episodes:
        span = fault.first_step, fault.first_step, fault.first_turn
        watch.episodes[key] = Episode(key, heard.sender, rank.place, step_source, *span)
    if key not in rank.episodes:
        rank.episodes.append(key)
    episode = watch.episodes[key]
    episode.last_turn = max(episode.last_turn, fault.last_turn)
    episode.last_step = max(episode.last_step, fault.last_step)
    episode.bad_losses = max(episode.bad_losses, fault.bad_losses)
    episode.skips = max(episode.skips, fault.skips)
    episode.damaged = max(episode.damaged, fault.damaged)
    scales = [scale for scale in (episode.least_scale, fault.least_scale) if scale is not None]
    episode.least_scale = min(scales, default=None)
    steps = [n for n in (episode.first_bad_loss_step, fault.first_bad_loss_step) if n is not None]
    episode.first_bad_loss_step = min(steps, default=None)
    for site in fault.sites:
        episode.add_site(site)
    return episode


def _judge(
    watch: IncidentState, heard: EntryContext, episode: Episode, thresholds: Thresholds
) -> None:
    incidents = [i for i in watch.incidents if i.run == watch.run and i.first_step is not None]
    is_critical = bool(episode.evidence(thresholds))
    if not (is_critical or episode.bad_losses):
        for incident in incidents:
            _adopt(incident, episode)
        return
    related = [each for each in incidents if _is_related(each, episode, is_critical)]
    related.sort(key=lambda each: not each.is_critical)  # whichever has paged keeps its id
    known = related[0] if related else _open_burst(watch, heard, thresholds)
    incident = known or watch.open_incident(heard, "divergence", thresholds)
    if not incident.is_critical:
        incident.reason = "divergence"
    before = incident.first_step
    starts = [episode.first_step, *(i.first_step for i in related if i.first_step is not None)]
    incident.first_step = min(starts)
    incident.last_step = max([episode.last_step, *(each.last_step for each in related)])
    incident.is_critical |= is_critical
    incident.last_ns = heard.at_ns
    for other in related[1:]:
        for member in watch.members(other):
            incident.add(member)
        incident.burst = incident.burst or other.burst
        watch.incidents.remove(other)
    incident.add(episode)
    if before != incident.first_step:
        for each in watch.episodes.values():
            _adopt(incident, each)


def _is_related(incident: Incident, episode: Episode, is_critical: bool) -> bool:
    assert incident.first_step is not None
    if episode.incident_id == incident.incident_id:
        return True
    if not incident.admits(episode):
        return False
    # A bad batch reaches the other ranks at once. Only a critical fault explains what comes later,
    # and while it lasts it does so even if the steps between have not arrived.
    if abs(episode.first_step - incident.first_step) <= 1:
        return True
    if episode.first_step < incident.first_step:
        return is_critical and (not episode.is_over or episode.last_step + 1 >= incident.first_step)
    is_within = bool(incident.unresolved) or episode.first_step <= incident.last_step + 1
    return incident.is_critical and is_within


def _adopt(incident: Incident, episode: Episode) -> None:
    """A rank with no evidence of its own, such as a pipeline stage, may still be the origin."""
    is_free = episode.incident_id is None and incident.admits(episode)
    if is_free and episode.first_step == incident.first_step:
        incident.add(episode)


def _open_burst(
    watch: IncidentState, heard: EntryContext, thresholds: Thresholds
) -> Incident | None:
    """A burst that is going on is taken for the same fault, so that it pages once."""
    for incident in reversed(watch.incidents):
        burst = incident.burst
        is_bare = incident.run == watch.run and incident.first_step is None
        if burst and is_bare and heard.seconds - burst.evidence_at <= thresholds.burst_seconds:
            return incident
    return None
