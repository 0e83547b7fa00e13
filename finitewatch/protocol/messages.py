"""The envelope that opens each message, and the reply that settles it."""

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


class MessageType(StrEnum):
    HELLO = "hello"
    KERNELS = "kernels"
    TENSORS = "tensors"
    HEARTBEAT = "heartbeat"
    GOODBYE = "goodbye"

    @property
    def has_batch(self) -> bool:
        return self in (MessageType.KERNELS, MessageType.TENSORS)


_TYPES = tuple(MessageType)


class Reason(StrEnum):
    """Why a message was refused. These are label values, so the set stays small."""

    BAD_MESSAGE = "bad_message"
    UNSUPPORTED_VERSION = "unsupported_version"
    NOT_ARROW = "not_arrow"
    NO_KERNEL = "no_kernel"
    BAD_COLUMN = "bad_column"
    TOO_LARGE = "too_large"
    TOO_MANY_JOBS = "too_many_jobs"


class RefusedError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True, slots=True)
class Envelope:
    type: MessageType
    sender: str
    seq: int
    floor: int  # the sender will never again send a `seq` below this
    rows: int = 0
    dropped: int = 0  # records that the sender has dropped since it started
    exit_code: int | None = None  # in a goodbye

    def encode(self) -> bytes:
        return encode_object({"v": VERSION} | {key: getattr(self, key) for key in self.__slots__})

    @classmethod
    def decode(cls, frame: bytes) -> Self:
        fields = decode_object(frame, "envelope")
        if check_count("v", fields.get("v")) != VERSION:
            raise RefusedError(
                Reason.UNSUPPORTED_VERSION,
                f"this daemon speaks protocol version {VERSION}, not {fields['v']}",
            )
        if fields.get("type") not in _TYPES:
            raise FieldError(
                f"type must be one of {', '.join(MessageType)}, not {fields.get('type')!r:.60}"
            )
        exit_code = fields.get("exit_code")
        envelope = cls(
            MessageType(fields["type"]),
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
    """The `seq` of an envelope that is wrong elsewhere, so that its refusal can name it."""
    try:
        return check_count("seq", decode_object(frame, "envelope").get("seq"))
    except FieldError:
        return None
