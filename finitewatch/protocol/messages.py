"""The envelope that opens each message, and the reply to it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from finitewatch.protocol.fields import (
    FieldError,
    check_count,
    check_text,
    decode_object,
    encode_object,
)
from finitewatch.protocol.limits import MAX_NAME_CHARS, MAX_WINDOW, VERSION
from finitewatch.protocol.record_types import RECORD_TYPES, RecordType
from finitewatch.protocol.refusals import Reason, RefusedError


class MessageType(StrEnum):
    """The messages that carry no records."""

    HELLO = "hello"
    HEARTBEAT = "heartbeat"
    GOODBYE = "goodbye"


_TYPES: dict[str, MessageType | RecordType] = {
    **{each.name: each for each in RECORD_TYPES},
    **{each.value: each for each in MessageType},
}


@dataclass(frozen=True, slots=True)
class Envelope:
    type: MessageType | RecordType
    sender: str
    seq: int
    floor: int  # the sender will never again send a `seq` below this
    rows: int = 0
    dropped: int = 0  # records that the sender has dropped since it started
    exit_code: int | None = None  # in a goodbye

    def encode(self) -> bytes:
        fields = {key: getattr(self, key) for key in self.__slots__}
        return encode_object({"v": VERSION} | fields | {"type": str(self.type)})

    @classmethod
    def decode(cls, frame: bytes) -> Self:
        fields = decode_object(frame, "envelope")
        if check_count("v", fields.get("v")) != VERSION:
            raise RefusedError(
                Reason.UNSUPPORTED_VERSION,
                f"this daemon speaks protocol version {VERSION}, not {fields['v']}",
            )
        if not isinstance(fields.get("type"), str) or fields["type"] not in _TYPES:
            raise FieldError(
                f"type must be one of {', '.join(_TYPES)}, not {fields.get('type')!r:.60}"
            )
        exit_code = fields.get("exit_code")
        envelope = cls(
            _TYPES[fields["type"]],
            check_text("sender", fields.get("sender"), MAX_NAME_CHARS),
            check_count("seq", fields.get("seq")),
            check_count("floor", fields.get("floor")),
            check_count("rows", _or_zero(fields.get("rows"))),
            check_count("dropped", _or_zero(fields.get("dropped"))),
            None if exit_code is None else check_count("exit_code", exit_code),
        )
        if not envelope.floor <= envelope.seq < envelope.floor + MAX_WINDOW:
            raise FieldError(f"seq must lie from floor to floor + {MAX_WINDOW - 1}")
        return envelope


@dataclass(frozen=True, slots=True)
class Reply:
    """An ack, or with a `reason`, a refusal. `seq` is None if the envelope was unreadable."""

    seq: int | None
    reason: str | None = None
    detail: str | None = None

    def encode(self) -> bytes:
        if self.seq is not None and self.reason is self.detail is None:
            return b'{"v":%d,"type":"ack","seq":%d}' % (VERSION, self.seq)
        kind = "ack" if self.reason is None else "refusal"
        fields = {key: getattr(self, key) for key in self.__slots__}
        return encode_object({"v": VERSION, "type": kind} | fields)

    @classmethod
    def decode(cls, frame: bytes) -> Self:
        fields = decode_object(frame, "reply")
        seq = None if fields.get("seq") is None else check_count("seq", fields["seq"])
        if fields.get("type") == "ack":
            return cls(seq)
        if fields.get("type") == "refusal":
            return cls(seq, str(fields.get("reason")), str(fields.get("detail")))
        raise FieldError(f"unknown type of reply: {fields.get('type')!r:.60}")


def _or_zero(value: object) -> object:
    return 0 if value is None else value


def salvage_seq(frame: bytes) -> int | None:
    """The `seq` of an otherwise invalid envelope, so that the refusal can name the message."""
    try:
        return check_count("seq", decode_object(frame, "envelope").get("seq"))
    except FieldError:
        return None
