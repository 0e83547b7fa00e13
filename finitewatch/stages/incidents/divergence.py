"""Joins the faults of a job's ranks into incidents, by step and never by time of arrival."""

from finitewatch.stages.incidents.ranks import Episode, Place, Rank
from finitewatch.stages.incidents.tensor_batch import Fault, Steps, TensorBatch
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.incidents.watch import MAX_RANKS, Heard, Incident, Watch

_KEPT_EPISODES = 4  # of each rank, while they belong to no incident
_STOPPED = (130, 143)  # by SIGINT or SIGTERM, which is someone's decision


def take_steps(watch: Watch, heard: Heard, batch: TensorBatch, thresholds: Thresholds) -> None:
    rank = _rank_of(watch, heard) if batch.steps or batch.faults else None
    if rank is None:
        return
    if batch.steps:
        _advance(watch, rank, batch.steps)
    source = batch.steps.source if batch.steps else rank.step_source
    touched = [_merge(watch, heard, rank, fault, source) for fault in batch.faults]
    for episode in [*touched, *filter(None, map(watch.episodes.get, rank.episodes))]:
        episode.is_over = rank.turn > episode.last_turn
    for episode in touched:
        _judge(watch, heard, episode, thresholds)
    while len(rank.episodes) > _KEPT_EPISODES:
        key = rank.episodes.pop(0)
        if key in watch.episodes and watch.episodes[key].incident_id is None:
            del watch.episodes[key]


def take_goodbye(watch: Watch, heard: Heard, exit_code: int | None, thresholds: Thresholds) -> None:
    own = watch.ranks.get(heard.sender)
    if own is not None:
        own.has_ended = True
        watch.ended_ranks.add(own.place.rank or 0)
    if not exit_code or exit_code in _STOPPED or heard.source.attempt > watch.attempt:
        return
    # A sender that trains nothing is the launcher, and speaks for the ranks of its machine.
    launched = (rank for rank in watch.ranks.values() if rank.place.node == heard.source.node)
    for rank in [own] if own else launched:
        for episode in filter(None, map(watch.episodes.get, rank.episodes)):
            if not (episode.is_over or episode.is_routine or episode.died):
                episode.died = True
                _judge(watch, heard, episode, thresholds)


def _rank_of(watch: Watch, heard: Heard) -> Rank | None:
    source = heard.source
    if heard.sender not in watch.ranks:
        if source.attempt < watch.attempt and any(not r.has_ended for r in watch.ranks.values()):
            return None  # a straggler from before the restart
        if source.attempt != watch.attempt or (source.rank or 0) in watch.ended_ranks:
            if watch.ranks:
                watch.start_run(source.attempt)
            watch.attempt = source.attempt
        if len(watch.ranks) >= MAX_RANKS:
            return None
        watch.ranks[heard.sender] = Rank(Place(source.rank, source.node, source.gpu_uuid))
        watch.world_size = max(watch.world_size, source.world_size or 0)
    return watch.ranks[heard.sender]


def _advance(watch: Watch, rank: Rank, steps: Steps) -> None:
    rank.add_spans(steps.spans)
    watch.seconds += steps.seconds
    watch.profiled_seconds += steps.profiled_seconds
    if rank is next(iter(watch.ranks.values())):  # all ranks skip together
        watch.skipped_steps += steps.skipped
    if steps.turn > rank.turn:
        rank.turn, rank.step, rank.step_source = steps.turn, steps.step, steps.source
        rank.loss_scale, rank.headroom = steps.loss_scale, steps.headroom or rank.headroom


def _merge(watch: Watch, heard: Heard, rank: Rank, fault: Fault, step_source: str) -> Episode:
    key = f"{fault.first_turn}:{heard.sender}"
    if key not in watch.episodes:
        first = fault.first_step
        watch.episodes[key] = Episode(rank.place, step_source, first, first, fault.first_turn)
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


def _judge(watch: Watch, heard: Heard, episode: Episode, thresholds: Thresholds) -> None:
    incidents = [i for i in watch.incidents if i.run == watch.run and i.first_step is not None]
    is_critical = bool(episode.evidence(thresholds))
    if not (is_critical or episode.bad_losses):
        for incident in incidents:
            _adopt(incident, episode)
        return
    related = [incident for incident in incidents if _is_related(watch, incident, episode)]
    related.sort(key=lambda each: not each.is_critical)  # whichever has paged keeps its id
    incident = (
        related[0]
        if related
        else _open_burst(watch, heard, thresholds)
        or watch.open_incident(heard, "divergence", thresholds)
    )
    if not incident.is_critical:
        incident.reason = "divergence"
    episode.incident_id = incident.incident_id
    before = (incident.first_step, incident.last_step)
    starts = [episode.first_step, *(i.first_step for i in related if i.first_step is not None)]
    incident.first_step = min(starts)
    incident.last_step = max([episode.last_step, *(each.last_step for each in related)])
    incident.is_critical |= is_critical
    incident.last_ns = heard.at_ns
    for other in related[1:]:
        for member in watch.members(other):
            member.incident_id = incident.incident_id
        incident.burst = incident.burst or other.burst
        watch.remove(other)
    if before != (incident.first_step, incident.last_step):
        for each in watch.episodes.values():
            _adopt(incident, each)


def _is_related(watch: Watch, incident: Incident, episode: Episode) -> bool:
    assert incident.first_step is not None
    if episode.incident_id == incident.incident_id:
        return True
    if (
        episode.first_step <= incident.last_step + 1
        and episode.last_step >= incident.first_step - 1
    ):
        return True
    # Damage lasts, so it explains what follows even while the steps between have not arrived.
    if episode.first_step < incident.first_step:
        return episode.damaged > 0 and not episode.is_over
    return episode.incident_id is None and any(
        member.damaged and not member.is_over for member in watch.members(incident)
    )


def _adopt(incident: Incident, episode: Episode) -> None:
    """A rank with no evidence of its own, such as a pipeline stage, may still be the origin."""
    assert incident.first_step is not None
    if (
        episode.incident_id is None
        and incident.first_step <= episode.first_step <= incident.last_step
    ):
        episode.incident_id = incident.incident_id


def _open_burst(watch: Watch, heard: Heard, thresholds: Thresholds) -> Incident | None:
    """A burst that is going on is taken for the same fault, so that it pages once."""
    for incident in reversed(watch.incidents):
        burst = incident.burst
        is_bare = burst is not None and incident.run == watch.run and incident.first_step is None
        if burst and is_bare and heard.seconds - burst.evidence_at <= thresholds.burst_seconds:
            return incident
    return None
