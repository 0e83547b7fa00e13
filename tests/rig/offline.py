"""The stages and exporters without sockets, threads or a real clock."""

import tempfile
from collections import Counter
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, generate_latest

from finitewatch.agent.client.tables import to_table
from finitewatch.collector.admission import admit
from finitewatch.collector.backlog import Backlog
from finitewatch.collector.connections import Connections
from finitewatch.collector.message import Message
from finitewatch.daemon.checkpoint_file import encode_state, read_state
from finitewatch.exporters.job_list import list_incidents
from finitewatch.exporters.prometheus.exporter import Exporter
from finitewatch.exporters.prometheus.exposition import exposition
from finitewatch.exporters.prometheus.health import Health
from finitewatch.exporters.snapshot_holder import SnapshotHolder
from finitewatch.history.manifest import Manifest
from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.metrics.packs.catalog import load_catalog
from finitewatch.protocol.batch_checks import BatchChecker
from finitewatch.protocol.batches import encode_batch
from finitewatch.protocol.messages import Envelope, Reply
from finitewatch.protocol.source import Source
from finitewatch.protocol.tensor_records import to_tensor_table
from finitewatch.reports.roofline.report import roofline_report
from finitewatch.stages.notices import Notice
from finitewatch.stages.pipeline import Pipeline
from finitewatch.stages.policy import Policy
from finitewatch.stages.recent import records_of
from tests.rig.samples import Samples

START_NS = 1_800_000_000 * 10**9


def catalog_of(pack=None):
    if pack is None:
        return load_catalog()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pack.yaml"
        path.write_text(pack)
        return load_catalog([path])


def admit_frames(frames, at_ns=START_NS):
    """One message's entry, and its reply."""
    (entry,), (reply,), _ = admit([Message(b"peer", frames)], at_ns, BatchChecker())
    return entry, Reply.decode(reply)


class Script:
    """Writes journal entries as a collector would."""

    def __init__(self):
        self.entries = []
        self.now_ns = START_NS
        self._seqs = {}

    def send(self, records, job_id="job", **options):
        return self.say("kernels", job_id, table=to_table(records), **options)

    def tensors(self, rows, job_id="job", **options):
        return self.say("tensors", job_id, table=to_tensor_table(rows), **options)

    def say(self, kind, job_id="job", *, table=None, node="n0", dropped=0, error=None, **source):
        sender, exit_code = source.pop("sender", node), source.pop("exit_code", None)
        seq = self._seqs[job_id, sender] = self._seqs.get((job_id, sender), -1) + 1
        rows = 0 if table is None else table.num_rows
        frames = [
            Envelope(kind, sender, seq, 0, rows, dropped, exit_code, error).encode(),
            Source.from_fields({"job_id": job_id, "node": node} | source).encode(),
            *([] if table is None else [encode_batch(table).to_pybytes()]),
        ]
        self.entries.append(admit_frames(frames, self.now_ns)[0])
        return self.entries[-1]

    def idle(self, seconds):
        for _ in range(seconds):
            self.now_ns += 10**9
            self.entries.append(Entry(EntryKind.TICK, self.now_ns))


def advance(pipeline, entries, history=None):
    """Runs the pipeline as a worker does, and returns its notices."""
    notices = []
    for output in chain(pipeline.feed(entries), pipeline.publish()):
        if isinstance(output, Notice):
            notices.append(output)
        elif history:
            history.add(output)
    return notices


class Offline(Script):
    history = None

    def __init__(self, pack=None, **policy):
        super().__init__()
        self.catalog = catalog_of(pack)
        self.policy = Policy(**policy)
        self.pipeline = Pipeline(self.catalog, self.policy)
        self._notices = []

    def snapshot(self):
        entries, self.entries = self.entries, []
        self._notices += advance(self.pipeline, entries, self.history)
        return self.pipeline.snapshot()

    def notices(self):
        self.snapshot()
        return self._notices

    def metrics(self):
        return scrape(self.snapshot())

    def incidents(self, job_id="job"):
        assert not [notice for notice in self.notices() if notice.cause == "set_aside"]
        return list_incidents(self.snapshot(), job_id)["incidents"]

    def restart(self, folder):
        self.snapshot()
        (folder / "state.zip").write_bytes(encode_state(self.pipeline.state))
        state = read_state(folder / "state.zip")
        self.pipeline = Pipeline(self.catalog, self.policy, state)

    def roofline(self, job_id="job"):
        return roofline_report(self.snapshot(), job_id)

    def records(self, which, job_id="job"):
        return records_of(self.snapshot().recent[which], which, job_id, 0)


def holder_of(snapshot):
    sizes = dict.fromkeys(("end", "torn_bytes", "size_bytes", "free_bytes"), 0)
    journal = SimpleNamespace(fault=None, latest=int, bytes_between=min, **sizes)
    return SnapshotHolder(journal, snapshot, 0)


def scrape(snapshot):
    registry, health = CollectorRegistry(), Health()
    health.backlogs, health.connections = [Backlog(1)], Connections(Counter())
    health.workers = 1
    registry.register(health)
    registry.register(Exporter(holder_of(snapshot), SimpleNamespace(manifest=Manifest())))
    text = exposition(registry.collect())
    assert _lines(text) == _lines(generate_latest(registry))
    return Samples(text.decode())


def _lines(text):
    """With each number's value in place of its spelling."""
    lines = (line.rpartition(b" ") for line in text.split(b"\n"))
    return [(head, tail if head[:1] in b"#" else float(tail)) for head, _, tail in lines]
