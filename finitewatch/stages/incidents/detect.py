"""Applies the incident rules to each message, in the order of the journal."""

from collections.abc import Callable, Mapping, Sequence

from finitewatch.protocol.messages import MessageType
from finitewatch.stages.incidents.bursts import detect_burst
from finitewatch.stages.incidents.divergence import detect_death, detect_divergence
from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.incidents.observations import note_observations
from finitewatch.stages.incidents.report import findings_of
from finitewatch.stages.incidents.state import IncidentState
from finitewatch.stages.incidents.stragglers import note_stragglers
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.message import Message
from finitewatch.stages.notices import Notice

# A rule updates the job's state, and may open an incident in it.
Rule = Callable[[IncidentState, Message, Evidence, Thresholds], None]

RULES: tuple[Rule, ...] = (
    detect_divergence,
    detect_death,
    detect_burst,
    note_observations,
    note_stragglers,
)

_NO_EVIDENCE, _HEARTBEAT = Evidence(), MessageType.HEARTBEAT


def detect(
    states: dict[str, IncidentState],
    messages: Sequence[Message],
    evidence: Mapping[int, Evidence],
    thresholds: Thresholds,
) -> tuple[list[Notice], int, set[str]]:
    """Returns notices of new or newly critical incidents, how many times a rule failed, and the
    jobs whose findings may have changed.
    """
    before: dict[str, set[tuple[str, bool]]] = {}
    failures: dict[str, Notice] = {}
    failed = 0
    for message in messages:
        job_id = message.source.job_id
        state = states.get(job_id) or states.setdefault(job_id, IncidentState())
        is_heartbeat = message.type is _HEARTBEAT
        # Time alone can end a burst, and only a job with incidents is kept when it is forgotten.
        if job_id not in before and (state.incidents or message.reuses_id or not is_heartbeat):
            before[job_id] = _severities(state)
        if message.reuses_id and (state.incidents or state.ranks):
            state.start_run()  # or an old incident would be open again until the first step
        state.forgotten_at, state.heard_at = None, message.uptime
        if rank := state.ranks.get(message.sender):
            rank.heard_at = message.uptime
        if is_heartbeat:
            continue
        its_evidence = evidence.get(message.number, _NO_EVIDENCE)
        for rule in RULES:
            try:
                rule(state, message, its_evidence, thresholds)
            except Exception as error:
                # To raise would stop the daemon, and again each time that it replayed this entry.
                text = f"the incident rules could not handle a batch: {error!r:.500}"
                failures[job_id], failed = Notice(job_id, "", "set_aside", text), failed + 1
    notices = list(failures.values())
    for job_id, known in before.items():
        if changed := {incident_id for incident_id, _ in _severities(states[job_id]) - known}:
            for each in findings_of(states[job_id], True, thresholds).incidents:
                if each["incident_id"] in changed:
                    text = f"{each['severity']} incident {each['incident_id']}: {each['summary']}"
                    notices.append(Notice(job_id, "", "incident", text))
    return notices, failed, set(before)


def _severities(state: IncidentState) -> set[tuple[str, bool]]:
    return {(incident.incident_id, incident.is_critical) for incident in state.incidents}
