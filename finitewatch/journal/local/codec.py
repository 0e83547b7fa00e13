"""An entry on disk. All integers are little-endian.

    magic "FWJ1" | kind u8 | 3 zero bytes | at_ns i64 | rows u64
    | lengths of envelope, source and body, u32 each | CRC-32 of those three, u32
    | CRC-32 of the header so far, u32 | envelope | source | body

The header has a checksum of its own, so a damaged body costs one entry of known size. That checksum
also finds one wrong byte of the header, which then costs nothing. The magic ends in the version.
"""

import struct
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32  # the same sums as zlib's, nine times as fast

from finitewatch.journal.entry import Entry, EntryKind

VERSION = 1
_MAGIC = b"FWJ%d" % VERSION
_FIELDS = struct.Struct("<4sB3xqQIIII")
_CRC = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CRC.size
_SEARCH_BYTES = 1 << 20


def encode(entry: Entry) -> list[bytes]:
    parts = [entry.envelope, entry.source, entry.body]
    fields = _FIELDS.pack(
        _MAGIC, entry.kind, entry.at_ns, entry.rows, *map(len, parts), _checksum(parts)
    )
    return [fields + _CRC.pack(crc32(fields)), *parts]


def read_entry(file: BinaryIO, offset: int, end: int) -> tuple[list[Entry], int] | None:
    """The entry at `offset`, after a DAMAGED one if it was mended, and the offset behind it.

    None if it is cut short by `end`, or nothing whole follows what is there.
    """
    file.seek(offset)
    header, damage = file.read(_HEADER_BYTES), []
    if offset + _HEADER_BYTES > end or len(header) < _HEADER_BYTES:
        return None
    if not _is_header(header):
        damage, mended = [Entry(EntryKind.DAMAGED, 0)], _mended(header)
        if mended is None:
            behind = _next_header(file, offset + 1, end)
            return (damage, behind) if behind < end else None
        header = mended
    _, kind, at_ns, rows, *lengths, checksum = _FIELDS.unpack_from(header)
    behind = offset + _HEADER_BYTES + sum(lengths)
    if behind > end:
        return None
    parts = [file.read(length) for length in lengths]
    if _checksum(parts) != checksum:
        return [Entry(EntryKind.DAMAGED, at_ns, rows)], behind
    return [*damage, Entry(EntryKind(kind), at_ns, rows, *parts)], behind


def version_of(file: BinaryIO) -> int:
    """Of a segment. A later version may change all but the magic, so its digit is what counts."""
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    is_other = header[:3] == _MAGIC[:3] and header[3:4].isdigit() and header[:4] != _MAGIC
    return int(header[3:4]) if is_other and not _is_header(_MAGIC + header[4:]) else VERSION


def _mended(header: bytes) -> bytes | None:
    changed = (
        header[:index] + bytes([value]) + header[index + 1 :]
        for index in range(len(header))
        for value in range(256)
    )
    return next(filter(_is_header, changed), None)


def _checksum(parts: list[bytes]) -> int:
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    return checksum


def _is_header(header: bytes) -> bool:
    fields, checksum = header[: _FIELDS.size], header[_FIELDS.size :]
    return fields.startswith(_MAGIC) and checksum == _CRC.pack(crc32(fields))


def _next_header(file: BinaryIO, offset: int, end: int) -> int:
    for start in range(offset, end, _SEARCH_BYTES):
        file.seek(start)
        block = file.read(min(_SEARCH_BYTES + _HEADER_BYTES, end - start))
        found = -1
        while (found := block.find(_MAGIC, found + 1)) >= 0:
            if _is_header(block[found : found + _HEADER_BYTES]):
                return start + found
    return end
