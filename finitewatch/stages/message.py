"""A message from a job, once the pipeline has accepted it."""

from collections.abc import Sequence
from typing import NamedTuple

from finitewatch.protocol.batches import Records, Stream, decode_all
from finitewatch.protocol.messages import MessageType
from finitewatch.protocol.record_types import RecordType
from finitewatch.protocol.source import Source


class Message(NamedTuple):
    type: MessageType | RecordType  # a duplicate, a refusal or an empty batch counts as a heartbeat
    source: Source
    sender: str
    number: int  # of its entry in the journal
    at_ns: int  # when it arrived
    uptime: float  # the daemon's uptime when it arrived, in seconds
    body: Stream  # its records, as an Arrow IPC stream
    rows: int
    dropped: int  # the records that its sender has dropped since its last message
    exit_code: int | None
    records: Records | None  # `body`, if the collector has passed it on decoded
    reuses_id: bool  # if the id has been used before, that run is over


def records_in(messages: Sequence[Message]) -> list[Records]:
    decoded = iter(decode_all([each.body for each in messages if each.records is None]))
    return [each.records or next(decoded) for each in messages]
