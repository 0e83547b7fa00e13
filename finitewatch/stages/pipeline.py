"""Journal entries in, state and notices out.

The state is a function of the entries alone. Whatever frees room in a table, such as an expiry,
first settles the batches before it, so it does not matter how many entries each call is given.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import polars as pl

from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.metrics.packs.architectures import with_assumed
from finitewatch.metrics.packs.catalog import Catalog
from finitewatch.protocol.batches import decode_batch
from finitewatch.protocol.messages import Envelope, MessageType
from finitewatch.protocol.record_types import KERNELS, TENSORS
from finitewatch.protocol.source import Source, decode_source
from finitewatch.stages.column_names import JOB, SLICE
from finitewatch.stages.incidents.detector import Detector
from finitewatch.stages.incidents.expected import patterns_for
from finitewatch.stages.incidents.state import EntryContext
from finitewatch.stages.jobs import Sender
from finitewatch.stages.keeper import Keeper, SetAside
from finitewatch.stages.kernels.batch import KernelBatch
from finitewatch.stages.kernels.layouts import LayoutCache
from finitewatch.stages.kernels.notices import Notice
from finitewatch.stages.kernels.stage import Tally, failure
from finitewatch.stages.kernels.window import without_metrics
from finitewatch.stages.policy import SECOND_NS, Policy
from finitewatch.stages.state import Snapshot, State
from finitewatch.stages.tensors.few_rows import summarize

# The collector writes every second, so a longer gap means that it was not running.
_MAX_WATCHED_GAP_NS = 10 * SECOND_NS


class Pipeline:
    def __init__(
        self,
        catalog: Catalog,
        policy: Policy,
        state: State | None = None,
        keeper: Keeper | None = None,
    ) -> None:
        self.state = state or State()
        self._ledger = self.state.ledger
        self._roster = self._ledger.roster
        self._catalog, self._policy, self._keeper = catalog, policy, keeper
        self._detector = Detector(self._ledger.watches, policy.thresholds)
        self._tally = Tally(self.state, catalog, policy, self._detector.kernel_batches, keeper)
        self._layouts = LayoutCache()
        self._notices: list[Notice] = []
        if self._ledger.packs != catalog.fingerprint:
            self._ledger.packs = catalog.fingerprint
            self.state.tables["window"] = without_metrics(self.state.tables["window"])
        self._tell_keeper()

    def advance(self, entries: Iterable[Entry]) -> list[Notice]:
        for entry in entries:
            self._pass_time(entry.at_ns)
            self._ledger.next_entry += 1
            if entry.kind is EntryKind.DAMAGED:
                self._ledger.count("journal:damaged")
                self._ledger.count("records:lost", entry.rows)
            elif entry.envelope:
                self._take(entry, Envelope.decode(entry.envelope), decode_source(entry.source))
            elif entry.kind is EntryKind.REFUSAL:
                self._count_refusal(entry)
        return self._finish()

    def pass_over(self, entry: Entry, why: str) -> list[Notice]:
        """For an entry that `advance` cannot survive. Its batch is set aside unread."""
        self._ledger.next_entry += 1
        if entry.kind is EntryKind.MESSAGE and entry.rows:
            envelope, source = Envelope.decode(entry.envelope), decode_source(entry.source)
            sender = self._roster.sender(envelope, source, self._policy)
            if sender:
                sender.heard_ns = self._ledger.watched_ns
            if sender is None or sender.is_new(envelope):
                self._set_aside(entry, envelope.type, source, why)
        return self._finish()

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._ledger.at_ns,
            dict(self._roster.jobs),
            dict(self._ledger.counts),
            dict(self.state.tables),
            {which: recent.frames() for which, recent in self.state.recent.items()},
            self._detector.findings(self._roster.jobs),
            self._ledger.next_entry,
            self._catalog,
            self._policy,
        )

    def _finish(self) -> list[Notice]:
        self._settle()
        self._tell_keeper()
        notices, self._notices = self._notices, []
        return notices

    def _tell_keeper(self) -> None:
        if self._keeper:
            self._keeper.note(self.snapshot())

    def _set_aside(self, entry: Entry, kind: Any, source: Source, why: str) -> None:
        self._tally.set_aside(SetAside(source, entry.at_ns, kind, entry.rows, entry.body, why))

    def _settle(self) -> None:
        self._tally.settle()
        found = self._detector.settle()
        self._ledger.count("incidents:failed", sum(each.cause == "set_aside" for each in found))
        self._notices += self._tally.take_notices() + found

    @property
    def _seconds(self) -> float:
        return self._ledger.watched_ns / SECOND_NS

    def _pass_time(self, at_ns: int) -> None:
        ledger = self._ledger
        if not at_ns:
            return
        gap_ns = at_ns - ledger.at_ns if ledger.at_ns else 0
        second = ledger.watched_ns // SECOND_NS
        ledger.at_ns = at_ns
        ledger.watched_ns += min(max(gap_ns, 0), _MAX_WATCHED_GAP_NS)
        if ledger.watched_ns // SECOND_NS != second:
            self._forget(set(self._roster.sweep(ledger.watched_ns, self._policy)))
            if self._detector.expired(self._seconds):
                self._settle()  # which may bring one of them back
                self._detector.expire(self._seconds)

    def _forget(self, job_ids: set[str]) -> None:
        if job_ids:
            self._settle()
            self._tell_keeper()
            self._detector.forget(job_ids, self._seconds, self._policy.max_jobs)
            self._tally.keep_rows(list(self.state.tables), ~pl.col(JOB).is_in(list(job_ids)))
            self._roster.forget(job_ids)
            for job_id in job_ids:
                self._ledger.noticed.pop(job_id, None)

    def _take(self, entry: Entry, envelope: Envelope, source: Source) -> None:
        ledger = self._ledger
        sender = self._roster.sender(envelope, source, self._policy)
        is_new = sender is None or sender.is_new(envelope)
        if not is_new:
            ledger.count("messages:duplicate")
        elif entry.kind is EntryKind.REFUSAL:
            self._count_refusal(entry)
        has_records = is_new and entry.kind is EntryKind.MESSAGE and entry.rows > 0
        if sender is None or not self._make_room(source.job_id):
            if has_records:
                limit = "jobs.max_senders" if sender is None else "jobs.max_jobs"
                self._set_aside(entry, envelope.type, source, f"{limit} were all running")
            ledger.count("records:dropped", sender.newly_dropped(envelope) if sender else 0)
            return
        self._roster.hear(sender, envelope, source, entry.at_ns, ledger.watched_ns)
        refused = entry.rows if is_new and entry.kind is EntryKind.REFUSAL else 0
        self._count_losses(sender, envelope, source, refused)
        heard = EntryContext(source, envelope.sender, ledger.next_entry, entry.at_ns, self._seconds)
        if has_records and envelope.type is KERNELS:
            self._take_kernels(entry, heard)
        elif has_records:
            self._take_tensors(entry, heard)
        elif is_new and envelope.type is MessageType.GOODBYE:
            self._detector.hear_goodbye(heard, envelope.exit_code)
        else:
            self._detector.hear(heard)

    def _make_room(self, job_id: str) -> bool:
        jobs = self._roster.jobs
        if job_id in jobs or len(jobs) < self._policy.max_jobs:
            return True
        idle = self._roster.longest_idle_job()
        if idle is not None:
            self._forget({idle})
            self._ledger.count("jobs:evicted")
        return idle is not None

    def _count_refusal(self, entry: Entry) -> None:
        self._ledger.count(f"refusals:{entry.body.decode()}")
        self._ledger.count("records:refused", entry.rows)

    def _count_losses(
        self, sender: Sender, envelope: Envelope, source: Source, refused: int
    ) -> None:
        dropped = sender.newly_dropped(envelope)
        self._ledger.count("records:dropped", dropped)
        self._tally.add_node(source, self._ledger.next_entry, dropped=dropped)
        if dropped or refused:
            job = self._roster.jobs[source.job_id]
            self._roster.jobs[source.job_id] = replace(
                job,
                dropped_records=job.dropped_records + dropped,
                refused_records=job.refused_records + refused,
            )

    def _take_kernels(self, entry: Entry, heard: EntryContext) -> None:
        table, source = decode_batch(entry.body), heard.source
        layout = self._layouts.of(entry.body, table)
        before = self._roster.jobs[source.job_id].source.variables
        variables = with_assumed(source.variables, layout.names, before)
        source = source if variables == source.variables else replace(source, variables=variables)
        index, pushed_out = self._roster.place(source, entry.at_ns, self._policy)
        if pushed_out:
            previous = self._roster.jobs[source.job_id].slices[0].index
            self._tally.keep_rows(
                ["window"], (pl.col(JOB) != source.job_id) | (pl.col(SLICE) == previous)
            )
        first = self._ledger.next_record
        self._ledger.next_record += entry.rows
        arrival = KernelBatch(table, source, entry.at_ns, index, first, heard.entry, layout)
        self._tally.add_batch(arrival)
        self._detector.hear_kernels(heard, layout.group, entry.rows)

    def _take_tensors(self, entry: Entry, heard: EntryContext) -> None:
        job_id = heard.source.job_id
        try:
            table = decode_batch(entry.body)
            batch = summarize(table, patterns_for(self._policy.expected, job_id))
        except (Exception, pl.exceptions.PanicException) as error:
            self._set_aside(entry, TENSORS, heard.source, failure(error))
            return
        job = self._roster.jobs[job_id]
        self._roster.jobs[job_id] = replace(job, tensor_records=job.tensor_records + entry.rows)
        self._ledger.count("records:processed", entry.rows)
        self._tally.add_tensor_totals(heard.source, heard.entry, batch.totals)
        self._detector.hear_tensors(heard, batch)
        if self._keeper:
            self._keeper.keep_tensors(heard, table)
