"""A journal entry as NATS messages. One above the servers' payload limit travels in parts.

    magic "FWP1" | the entry's id, 16 bytes | index u32 | count u32 | a piece of the entry

The entry is encoded as in journal/codec.py. Parts of several entries may be interleaved. An entry
stands at its last part, and has that message's time, so collectors' clocks play no part.
"""

import io
import os
import struct
from dataclasses import dataclass, field, replace

from finitewatch.journal.entry import Entry, EntryKind, JournalError
from finitewatch.journal.local import codec

_MAGIC = b"FWP1"
_HEADER = struct.Struct("<4s16sII")
# A collector acknowledges no entry whose parts took longer than the first to store.
PUBLISH_SECONDS, _ABANDON_SECONDS = 10.0, 30.0


def split(entry: Entry, max_payload: int) -> list[bytes]:
    content, size = memoryview(b"".join(codec.encode(entry))), max_payload - _HEADER.size
    starts, entry_id = range(0, len(content), size), os.urandom(16)
    return [
        _HEADER.pack(_MAGIC, entry_id, index, len(starts)) + content[start : start + size]
        for index, start in enumerate(starts)
    ]


@dataclass(slots=True)
class _Open:
    first: int  # sequence
    seen_at: float
    pieces: dict[int, bytes] = field(default_factory=dict)
    last_chance: int | None = None  # the sequence by which it is whole, if it was acknowledged


class Assembler:
    """Takes a stream's messages in order."""

    def __init__(self) -> None:
        self._open: dict[bytes, _Open] = {}
        self._spans: list[tuple[int, int]] = []  # of whole entries that had several parts

    def take(self, sequence: int, at_ns: int, payload: bytes, now: float) -> Entry:
        """A part that completes nothing is a tick."""
        magic, entry_id, index, count = _HEADER.unpack(payload[: _HEADER.size].ljust(_HEADER.size))
        if magic != _MAGIC:
            if magic[:3] == _MAGIC[:3] and magic[3:].isdigit():
                raise JournalError(
                    f"a collector writes format version {magic[3:].decode()}, and this worker "
                    "reads version 1. Upgrade the workers first."
                )
            return Entry(EntryKind.DAMAGED, at_ns)
        content = payload[_HEADER.size :]
        if count > 1:
            parts = self._open.setdefault(entry_id, _Open(sequence, now))
            parts.pieces[index] = content
            if len(parts.pieces) < count:
                return Entry(EntryKind.TICK, at_ns)
            self._spans.append((self._open.pop(entry_id).first, sequence))
            content = b"".join(piece for _, piece in sorted(parts.pieces.items()))
        found = codec.read_entry(io.BytesIO(content), 0, len(content))
        return replace(found[0][-1], at_ns=at_ns) if found else Entry(EntryKind.DAMAGED, at_ns)

    def abandon(self, taken: int, last: int, asked_at: float) -> None:
        """Forgets the parts of dead collectors. The stream had `last` no sooner than `asked_at`."""
        for entry_id, parts in list(self._open.items()):
            if parts.last_chance is None and asked_at - parts.seen_at > _ABANDON_SECONDS:
                parts.last_chance = last
            if parts.last_chance is not None and taken >= parts.last_chance:
                del self._open[entry_id]

    def first_needed(self, committed: int) -> int:
        """The first sequence that a reader needs, to go on from `committed`."""
        self._spans = [span for span in self._spans if span[1] > committed]
        firsts = [*(first for first, _ in self._spans), *(p.first for p in self._open.values())]
        return min([committed + 1, *firsts])
