"""A data folder that is filled without a daemon, under the rig's clock."""

import polars as pl

from finitewatch.exporters.job_list import incident_report
from finitewatch.history.maintenance import Compactor
from finitewatch.history.parquet import write_file
from finitewatch.history.past import PastJob
from finitewatch.history.rows import TIMESTAMP
from finitewatch.history.sql import select
from finitewatch.history.store import Store
from finitewatch.history.writer import HistoryWriter
from tests.rig.offline import Offline


class Folder(Offline):
    def __init__(self, path, pack=None, **policy):
        super().__init__(pack, **policy)
        self.path, self.store = path, Store(path)
        self.history, self.compactor = HistoryWriter(self.store, _raise), Compactor(self.store)

    @property
    def files(self):
        return self.store.manifest.files

    def files_of(self, table):
        return [file for file in self.files if file.table == table]

    def commit(self):
        self.snapshot()
        self.history.queue_all()
        (files := self.history.files).finish()
        self.store.commit(0, 0, b"", files.written)
        files.note_committed(files.count)

    def add_file(self, table, at_ns, **columns):
        frame = pl.DataFrame(columns).with_columns(
            received_at=pl.lit(at_ns // 1000).cast(TIMESTAMP)
        )
        file = write_file(self.store, table, frame)
        self.store.commit(0, 0, b"", [file])
        return file

    def compact(self, now_ns=None):
        while self.compactor.compact_one(now_ns or self.now_ns):
            pass

    def select(self, sql):
        with select(self.path, sql) as (_, rows):
            return list(map(tuple, rows))

    def past_roofline(self, job_id="job", span=None):
        return PastJob(self.path, job_id, span).roofline(self.catalog)

    def past_report(self, job_id="job", span=None):
        past = PastJob(self.path, job_id, span)
        return incident_report(past.facts(), past.findings())


def _raise(error):
    raise error
