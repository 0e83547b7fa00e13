"""A journal entry as NATS messages. An entry above the payload limit is split into parts.

    magic "FWP1" | the entry's id, 16 bytes | index u32 | count u32 | a piece of the entry

The entry is encoded as in journal/local/codec.py. Parts of several entries may be interleaved. An
entry takes the position and the time of its last message, so the collectors' clocks do not matter.
"""

import io
import os
import struct
from dataclasses import dataclass, field, replace

from finitewatch.journal.entry import Entry, EntryKind, JournalError
from finitewatch.journal.local import codec

_MAGIC = b"FWP1"
_HEADER = struct.Struct("<4s16sII")
# A collector does not acknowledge an entry whose parts took more than PUBLISH_SECONDS to store.
PUBLISH_SECONDS, _ABANDON_SECONDS = 10.0, 30.0


def split(entry: Entry, max_payload: int) -> list[bytes]:
    content, size = memoryview(b"".join(codec.encode(entry))), max_payload - _HEADER.size
    starts, entry_id = range(0, len(content), size), os.urandom(16)
    return [
        _HEADER.pack(_MAGIC, entry_id, index, len(starts)) + content[start : start + size]
        for index, start in enumerate(starts)
    ]


@dataclass(slots=True)
class _IncompleteEntry:
    first_sequence: int
    seen_at: float
    pieces: dict[int, bytes] = field(default_factory=dict)
    deadline_sequence: int | None = None  # all parts of an acknowledged entry come by then


class Assembler:
    """Joins parts into entries. It must be given a stream's messages in order."""

    def __init__(self) -> None:
        self._incomplete: dict[bytes, _IncompleteEntry] = {}
        self._spans: list[tuple[int, int]] = []  # first and last sequence of each split entry

    def take(self, sequence: int, at_ns: int, payload: bytes, now: float) -> Entry:
        """Returns the entry that this message completes, or else a tick."""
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
            parts = self._incomplete.setdefault(entry_id, _IncompleteEntry(sequence, now))
            parts.pieces[index] = content
            if len(parts.pieces) < count:
                return Entry(EntryKind.TICK, at_ns)
            self._spans.append((self._incomplete.pop(entry_id).first_sequence, sequence))
            content = b"".join(piece for _, piece in sorted(parts.pieces.items()))
        found = codec.read_entry(io.BytesIO(content), 0, len(content))
        return replace(found[0][-1], at_ns=at_ns) if found else Entry(EntryKind.DAMAGED, at_ns)

    def abandon(self, taken: int, last: int, asked_at: float) -> None:
        """Drops incomplete entries whose collector has died.

        `taken` is the last sequence read. `last` is the stream's last sequence, as reported at
        `asked_at` or later. An old entry is dropped only when the reader has caught up to there.
        """
        for entry_id, parts in list(self._incomplete.items()):
            if parts.deadline_sequence is None and asked_at - parts.seen_at > _ABANDON_SECONDS:
                parts.deadline_sequence = last
            if parts.deadline_sequence is not None and taken >= parts.deadline_sequence:
                del self._incomplete[entry_id]

    def first_needed(self, committed: int) -> int:
        """The first sequence that a reader needs in order to resume after `committed`."""
        self._spans = [span for span in self._spans if span[1] > committed]
        incomplete = (entry.first_sequence for entry in self._incomplete.values())
        return min([committed + 1, *(first for first, _ in self._spans), *incomplete])
