"""Turns rises in invalid values into incidents."""

from collections.abc import Mapping, Sequence

from finitewatch.stages.incidents.invalid_rates import InvalidCount, Rate, SeriesKind, is_well_above
from finitewatch.stages.incidents.state import (
    MAX_RANKS,
    Burst,
    EntryContext,
    Incident,
    IncidentState,
)
from finitewatch.stages.incidents.thresholds import Thresholds

_MAX_SERIES = 64  # of one incident


def take_sightings(
    watch: IncidentState,
    heard: EntryContext,
    groups: Mapping[str, int],
    sightings: Sequence[InvalidCount],
    invalid_records: int,
    thresholds: Thresholds,
) -> None:
    """`groups` counts all of a batch's records, and `invalid_records` those that arrived so."""
    meter, now = watch.meter, heard.seconds
    for sighting in sightings:
        meter.add(sighting, now, thresholds)
    for group, records in groups.items():
        meter.count(group, records)
    if not sightings:
        return
    meter.add_records(invalid_records, now, thresholds)
    levels = [(each, meter.level(each.key, now, thresholds)) for each in sightings]
    rising = [(each, level) for each, level in levels if _rises(each, level, heard, thresholds)]
    incident = _current(watch, now, thresholds)
    if incident is None and not rising:
        return
    incident = incident or watch.open_incident(heard, "burst", thresholds)
    burst = incident.burst = incident.burst or Burst(now, now, heard.source.imported)
    for sighting, level in rising:
        _note(burst, heard, sighting, level)
        burst.evidence_at, incident.last_ns = now, heard.at_ns
    for sighting, level in levels:
        if sighting.key in burst.usual:
            burst.records[sighting.key] += sighting.records
            if is_well_above(level.share, burst.usual[sighting.key], thresholds):
                burst.active_at = now
    if rising:
        burst.active_at = now
    if rising and not (incident.is_critical or heard.source.imported):
        inputs = (key for key in burst.usual if not key.startswith(SeriesKind.METRIC))
        high = [meter.level(key, now, thresholds) for key in inputs]
        records = sum(
            each.records for each in high if is_well_above(each.share, each.usual, thresholds)
        )
        if min(records, meter.invalid_records) >= thresholds.burst_records:
            incident.is_critical, incident.reason = True, "burst"


def _rises(
    sighting: InvalidCount, level: Rate, heard: EntryContext, thresholds: Thresholds
) -> bool:
    # A file's order is its program's, so a later kernel's steady 0/0 would look like a rise.
    is_weak = heard.source.imported or level.records < thresholds.burst_records
    if sighting.kind is SeriesKind.METRIC and is_weak:
        return False
    return is_well_above(level.share, level.usual, thresholds)


def _current(watch: IncidentState, now: float, thresholds: Thresholds) -> Incident | None:
    for incident in reversed(watch.incidents):
        if incident.run != watch.run:
            continue
        if incident.burst and now - incident.burst.active_at <= thresholds.burst_seconds:
            return incident
        if incident.unresolved:
            return incident
    return None


def _note(burst: Burst, heard: EntryContext, sighting: InvalidCount, level: Rate) -> None:
    if sighting.key not in burst.usual:
        if len(burst.usual) >= _MAX_SERIES:  # room for what can page is made at the others' cost
            derived = [key for key in burst.usual if key.startswith(SeriesKind.METRIC)]
            if sighting.kind is SeriesKind.METRIC or not derived:
                return
            del burst.usual[derived[-1]], burst.records[derived[-1]]
        burst.usual[sighting.key] = level.usual
        burst.records[sighting.key] = level.records - sighting.records
    known, source = burst.firsts.get(heard.sender), heard.source
    if known is None and len(burst.firsts) >= MAX_RANKS:
        return
    if known is None or _precedence(sighting.kind, sighting.first.get("step")) < precedence(known):
        place = {"rank": source.rank, "node": source.node, "gpu_uuid": source.gpu_uuid}
        burst.firsts[heard.sender] = sighting.first | place | {"kind": sighting.kind.value}


def precedence(site: Mapping[str, object]) -> tuple[bool, bool, int]:
    """What arrived invalid comes before what was derived, and then the lower step."""
    return _precedence(site["kind"], site.get("step"))


def _precedence(kind: object, step: object) -> tuple[bool, bool, int]:
    return kind == SeriesKind.METRIC, step is None, step if isinstance(step, int) else 0
