"""The behaviour that collectors and workers rely on, tested on both journals."""

import random
import ssl
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from finitewatch.journal.entry import Entry, EntryKind, JournalError
from finitewatch.journal.jetstream.layout import Layout, set_up
from finitewatch.journal.jetstream.link import Link
from finitewatch.journal.jetstream.publisher import Publisher
from finitewatch.journal.jetstream.reader import StreamReader
from finitewatch.journal.local.files import FileJournal
from tests.rig.cluster import PASSWORD
from tests.rig.waiting import eventually

MAX_BYTES = 24 << 20


class Files:
    def __init__(self, folder):
        self._folder, self._journal = folder, None

    def open(self, committed=0):
        if self._journal:
            self._journal.close()
        self._journal = FileJournal(self._folder, committed=committed, max_bytes=MAX_BYTES)
        return self._journal, self._journal


class Stream:
    def __init__(self, folder, link):
        self._folder, self._link = folder, link
        self._layout = Layout(f"t{uuid.uuid4().hex[:8]}", 1)
        set_up(link, self._layout, replicas=3, lease_seconds=3, stream_bytes=MAX_BYTES)

    def open(self, committed=0):
        reader = StreamReader(self._link, self._layout.stream(0), self._folder)
        return Publisher(self._link, self._layout), reader


@pytest.fixture(params=["files", "jetstream"])
def journal(request, tmp_path):
    if request.param == "files":
        yield Files(tmp_path)
        return
    settings = request.getfixturevalue("nats").settings
    tls = ssl.create_default_context(cafile=settings["tls_ca_file"])
    link = Link(settings["servers"], tls=tls, user=settings["user"], password=lambda: PASSWORD)
    with closing(link):
        yield Stream(tmp_path, link)


def entry(number, size=10, kind=EntryKind.MESSAGE):
    body = random.Random(number).randbytes(size)
    return Entry(kind, 1, number, b"envelope", b'{"job_id":"j","node":"n"}', body)


def read_all(reader, position=0, step=None):
    """Each entry except the ticks, with a position that comes after it."""
    found, end = [], reader.latest()
    while position < end:
        reader.wait_past(position, 0.2)
        entries, position = reader.read(position, 1 << 20, step and position + step)
        assert step is None or len(entries) <= step
        assert all(each.at_ns > 0 for each in entries)
        found += [(replace(e, at_ns=1), position) for e in entries if e.kind is not EntryKind.TICK]
    return found


def entries_of(found):
    return [each for each, _ in found]


def test_entries_of_any_size_and_kind_come_back_whole_and_in_order(journal):
    writer, reader = journal.open()
    written = [entry(1), entry(2, 16 << 20), entry(3, 0), entry(4, kind=EntryKind.REFUSAL)]
    written += [entry(5, (1 << 20) + margin) for margin in (-200, -100, 0)]
    for each in written:
        writer.append([each])
    assert entries_of(read_all(reader)) == written
    assert reader.read(reader.end, 1 << 20) == ([], reader.end)
    eventually(lambda: reader.wait_past(reader.end, 0.2) or reader.size_bytes > 19 << 20)
    assert reader.fault is None


def test_a_new_reader_goes_on_from_any_commit(journal):
    writer, reader = journal.open()
    written = [entry(number, 2_500_000 if number % 2 else 10) for number in range(5)]
    writer.append(written)
    found = read_all(reader, step=1)
    assert sorted(entries_of(found), key=lambda each: each.rows) == written
    for index, (_, position) in enumerate(found):
        reader.release(position)
        reader = journal.open(position)[1]
        assert entries_of(read_all(reader, position)) == entries_of(found[index + 1 :])


def test_a_full_journal_refuses_loses_nothing_and_has_room_after_a_commit(journal):
    (writer, reader), written = journal.open(), []
    with pytest.raises(JournalError):
        for number in range(100):
            writer.append([entry(number, 900_000)])
            written.append(entry(number, 900_000))
    assert writer.fault
    found = read_all(reader)
    assert entries_of(found) == written
    reader.release(committed := found[-1][1])
    writer, reader = journal.open(committed)
    writer.append([entry(100, 900_000)])
    assert entries_of(read_all(reader, committed)) == [entry(100, 900_000)]
    assert reader.size_bytes < MAX_BYTES / 4
