"""A job's training and incidents as JSON, which docs/reference/incidents.md describes."""

import heapq
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from finitewatch.protocol.layer_outline import decode_outline
from finitewatch.protocol.tensor_records import KINDS, PHASES, KnownCause, Measure
from finitewatch.stages.incidents.bursts import precedence
from finitewatch.stages.incidents.ranks import Episode
from finitewatch.stages.incidents.state import Burst, Incident, IncidentState
from finitewatch.stages.incidents.summary import summarise
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.incidents.timelines import RankTimeline, timelines_of

Json = dict[str, Any]

_LISTED = 16
_GROWTH_STEPS = 1000  # how long a warning lasts after the growth has stopped
_TENSOR = (
    *("step", "phase", "model", "module", "module_type", "tensor", "dtype", "op", "file", "line"),
    *(*KINDS, "elements"),
)
_ORIGIN = (
    *("step_source", "rank", "node", "gpu_uuid", "program", *_TENSOR),
    *("metric", "kernel", "cause", "note", "capture"),
    *("parameter", "batch_rows", "optimizer_steps", "unix_time"),
)


@dataclass(frozen=True, slots=True)
class Findings:
    """What is known of one job. Snapshots share it between threads, so it is never changed.

    An incident's `first_ns` and `last_ns` are not public: exporters turn them into timestamps.
    """

    training: Json | None
    headroom: Json | None
    incidents: tuple[Json, ...]  # unrecovered first, then critical, then newest
    timelines: tuple[RankTimeline, ...] = ()
    stragglers: tuple[Json, ...] = ()


class FindingsCache:
    """Builds a job's findings again only when they may have changed.

    Readers rely on this too: the same object in two snapshots means that nothing has changed.
    """

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._known: dict[str, tuple[bool, Findings]] = {}

    def discard(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            self._known.pop(job_id, None)

    def of_all(
        self,
        states: Mapping[str, IncidentState],
        running: Container[str],
        *,
        is_preview: bool = False,
    ) -> dict[str, Findings]:
        """A preview may lack timelines, which take a third of the time for a large job."""
        before, self._known = self._known, {}
        for job_id, state in states.items():
            has_notes = state.observed_headroom or state.blind_spots or state.paces
            if state.incidents or state.ranks or has_notes:
                is_running, known = job_id in running, before.get(job_id)
                if known is None or known[0] != is_running:
                    known = is_running, findings_of(state, is_running, self._thresholds)
                if state.ranks and not (is_preview or known[1].timelines):
                    known = is_running, replace(known[1], timelines=timelines_of(state))
                self._known[job_id] = known
        return {job_id: findings for job_id, (_, findings) in self._known.items()}


def findings_of(state: IncidentState, is_running: bool, thresholds: Thresholds) -> Findings:
    known = [each for each in reversed(state.incidents) if each.members or each.burst]
    incidents = [_incident(state, each, is_running, thresholds) for each in known]
    incidents.sort(key=lambda each: (each["state"] == "recovered", each["severity"] != "critical"))
    if state.forgotten_at is not None:
        return Findings(None, None, tuple(incidents))
    headroom, stragglers = _headroom(state, thresholds), _stragglers(state)
    return Findings(_training(state), headroom, tuple(incidents), stragglers=stragglers)


def _training(state: IncidentState) -> Json | None:
    ranks = [rank for rank in state.ranks.values() if rank.step is not None]
    if not (ranks or state.blind_spots):
        return None
    latest = max(ranks, key=lambda rank: rank.turn, default=None)
    share = min(state.profiled_seconds / state.seconds, 1.0) if state.seconds else None
    return {
        "step": latest and latest.step,
        "step_source": latest and latest.step_source,
        "ranks": len(ranks),
        "loss_scale": latest and latest.loss_scale,
        "skipped_steps": state.skipped_steps,
        "profiled_share": share,
        "blind_spots": list(state.blind_spots),
        "growth": _growth(state),
    }


def _stragglers(state: IncidentState) -> tuple[Json, ...]:
    """Slowest first. A rank with slow kernels has slow steps too, and is listed for the former."""
    listed: dict[object, Json] = {}
    for measure in (Measure.KERNELS, Measure.STEPS):
        for each in state.paces[measure].stragglers if measure in state.paces else ():
            listed.setdefault((each["rank"], each["gpu_uuid"]), each)
    return tuple(sorted(listed.values(), key=lambda each: -each["ratio"]))


def _growth(state: IncidentState) -> Json | None:
    found: list[Json] = []
    for sender, tensor in state.growth.items():
        rank, growth = state.ranks[sender], dict[str, Any](tensor)
        if (rank.step or 0) - growth["step"] <= _GROWTH_STEPS:
            ratio = min(growth["abs_max"] / growth["usual"], sys.float_info.max)
            found.append({"ratio": ratio, "rank": rank.location.rank} | growth)
    return max(found, key=lambda growth: growth["ratio"], default=None)


def _headroom(state: IncidentState, thresholds: Thresholds) -> Json | None:
    tensors: list[tuple[Json, int | None]] = [
        (rank.headroom, rank.location.rank) for rank in state.ranks.values() if rank.headroom
    ]
    tensors += [(tensor, None) for tensor in state.observed_headroom.values()]
    if not tensors:
        return None
    tensor, number = min(tensors, key=lambda pair: pair[0]["headroom"])
    least: Json = tensor | {"rank": number}
    ratio = least.pop("headroom")
    return {"ratio": ratio, "is_low": ratio < thresholds.low_headroom} | least


def _incident(
    state: IncidentState, incident: Incident, is_running: bool, thresholds: Thresholds
) -> Json:
    members, burst = state.members(incident), incident.burst
    is_over = all(member.is_over for member in members) and (
        burst is None or state.heard_at - burst.active_at > thresholds.burst_seconds
    )
    is_current = is_running and incident.run == state.run
    report: Json = {
        "incident_id": incident.incident_id,
        "severity": "critical" if incident.is_critical else "warning",
        "reason": incident.reason,
        "state": "recovered" if is_over else "open" if is_current else "job_ended",
        "attempt": incident.attempt,
        "earlier_run": incident.run != state.run,
        "first_ns": incident.first_ns,
        "last_ns": incident.last_ns,
        "series": [] if burst is None else _series(burst),
    }
    if members:
        report |= _divergence(state, incident, members, thresholds)
    elif burst is not None:
        report |= _burst(burst, incident.is_critical)
    return report | {"summary": summarise(report)}


def _order(episode: Episode) -> tuple[bool, int, int, int, int]:
    """Sorts the likeliest origin first. A tensor received from another rank is never one."""
    first: Json = episode.first or {"phase": None, "order": 0}
    phase = PHASES.index(first["phase"]) if first["phase"] else len(PHASES)
    position = first["order"] or 0, episode.location.rank or 0
    return episode.is_received, episode.first_step, phase, *position


def _divergence(
    state: IncidentState, incident: Incident, members: list[Episode], thresholds: Thresholds
) -> Json:
    orders = {member.key: _order(member) for member in members}
    members = sorted(members, key=lambda member: orders[member.key])
    first, step = members[0], min(member.first_step for member in members)
    if first.first_step > step:  # every rank heard from at the first step only received it
        members.sort(key=lambda member: member.first_step)
        first = members[0]
    earliest = _order(first)[:3]
    tied = [
        member
        for member in members
        if orders[member.key][:3] == earliest
        or (member.first is None and member.first_step == step)
    ]
    unheard = state.unheard_ranks(step) if incident.run == state.run else incident.unheard
    doubts = {
        "tie": len(tied) > 1,
        "gap": any(member.first is None for member in tied),
        "ranks_not_heard": unheard > 0,
        "received": first.is_received,
        "blind_spot": bool(first.first and first.first["note"]),
    }
    damages: list[Json] = [m.first_damage for m in members if m.first_damage]
    losses = [m.first_bad_loss_step for m in members if m.first_bad_loss_step is not None]
    evidence = _unique(name for member in members for name in member.evidence(thresholds))
    others = {m.location: m for m in reversed(members) if m.location != first.location}
    origin = _origin(_first_of(first), [name for name, holds in doubts.items() if holds])
    return {
        "evidence": evidence or ["invalid_loss"],
        "origin": origin,
        "candidates": [_first_of(member) for member in tied[:_LISTED]] if len(tied) > 1 else [],
        "unheard_ranks": unheard,
        "last_clean_step": _last_clean_step(origin | {"step": step}),
        "lead_up": list(first.lead_up),
        "layers": _layers(first.first or {}),
        "last_step": incident.last_step,
        "first_invalid_loss_step": min(losses, default=None),
        "weights_damaged": any(member.damaged for member in members),
        "first_damage": _tensor(min(damages, key=lambda s: s["step"])) if damages else None,
        "spread": [_tensor(tensor) for tensor in first.trail],
        "affected_ranks": len(others) + 1,
        "other_ranks": [
            _first_of(member) | {"received": member.is_received}
            for member in heapq.nsmallest(
                _LISTED, others.values(), key=lambda each: orders[each.key]
            )
        ],
    }


def _burst(burst: Burst, is_critical: bool) -> Json:
    tensors: list[Json] = sorted(burst.firsts.values(), key=precedence)
    tied = [tensor for tensor in tensors if precedence(tensor) == precedence(tensors[0])]
    tied.sort(key=lambda tensor: tensor["rank"] or 0)
    first: Json = {"step_source": None if tied[0].get("step") is None else "job"} | tied[0]
    evidence = "derived_rise" if first["kind"] == "metric" else "invalid_records"
    evidence = "invalid_output" if first.get("role") else evidence
    doubts = {"tie": len(tied) > 1, "blind_spot": bool(first.get("note"))}
    return {
        "evidence": ["burst" if is_critical else "imported" if burst.imported else evidence],
        "origin": _origin(first, [name for name, holds in doubts.items() if holds]),
        "candidates": [_pick(tensor, _ORIGIN) for tensor in tied[:_LISTED]]
        if len(tied) > 1
        else [],
        "unheard_ranks": 0,
        "last_clean_step": _last_clean_step(first),
        "lead_up": [],
        "layers": [],
        "last_step": None,
        "first_invalid_loss_step": None,
        "weights_damaged": None,
        "first_damage": None,
        "spread": [],
        "affected_ranks": len(tensors),
        "other_ranks": [
            _pick(tensor, _ORIGIN) | {"received": False}
            for tensor in tensors[: _LISTED + 1]
            if tensor is not tied[0]
        ][:_LISTED],
    }


def _layers(origin: Json) -> list[Json]:
    lines = decode_outline(origin.get("layers") or "")
    return [line._asdict() | {"mark": line.mark.name.lower()} for line in lines]


def _last_clean_step(origin: Json) -> int | None:
    was_clean = origin.get("step") and origin.get("cause") != KnownCause.BAD_FROM_START
    return origin["step"] - 1 if was_clean else None


def _series(burst: Burst) -> list[Json]:
    return [
        {"name": key.partition(":")[2], "records": records, "usual_share": burst.usual[key]}
        for key, records in sorted(burst.records.items(), key=lambda item: -item[1])[:_LISTED]
    ]


def _first_of(episode: Episode) -> Json:
    is_call = episode.first and episode.first.get("calls")
    when = {"step": episode.first_step, "step_source": "call" if is_call else episode.step_source}
    return _pick((episode.first or {}) | when | asdict(episode.location), _ORIGIN)


def _origin(tensor: Json, doubts: list[str]) -> Json:
    return _pick(tensor, _ORIGIN) | {"certain": not doubts, "doubts": doubts}


def _tensor(tensor: Json) -> Json:
    return _pick(tensor, _TENSOR)


def _pick(tensor: Json, names: Iterable[str]) -> Json:
    return {name: tensor.get(name) for name in names}


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
