"""The jobs and their senders: which are running, which messages have been seen, and expiry."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from finitewatch.protocol.messages import Envelope, MessageType
from finitewatch.protocol.source import ATTEMPTS_PER_REQUEUE, Source
from finitewatch.stages.outcomes import Ending, Failure, Outcome
from finitewatch.stages.policy import SECOND_NS, Policy

# How long a sender's sequence numbers are kept, which is how long a resend is recognised. A sender
# that said goodbye is exiting. A silent one may be behind a broken link, and resend much later.
_KEEP_ENDED_NS = 3600 * SECOND_NS
_KEEP_SILENT_NS = 7 * 86_400 * SECOND_NS
_LATE_CHILD_NS = 10 * SECOND_NS  # a process may first be heard just after its launcher has ended
_MAX_NODES = 4096  # that are listed for one job


class Liveness(StrEnum):
    RUNNING = "running"
    SILENT = "silent"  # stopped without a goodbye
    ENDED = "ended"


# A member of an enum is slow to look up, and these are needed for each message.
_RUNNING, _ENDED, _GOODBYE = Liveness.RUNNING, Liveness.ENDED, MessageType.GOODBYE


@dataclass(frozen=True, slots=True)
class Slice:
    """A fixed period of a job's records. The job's window is its last two slices."""

    index: int
    first_ns: int
    last_ns: int


@dataclass(slots=True)
class Job:
    """The stages change this in place. A snapshot has a copy."""

    source: Source  # of its latest records, with missing fields filled in from earlier ones
    first_ns: int
    last_ns: int
    attempt: int = 0  # the latest
    running_senders: int = 0
    silent_senders: int = 0
    idle_since_ns: int = 0  # in uptime
    slices: tuple[Slice, ...] = ()
    records: int = 0
    tensor_records: int = 0
    dropped_records: int = 0
    refused_records: int = 0
    first_silent: tuple[str, int | None] | None = None  # the node and rank quiet for longest
    name: str | None = None
    user: str | None = None
    nodes: frozenset[str] = frozenset()
    running_launchers: int = 0
    silent_launchers: int = 0
    ending: Ending | None = None  # None if only an earlier release has heard from the job

    @property
    def state(self) -> Liveness:
        if self.running_senders:
            return Liveness.RUNNING
        return Liveness.SILENT if self.silent_senders else Liveness.ENDED

    @property
    def outcome(self) -> Outcome:
        if self.ending is None:
            return Outcome.UNKNOWN
        if self.running_senders:
            return Outcome.RUNNING
        if failure := self.failure:
            return Outcome.FAILED if failure.exit_code or failure.error else Outcome.LOST
        return Outcome.FINISHED if self.records or self.tensor_records else Outcome.NO_DATA

    @property
    def failure(self) -> Failure | None:
        """Of the latest run, as far as it has got."""
        place = self.first_silent if self.silent_senders else None
        silent = None if place is None else Failure(self.attempt, *place)
        ending = self.ending or Ending()
        return ending.failure(silent, is_launcher_silent=self.silent_launchers > 0)


@dataclass(slots=True)
class Sender:
    job_id: str
    attempt: int = 0
    node: str = ""
    rank: int | None = None
    heard_ns: int = 0  # in uptime
    state: Liveness | None = None
    floor: int = 0  # every seq below this has been seen
    seen: set[int] = field(default_factory=set)  # the seqs at or above `floor` that have been seen
    dropped: int = 0
    is_launcher: bool = False

    def is_new(self, envelope: Envelope) -> bool:
        """Marks the message as seen."""
        if envelope.seq == self.floor and not self.seen:
            self.floor += 1
            return True
        new = envelope.seq >= self.floor and envelope.seq not in self.seen
        if new:
            self.seen.add(envelope.seq)
        if envelope.floor > self.floor:
            self.floor = envelope.floor
            self.seen = {seq for seq in self.seen if seq >= self.floor}
        while self.floor in self.seen:
            self.seen.remove(self.floor)
            self.floor += 1
        return new

    def newly_dropped(self, envelope: Envelope) -> int:
        before, self.dropped = self.dropped, max(self.dropped, envelope.dropped)
        return self.dropped - before


@dataclass(slots=True)
class JobRegistry:
    jobs: dict[str, Job] = field(default_factory=dict)
    senders: dict[str, Sender] = field(default_factory=dict)

    def sender(self, envelope: Envelope, source: Source, policy: Policy) -> Sender | None:
        """Registers a new sender. Returns None if the limit is reached and all are running."""
        key = f"{len(envelope.sender)}:{envelope.sender}:{source.job_id}"
        if (sender := self.senders.get(key)) is None:
            if len(self.senders) >= policy.max_senders and not self._evict_sender():
                return None
            sender = Sender(source.job_id, source.attempt, source.node, source.rank)
            self.senders[key], sender.is_launcher = sender, source.is_launcher
        return sender

    def longest_idle_job(self) -> str | None:
        idle = [
            (job.idle_since_ns, key) for key, job in self.jobs.items() if not job.running_senders
        ]
        return min(idle)[1] if idle else None

    def note_message(
        self, sender: Sender, envelope: Envelope, source: Source, at_ns: int, uptime_ns: int
    ) -> None:
        if (job := self.jobs.get(source.job_id)) is None:
            job = self.jobs[source.job_id] = Job(source, at_ns, at_ns)
        if sender.state is None or job.ending is None or source.attempt > job.attempt:
            self._join(job, source, uptime_ns - job.idle_since_ns)
        job.last_ns, job.idle_since_ns = at_ns, uptime_ns
        # A sender that is heard after a restart is part of it, whatever its own node has counted.
        sender.heard_ns, sender.attempt = uptime_ns, job.attempt
        state = _ENDED if envelope.type is _GOODBYE else _RUNNING
        # A resent batch can arrive after the goodbye.
        if sender.state is not state and sender.state is not _ENDED:
            self._set_liveness(sender, state, uptime_ns)
            if state is _ENDED:
                self._note_goodbye(job, envelope, source, uptime_ns)

    def assign_slice(self, source: Source, at_ns: int, policy: Policy) -> tuple[int, bool]:
        """The slice for records that arrive now, and whether it has pushed an old one out."""
        job = self.jobs[source.job_id]
        index = (at_ns - job.first_ns) // int(policy.slice_seconds * SECOND_NS)
        slices = job.slices
        if slices and slices[-1].index == index:
            slices = (*slices[:-1], Slice(index, slices[-1].first_ns, at_ns))
        else:
            slices = (*slices, Slice(index, at_ns, at_ns))
        known = job.source
        lacks = (known.gpu_model and not source.gpu_model) or (
            (known.variables and not source.variables) or (known.ceilings and not source.ceilings)
        )
        if lacks and source.gpu_model in (None, known.gpu_model):
            source = replace(
                source,
                gpu_model=known.gpu_model,
                variables=source.variables or known.variables,
                ceilings=source.ceilings or known.ceilings,
            )
        job.source, job.slices = source, slices[-2:]
        return index, len(slices) > 2

    def update_liveness(self, uptime_ns: int, policy: Policy) -> list[str]:
        """Notes which senders have gone silent. Returns the jobs that are due to be forgotten."""
        recently_ns = uptime_ns - policy.silent_after_seconds * SECOND_NS
        others = [
            (key, sender)
            for key, sender in self.senders.items()
            if sender.state is not _RUNNING or sender.heard_ns < recently_ns
        ]
        for key, sender in others:
            quiet_ns = uptime_ns - sender.heard_ns
            if (
                sender.state is Liveness.SILENT
                and sender.attempt < self.jobs[sender.job_id].attempt
            ):
                self._stop_counting(sender)  # the job has started again without it
                job = self.jobs[sender.job_id]
                lost = Failure(sender.attempt, sender.node, sender.rank)
                job.ending = job.ending and job.ending.with_lost(lost)
            elif sender.state is Liveness.RUNNING:
                self._set_liveness(sender, Liveness.SILENT, uptime_ns)
            elif quiet_ns > (_KEEP_ENDED_NS if sender.state is Liveness.ENDED else _KEEP_SILENT_NS):
                self._stop_counting(sender)
                del self.senders[key]
        self._note_first_silent([each for _, each in others if each.state is Liveness.SILENT])
        oldest_ns = uptime_ns - policy.expire_after_seconds * SECOND_NS
        return [
            job_id
            for job_id, job in self.jobs.items()
            if not job.running_senders and job.idle_since_ns <= oldest_ns
        ]

    def forget(self, job_ids: set[str]) -> None:
        for job_id in job_ids:
            del self.jobs[job_id]
        for sender in self.senders.values():
            if sender.state is Liveness.SILENT and sender.job_id in job_ids:
                sender.state = None  # its seqs are kept, but it counts towards no job

    def _join(self, job: Job, source: Source, idle_ns: int) -> None:
        """A new sender may begin a new run of the job."""
        ending = job.ending or Ending()
        is_restart = source.attempt > job.attempt
        is_rerun = not (job.running_senders or source.imported) and (
            source.is_launcher or not ending.has_launcher or idle_ns > _LATE_CHILD_NS
        )
        if is_restart or is_rerun:
            failure = job.failure
            ending = Ending(job.running_launchers > 0, earlier=ending.earlier).with_earlier(failure)
            job.attempt = max(job.attempt, source.attempt)
        if is_rerun:
            job.name, job.user = source.job_name or job.name, source.user or job.user
            for sender in self._senders_of(source.job_id) if job.silent_senders else ():
                self._stop_counting(sender)
        job.ending = replace(ending, has_launcher=ending.has_launcher or source.is_launcher)
        job.name, job.user = job.name or source.job_name, job.user or source.user
        if source.node not in job.nodes and len(job.nodes) < _MAX_NODES:
            job.nodes |= {source.node}

    def _note_goodbye(self, job: Job, envelope: Envelope, source: Source, uptime_ns: int) -> None:
        # A process of an earlier requeue may say goodbye after the next one has begun.
        if source.attempt // ATTEMPTS_PER_REQUEUE == job.attempt // ATTEMPTS_PER_REQUEUE:
            job.ending = job.ending and job.ending.with_goodbye(envelope, source, job.attempt)
        if source.is_launcher and job.running_senders and not job.running_launchers:
            # These were killed. One that is alive after all runs again with its next message.
            senders = self._senders_of(source.job_id)
            for sender in senders:
                if sender.state is _RUNNING:
                    self._set_liveness(sender, Liveness.SILENT, uptime_ns)
            self._note_first_silent([each for each in senders if each.state is Liveness.SILENT])

    def _senders_of(self, job_id: str) -> list[Sender]:
        return [sender for sender in self.senders.values() if sender.job_id == job_id]

    def _note_first_silent(self, silent: list[Sender]) -> None:
        silent.sort(key=lambda sender: (sender.heard_ns, sender.rank or 0), reverse=True)
        for job_id, first in {sender.job_id: sender for sender in silent}.items():
            self.jobs[job_id].first_silent = first.node, first.rank

    def _set_liveness(self, sender: Sender, state: Liveness, uptime_ns: int) -> None:
        before, sender.state = sender.state, state
        job = self.jobs[sender.job_id]

        def change(counted: Liveness) -> int:
            return (state is counted) - (before is counted)

        job.running_senders += change(Liveness.RUNNING)
        job.silent_senders += change(Liveness.SILENT)
        if sender.is_launcher:
            job.running_launchers += change(Liveness.RUNNING)
            job.silent_launchers += change(Liveness.SILENT)
        job.idle_since_ns = uptime_ns

    def _evict_sender(self) -> bool:
        for key, sender in self.senders.items():
            if sender.state is not Liveness.RUNNING:
                self._stop_counting(sender)
                del self.senders[key]
                return True
        return False

    def _stop_counting(self, sender: Sender) -> None:
        if sender.state is Liveness.SILENT:
            sender.state = None
            job = self.jobs[sender.job_id]
            job.silent_senders -= 1
            job.silent_launchers -= sender.is_launcher
