import pytest
from hypothesis import given
from hypothesis import strategies as st

from finitewatch.journal.entry import Entry, EntryKind, JournalError
from finitewatch.journal.jetstream.parts import Assembler, split
from finitewatch.journal.jetstream.reader import pull_count

ENTRIES = [Entry(EntryKind.MESSAGE, 7, n, b"e", b"s", bytes([n]) * 60 * n) for n in range(4)]
PARTS = [part for entry in ENTRIES for part in split(entry, 100)]


def assembled(assembler, messages):
    entries = ((n, assembler.take(n, 7, part, 0)) for n, part in messages)
    return {n: entry for n, entry in entries if entry.kind is not EntryKind.TICK}


@given(st.permutations(PARTS), st.integers(0, len(PARTS)), st.integers(0, len(PARTS)))
def test_after_any_commit_and_purge_the_later_entries_are_still_whole(parts, committed, ahead):
    messages = list(enumerate(parts, 1))
    whole = assembled(Assembler(), messages)
    assert sorted(whole.values(), key=lambda entry: entry.rows) == ENTRIES
    assembled(first := Assembler(), messages[: committed + ahead])
    again = assembled(Assembler(), messages[first.first_needed(committed) - 1 :])
    later = [n for n in whole if n > committed]
    assert [again.get(n) for n in later] == [whole[n] for n in later]


def test_a_dead_collectors_parts_are_kept_until_all_that_came_in_time_has_been_read():
    assembler = Assembler()
    assembled(assembler, [(5, split(ENTRIES[3], 100)[0])])
    assembler.abandon(taken=9, last=9, asked_at=20)
    assembler.abandon(taken=9, last=50, asked_at=40)
    assert assembler.first_needed(9) == 5
    assembler.abandon(taken=50, last=90, asked_at=41)
    assert assembler.first_needed(9) == 10


def test_damage_is_reported_and_a_newer_format_is_refused():
    [part] = split(ENTRIES[2], 1000)
    for damaged, rows in ((part[:-1] + b"x", 2), (part[:40], 0), (b"", 0)):
        assert Assembler().take(1, 7, damaged, 0) == Entry(EntryKind.DAMAGED, 7, rows)
    with pytest.raises(JournalError, match="format version 2"):
        Assembler().take(1, 7, b"FWP2" + part[4:], 0)


@pytest.mark.parametrize("max_payload", [1 << 20, 8 << 20, 64 << 20])
def test_a_pull_after_small_messages_fits_the_client_if_all_are_of_the_largest_size(max_payload):
    assert max_payload <= pull_count(max_payload, mean_bytes=60) * max_payload <= 256 << 20
