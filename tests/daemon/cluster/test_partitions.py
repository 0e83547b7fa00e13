"""A worker's parts in this process, on real NATS servers, at the moments that are hard to hit."""

import ssl
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from finitewatch.daemon.cluster.leases import Claim, Leases, Ownership
from finitewatch.daemon.cluster.partitions import Partitions
from finitewatch.daemon.cluster.pointer import ClaimPointer, check_folder
from finitewatch.daemon.settings import load_settings
from finitewatch.history.manifest import Manifest
from finitewatch.history.partitions import MANIFESTS, folder_of
from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.journal.jetstream.layout import Layout, set_up
from finitewatch.journal.jetstream.link import LeaseLostError, Link, LinkError
from finitewatch.journal.jetstream.publisher import Publisher
from finitewatch.journal.jetstream.reader import StreamReader
from tests.rig.cluster import PASSWORD
from tests.rig.waiting import eventually


class SharedState:
    def __init__(self, link, folder, replicas):
        self.link, self.folder, self.stack = link, folder, ExitStack()
        self.layout = Layout(f"t{uuid.uuid4().hex[:8]}", 2)
        self.buckets = set_up(
            link, self.layout, replicas=replicas, lease_seconds=60, stream_bytes=1 << 20
        )

    def leases(self):
        return Leases(self.link, self.layout, self.buckets)

    def reader(self):
        return StreamReader(self.link, self.layout.stream(0), self.folder)

    def take(self):
        leases = self.leases()
        return Ownership(leases, 0, leases.claim(0))

    def pointer(self, ownership):
        return ClaimPointer(ownership, folder_of(self.folder, 0), self.reader())

    def append(self, count):
        entry = Entry(EntryKind.REFUSAL, 1, body=b"bad_message")
        Publisher(self.link, Layout(self.layout.name, 1)).append([entry] * count)

    def run_worker(self, leases):
        settings, stop = load_settings(None, {"data_dir": self.folder}), threading.Event()
        held = Partitions(self.link, self.layout, leases, settings, self.stack, pytest.fail)
        running = self.stack.enter_context(ThreadPoolExecutor()).submit(held.run, stop)
        self.stack.callback(running.result)
        self.stack.callback(stop.set)
        return held


@pytest.fixture
def shared(nats, tmp_path, request):
    """With one replica there are no elections to wait for."""
    replicas = getattr(request, "param", 1)
    tls = ssl.create_default_context(cafile=nats.settings["tls_ca_file"])
    link = Link(nats.settings["servers"], tls=tls, user="finitewatch", password=lambda: PASSWORD)
    with closing(link), (made := SharedState(link, tmp_path, replicas)).stack:
        yield made


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


@pytest.mark.parametrize("shared", [3], indirect=True)
def test_of_swaps_from_one_revision_at_one_moment_only_one_succeeds(shared):
    leases = shared.leases()
    for number in range(10):
        old = leases.claim(0)

        def swap(holder, old=old, number=number):
            with suppress(LeaseLostError):
                return leases.swap(0, old, Claim(holder, number=number))

        assert list(filter(None, at_once(swap, "abcd"))) == [leases.claim(0)]


def test_workers_that_start_together_agree_on_their_folder(shared):
    at_once(
        lambda _: check_folder(shared.folder, shared.link, shared.layout, shared.buckets), range(8)
    )


def test_a_partition_that_names_a_worker_who_has_no_room_for_it_is_set_free(shared):
    leases = shared.leases()
    shared.leases().renew()
    for partition in (0, 1):  # as if the replies to these swaps had been lost
        Ownership(leases, partition, Claim())
    shared.run_worker(leases)
    eventually(lambda: [each.holder for each in leases.view().claims] == [leases.worker, None], 10)


def test_a_damaged_partition_is_reported_and_the_others_go_on(shared):
    (manifests := folder_of(shared.folder, 0) / MANIFESTS).mkdir(parents=True)
    (manifests / "1.json").write_text("{")
    held = shared.run_worker(shared.leases())
    eventually(lambda: held.app_for(1), 10)
    assert "1.json is damaged" in eventually(lambda: held.own_fault)


def test_a_commit_holds_though_a_power_cut_takes_jetstream_back_to_before_it(shared):
    shared.append(3)
    pointer = shared.pointer(ownership := shared.take())
    pointer.swap(Manifest(position=1))
    earlier = ownership.claim
    pointer.swap(Manifest(position=2))
    ownership.swap(earlier)
    pointer = shared.pointer(shared.take())
    assert pointer.read() == Manifest(position=2)

    pointer.swap(Manifest(position=9, next_record=5))  # as if the stream had lost 6 of 9
    assert shared.pointer(shared.take()).read() == Manifest(position=0, next_record=5)


def test_a_stream_that_lost_its_end_and_has_grown_past_the_commit_is_read_again(shared):
    shared.append(3)
    entries, position = shared.reader().read(0, 1 << 20, until=2)
    for earlier_ns, resumed in ((0, position), (10**9, 0)):
        shared.pointer(shared.take()).swap(Manifest(position, at_ns=entries[-1].at_ns - earlier_ns))
        assert shared.pointer(shared.take()).read().position == resumed


def test_a_stream_is_emptied_with_no_further_commit_if_the_first_try_came_to_nothing(shared):
    shared.append(5)
    reader = shared.reader()
    reader.release(5)  # before any read, as a new holder does
    eventually(lambda: reader.wait_past(5, 0.2) or shared.reader().first == 5, 10)


def test_a_commit_that_was_asked_for_while_nats_was_silent_does_not_block_later_ones(
    shared, monkeypatch
):
    def silent(work, *_):
        work.close()
        raise LinkError("no answer")

    leases = shared.leases()
    held = shared.run_worker(leases)
    eventually(lambda: held.app_for(0), 10)
    snapshots = held._held[0].snapshots
    with monkeypatch.context() as patch:
        patch.setattr(shared.link, "call", silent)
        assert not snapshots.ask_for_commit(0)
    shared.append(1)
    assert snapshots.ask_for_commit(10)


@pytest.mark.parametrize("shared", [3], indirect=True)
def test_a_restart_of_nats_keeps_the_entries_after_the_commit(shared, nats):
    def entries_after_commit():
        with suppress(LinkError), closing(shared.reader()) as reader:
            reader.wait_past(150, 1)
            return reader.fault is None and [each.kind for each in reader.read(150, 1 << 20)[0]]

    shared.append(200)
    with closing(shared.reader()) as reader:
        eventually(lambda: reader.wait_past(150, 0.2) or reader.read(150, 1 << 20)[1] == 200)
        reader.release(150)
        eventually(lambda: reader.wait_past(200, 0.2) or shared.reader().first == 150, 10)
    shared.append(1)  # only a later entry tells a restarted server that the removal had a quorum
    nats.kill()
    nats.start()
    assert eventually(entries_after_commit, 60) == [EntryKind.REFUSAL] * 51
