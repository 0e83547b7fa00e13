"""The first step of the pipeline: decodes a journal entry and decides whether to process it."""

from collections.abc import Iterator
from typing import NamedTuple

from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.protocol.messages import Envelope, MessageType
from finitewatch.protocol.source import Source, decode_source
from finitewatch.stages.jobs import Sender
from finitewatch.stages.message import Message
from finitewatch.stages.notices import Notice
from finitewatch.stages.policy import SECOND_NS, Policy
from finitewatch.stages.set_aside import SetAside, set_aside
from finitewatch.stages.state import State

# The collector writes an entry every second, so a longer gap means that it was not running.
_MAX_UPTIME_GAP_NS = 10 * SECOND_NS
# A longer gap is either an outage or a wrong clock. Retention ignores it until the daemon has run
# this long, so that an operator can correct the clock before history is removed.
_DOUBTFUL_GAP_NS = 86_400 * SECOND_NS

_MESSAGE, _HEARTBEAT, _GOODBYE = EntryKind.MESSAGE, MessageType.HEARTBEAT, MessageType.GOODBYE
_HELLO = MessageType.HELLO


class Decoded(NamedTuple):
    entry: Entry
    envelope: Envelope
    source: Source
    sender: Sender | None  # None if there is no room for another sender
    is_new: bool
    rows: int  # the records to process: none in a duplicate or a refusal


def advance_clock(state: State, at_ns: int) -> bool:
    """Moves the state to an entry's time of arrival. Returns whether a new second has begun."""
    if not at_ns or at_ns == state.at_ns:
        return False
    gap_ns = at_ns - state.at_ns if state.at_ns else 0
    second = state.uptime_ns // SECOND_NS
    state.at_ns = at_ns
    state.uptime_ns += min(max(gap_ns, 0), _MAX_UPTIME_GAP_NS)
    if gap_ns > _DOUBTFUL_GAP_NS:
        state.doubted_ns += gap_ns
        state.doubted_until_ns = state.uptime_ns + _DOUBTFUL_GAP_NS
    elif state.doubted_ns:
        is_over = state.uptime_ns >= state.doubted_until_ns
        state.doubted_ns = 0 if is_over else max(0, state.doubted_ns + min(gap_ns, 0))
    return state.uptime_ns // SECOND_NS != second


def decode(state: State, entry: Entry, policy: Policy) -> Decoded | None:
    """Counts damage, duplicates and refusals. Returns None for an entry that has no sender."""
    state.next_entry += 1
    is_message = entry.kind is _MESSAGE
    if not is_message and entry.kind is EntryKind.DAMAGED:
        state.count("journal:damaged")
        state.count("records:lost", entry.rows)
        return None
    if not entry.envelope:
        _count_refusal(state, entry)
        return None
    envelope, source = entry.heading or (
        Envelope.decode(entry.envelope),
        decode_source(entry.source),
    )
    sender = state.registry.sender(envelope, source, policy)
    is_new = sender is None or sender.is_new(envelope)
    if not is_new:
        state.count("messages:duplicate")
    elif not is_message:
        _count_refusal(state, entry)
    rows = entry.rows if is_new and is_message else 0
    return Decoded(entry, envelope, source, sender, is_new, rows)


def accept(state: State, decoded: Decoded, sender: Sender) -> Message:
    """Notes that the job and its sender are alive, and counts the records that they have lost."""
    entry, envelope, source, _, is_new, rows = decoded
    reuses_id = is_new and envelope.type is _HELLO and _reuses_id(state, source)
    if source.is_node:
        sender.heard_ns = state.uptime_ns
    else:
        state.registry.note_message(sender, envelope, source, entry.at_ns, state.uptime_ns)
    dropped = sender.newly_dropped(envelope) if envelope.dropped else 0
    refused = entry.rows if is_new and entry.kind is not _MESSAGE else 0
    if dropped or refused:
        state.count("records:dropped", dropped)
        if not source.is_node:
            job = state.registry.jobs[source.job_id]
            job.dropped_records += dropped
            job.refused_records += refused
    keeps_type = rows or (is_new and envelope.type is _GOODBYE)
    return Message(
        envelope.type if keeps_type else _HEARTBEAT,
        source,
        envelope.sender,
        state.next_entry,
        entry.at_ns,
        state.uptime,
        entry.body,
        rows,
        dropped,
        envelope.exit_code,
        entry.records,
        reuses_id,
    )


def reject(state: State, decoded: Decoded, why: str) -> Iterator[SetAside | Notice]:
    """Sets the message's records aside without reading them."""
    entry, envelope, source, sender, _, rows = decoded
    if rows:
        batch = SetAside(source, entry.at_ns, str(envelope.type), rows, bytes(entry.body), why)
        yield from set_aside(state, batch)
    state.count("records:dropped", sender.newly_dropped(envelope) if sender else 0)


def _reuses_id(state: State, source: Source) -> bool:
    """Clients that follow one another may be one program, so only a launcher or expiry shows it."""
    job = state.registry.jobs.get(source.job_id)
    return job is None or (source.is_launcher and not job.running_senders)


def _count_refusal(state: State, entry: Entry) -> None:
    if entry.kind is EntryKind.REFUSAL:
        state.count(f"refusals:{bytes(entry.body).decode()}")
        state.count("records:refused", entry.rows)
