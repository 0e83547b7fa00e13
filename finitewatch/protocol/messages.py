"""The envelope that opens each message, and the reply to it."""

import re
from enum import StrEnum
from typing import NamedTuple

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


# An envelope as `encode` writes it, with values that need no further check. Reading one with this
# takes a fifth of the time.
_USUAL_ENVELOPE = re.compile(
    rb'\{"v":%d,"type":"(%b)","sender":"([\w.:-]{1,%d})"%b\}'
    % (
        VERSION,
        "|".join(_TYPES).encode(),
        MAX_NAME_CHARS,
        b"".join(b',"%b":(0|[1-9][0-9]{0,13})' % key for key in b"seq floor rows dropped".split()),
    )
)
_TYPES_BY_BYTES = {name.encode(): kind for name, kind in _TYPES.items()}


class Envelope(NamedTuple):
    type: MessageType | RecordType
    sender: str
    seq: int
    floor: int  # the sender will never again send a `seq` below this
    rows: int = 0
    dropped: int = 0  # records that the sender has dropped since it started
    exit_code: int | None = None  # in a goodbye
    error: str | None = None  # in a goodbye: the type of the exception that ended the sender

    def encode(self) -> bytes:
        return encode_object({"v": VERSION} | self._asdict() | {"type": str(self.type)})

    @classmethod
    def decode(cls, frame: bytes) -> "Envelope":
        if usual := _USUAL_ENVELOPE.fullmatch(frame):
            kind, sender, seq, floor, rows, dropped = usual.groups()
            envelope = cls(
                _TYPES_BY_BYTES[kind],
                sender.decode(),
                int(seq),
                int(floor),
                int(rows),
                int(dropped),
            )
        else:
            envelope = cls._from_json(frame)
        if not 0 <= envelope.seq - envelope.floor < MAX_WINDOW:
            raise FieldError(f"seq must lie from floor to floor + {MAX_WINDOW - 1}")
        return envelope

    @classmethod
    def _from_json(cls, frame: bytes) -> "Envelope":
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
        exit_code, error = fields.get("exit_code"), fields.get("error")
        return cls(
            _TYPES[fields["type"]],
            check_text("sender", fields.get("sender"), MAX_NAME_CHARS),
            check_count("seq", fields.get("seq")),
            check_count("floor", fields.get("floor")),
            check_count("rows", _or_zero(fields.get("rows"))),
            check_count("dropped", _or_zero(fields.get("dropped"))),
            None if exit_code is None else check_count("exit_code", exit_code),
            None if error is None else check_text("error", error, MAX_NAME_CHARS),
        )


class Reply(NamedTuple):
    """An ack, or with a `reason`, a refusal. `seq` is None if the envelope was unreadable."""

    seq: int | None
    reason: str | None = None
    detail: str | None = None

    def encode(self) -> bytes:
        if self.seq is not None and self.reason is self.detail is None:
            return encode_ack(self.seq)
        kind = "ack" if self.reason is None else "refusal"
        return encode_object({"v": VERSION, "type": kind} | self._asdict())

    @classmethod
    def decode(cls, frame: bytes) -> "Reply":
        fields = decode_object(frame, "reply")
        seq = None if fields.get("seq") is None else check_count("seq", fields["seq"])
        if fields.get("type") == "ack":
            return cls(seq)
        if fields.get("type") == "refusal":
            return cls(seq, str(fields.get("reason")), str(fields.get("detail")))
        raise FieldError(f"unknown type of reply: {fields.get('type')!r:.60}")


def encode_ack(seq: int) -> bytes:
    return b'{"v":%d,"type":"ack","seq":%d}' % (VERSION, seq)


def _or_zero(value: object) -> object:
    return 0 if value is None else value


def salvage_seq(frame: bytes) -> int | None:
    """The `seq` of an otherwise invalid envelope, so that the refusal can name the message."""
    try:
        return check_count("seq", decode_object(frame, "envelope").get("seq"))
    except FieldError:
        return None
