"""Applies the incident rules to journal entries in their order, whatever the size of a pass."""

from collections.abc import Callable, Mapping
from functools import partial

from finitewatch.stages.incidents.bursts import take_sightings
from finitewatch.stages.incidents.divergence import take_goodbye, take_steps
from finitewatch.stages.incidents.evidence import Evidence
from finitewatch.stages.incidents.invalid_rates import InvalidRates
from finitewatch.stages.incidents.report import Findings, findings_of
from finitewatch.stages.incidents.state import EntryContext, IncidentState
from finitewatch.stages.incidents.thresholds import Thresholds
from finitewatch.stages.jobs import Job
from finitewatch.stages.kernels.evidence import KernelEvidence
from finitewatch.stages.kernels.notices import Notice

_MAX_BLIND_SPOTS = 16
_MAX_OBSERVED_HEADROOMS = 256


class Detector:
    def __init__(self, watches: dict[str, IncidentState], thresholds: Thresholds) -> None:
        self._watches = watches
        self._thresholds = thresholds
        self._waiting: list[
            tuple[EntryContext, Callable[[IncidentState, EntryContext], None] | None]
        ] = []
        self._findings: dict[str, tuple[bool, Findings]] = {}
        self.kernel_batches: dict[int, KernelEvidence] = {}  # filled by each pass over the stages

    def hear(self, heard: EntryContext) -> None:
        self._waiting.append((heard, None))

    def hear_kernels(self, heard: EntryContext, group: str, records: int) -> None:
        self._waiting.append((heard, partial(self._take_kernels, group=group, records=records)))

    def hear_tensors(self, heard: EntryContext, batch: Evidence) -> None:
        self._waiting.append((heard, partial(self._take_tensors, batch=batch)))

    def hear_goodbye(self, heard: EntryContext, exit_code: int | None) -> None:
        rule = partial(take_goodbye, exit_code=exit_code, thresholds=self._thresholds)
        self._waiting.append((heard, rule))

    def settle(self) -> list[Notice]:
        """Comes after a pass over all kernel batches heard so far."""
        known: dict[str, set[tuple[str, bool]]] = {}
        failures: dict[str, Notice] = {}
        waiting, self._waiting = self._waiting, []
        for heard, rule in waiting:
            job_id = heard.source.job_id
            watch = self._watches.get(job_id) or self._watches.setdefault(job_id, IncidentState())
            if job_id not in known:
                known[job_id] = _severities(watch)
            watch.forgotten_at, watch.heard_at = None, heard.seconds
            if heard.sender in watch.ranks:
                watch.ranks[heard.sender].heard_at = heard.seconds
            try:
                if rule is not None:
                    rule(watch, heard)
            except (
                Exception
            ) as error:  # the entry is in the journal, and would be replayed for ever
                text = f"the incident rules could not handle a batch: {error!r:.500}"
                failures[job_id] = Notice(job_id, "", "set_aside", text)
        self.kernel_batches.clear()
        notices = list(failures.values())
        for job_id, before in known.items():
            self._findings.pop(job_id, None)
            watch = self._watches[job_id]
            if news := {incident_id for incident_id, _ in _severities(watch) - before}:
                for each in findings_of(watch, True, self._thresholds).incidents:
                    if each["incident_id"] in news:
                        text = (
                            f"{each['severity']} incident {each['incident_id']}: {each['summary']}"
                        )
                        notices.append(Notice(job_id, "", "incident", text))
        return notices

    def forget(self, job_ids: set[str], seconds: float, most_kept: int) -> None:
        """An incident outlives its job."""
        for job_id in sorted(job_ids):
            self._findings.pop(job_id, None)
            watch = self._watches.pop(job_id, None)
            if watch is not None and watch.incidents:
                # Its ranks stay: a job that was only silent may go on with the same fault.
                watch.forgotten_at, watch.skipped_steps, watch.meter = seconds, 0, InvalidRates()
                self._watches[job_id] = watch
        kept = [key for key, watch in self._watches.items() if watch.forgotten_at is not None]
        self._drop(kept[: max(0, len(kept) - most_kept)])

    def expired(self, seconds: float) -> list[str]:
        oldest = seconds - self._thresholds.keep_seconds
        return [
            job_id
            for job_id, watch in self._watches.items()
            if watch.forgotten_at is not None and watch.forgotten_at <= oldest
        ]

    def expire(self, seconds: float) -> None:
        self._drop(self.expired(seconds))

    def findings(self, jobs: Mapping[str, Job]) -> dict[str, Findings]:
        found = {}
        for job_id, watch in self._watches.items():
            if watch.incidents or watch.ranks or watch.observed_headroom or watch.blind_spots:
                is_running = job_id in jobs and jobs[job_id].running_senders > 0
                cached = self._findings.get(job_id)
                if cached is None or cached[0] != is_running:
                    cached = is_running, findings_of(watch, is_running, self._thresholds)
                    self._findings[job_id] = cached
                found[job_id] = cached[1]
        return found

    def _drop(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            del self._watches[job_id]
            self._findings.pop(job_id, None)

    def _take_kernels(
        self, watch: IncidentState, heard: EntryContext, group: str, records: int
    ) -> None:
        batch = self.kernel_batches.get(heard.entry) or KernelEvidence()
        sightings = list(batch.sightings.values())
        take_sightings(
            watch, heard, {group: records}, sightings, batch.invalid_records, self._thresholds
        )

    def _take_tensors(self, watch: IncidentState, heard: EntryContext, batch: Evidence) -> None:
        take_steps(watch, heard, batch, self._thresholds)
        invalid = sum(sighting.records for sighting in batch.sightings)
        take_sightings(watch, heard, batch.groups, batch.sightings, invalid, self._thresholds)
        notes = dict.fromkeys([*watch.blind_spots, *batch.blind_spots])
        watch.blind_spots = list(notes)[:_MAX_BLIND_SPOTS]
        for name, site in batch.observed_headroom.items():
            watch.observed_headroom.pop(name, None)
            watch.observed_headroom[name] = site
            if len(watch.observed_headroom) > _MAX_OBSERVED_HEADROOMS:
                del watch.observed_headroom[next(iter(watch.observed_headroom))]


def _severities(watch: IncidentState) -> set[tuple[str, bool]]:
    return {(incident.incident_id, incident.is_critical) for incident in watch.incidents}
