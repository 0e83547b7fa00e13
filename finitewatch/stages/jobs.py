"""The jobs and their senders: which are running, which messages have been seen, and expiry."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from finitewatch.protocol.messages import Envelope, MessageType
from finitewatch.protocol.source import Source
from finitewatch.stages.policy import SECOND_NS, Policy

# How long a sender's sequence numbers are kept, which is how long a resend is recognised. A sender
# that said goodbye is exiting. A silent one may be behind a broken link, and resend much later.
_KEEP_ENDED_NS = 3600 * SECOND_NS
_KEEP_SILENT_NS = 7 * 86_400 * SECOND_NS


class Liveness(StrEnum):
    RUNNING = "running"
    SILENT = "silent"  # stopped without a goodbye
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Slice:
    """A fixed period of a job's records. The job's window is its last two slices."""

    index: int
    first_ns: int
    last_ns: int


@dataclass(frozen=True, slots=True)
class Job:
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

    @property
    def state(self) -> Liveness:
        if self.running_senders:
            return Liveness.RUNNING
        return Liveness.SILENT if self.silent_senders else Liveness.ENDED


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

    def is_new(self, envelope: Envelope) -> bool:
        """Marks the message as seen."""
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
        if key not in self.senders:
            if len(self.senders) >= policy.max_senders and not self._evict_sender():
                return None
            self.senders[key] = Sender(source.job_id, source.attempt, source.node, source.rank)
        return self.senders[key]

    def longest_idle_job(self) -> str | None:
        idle = [
            (job.idle_since_ns, key) for key, job in self.jobs.items() if not job.running_senders
        ]
        return min(idle)[1] if idle else None

    def note_message(
        self, sender: Sender, envelope: Envelope, source: Source, at_ns: int, uptime_ns: int
    ) -> None:
        job = self.jobs.get(source.job_id) or Job(source, at_ns, at_ns)
        attempt = max(job.attempt, source.attempt)
        self.jobs[source.job_id] = replace(
            job, last_ns=at_ns, attempt=attempt, idle_since_ns=uptime_ns
        )
        # A sender that is heard after a restart is part of it, whatever its own node has counted.
        sender.heard_ns, sender.attempt = uptime_ns, attempt
        if sender.state is not Liveness.ENDED:  # a resent batch can arrive after the goodbye
            ended = envelope.type is MessageType.GOODBYE
            self._set_liveness(sender, Liveness.ENDED if ended else Liveness.RUNNING, uptime_ns)

    def assign_slice(self, source: Source, at_ns: int, policy: Policy) -> tuple[int, bool]:
        """The slice for records that arrive now, and whether it has pushed an old one out."""
        job = self.jobs[source.job_id]
        index = (at_ns - job.first_ns) // int(policy.slice_seconds * SECOND_NS)
        slices = job.slices
        if slices and slices[-1].index == index:
            slices = (*slices[:-1], replace(slices[-1], last_ns=at_ns))
        else:
            slices = (*slices, Slice(index, at_ns, at_ns))
        known = job.source
        if source != known and source.gpu_model in (None, known.gpu_model):
            source = replace(
                source,
                gpu_model=known.gpu_model,
                variables=source.variables or known.variables,
                ceilings=source.ceilings or known.ceilings,
            )
        self.jobs[source.job_id] = replace(job, source=source, slices=slices[-2:])
        return index, len(slices) > 2

    def update_liveness(self, uptime_ns: int, policy: Policy) -> list[str]:
        """Notes which senders have gone silent. Returns the jobs that are due to be forgotten."""
        for key, sender in list(self.senders.items()):
            quiet_ns = uptime_ns - sender.heard_ns
            if (
                sender.state is Liveness.SILENT
                and sender.attempt < self.jobs[sender.job_id].attempt
            ):
                self._stop_counting(sender)  # the job has started again without it
            elif sender.state is Liveness.RUNNING:
                if quiet_ns > policy.silent_after_seconds * SECOND_NS:
                    self._set_liveness(sender, Liveness.SILENT, uptime_ns)
            elif quiet_ns > (_KEEP_ENDED_NS if sender.state is Liveness.ENDED else _KEEP_SILENT_NS):
                self._stop_counting(sender)
                del self.senders[key]
        self._note_first_silent()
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

    def _note_first_silent(self) -> None:
        silent = [sender for sender in self.senders.values() if sender.state is Liveness.SILENT]
        silent.sort(key=lambda sender: (sender.heard_ns, sender.rank or 0), reverse=True)
        for job_id, first in {sender.job_id: sender for sender in silent}.items():
            if self.jobs[job_id].first_silent != (place := (first.node, first.rank)):
                self.jobs[job_id] = replace(self.jobs[job_id], first_silent=place)

    def _set_liveness(self, sender: Sender, state: Liveness, uptime_ns: int) -> None:
        before, sender.state = sender.state, state
        if before is state:
            return
        job = self.jobs[sender.job_id]

        def change(counted: Liveness) -> int:
            return (state is counted) - (before is counted)

        self.jobs[sender.job_id] = replace(
            job,
            running_senders=job.running_senders + change(Liveness.RUNNING),
            silent_senders=job.silent_senders + change(Liveness.SILENT),
            idle_since_ns=uptime_ns,
        )

    def _evict_sender(self) -> bool:
        for key, sender in self.senders.items():
            if sender.state is not Liveness.RUNNING:
                self._stop_counting(sender)
                del self.senders[key]
                return True
        return False

    def _stop_counting(self, sender: Sender) -> None:
        if sender.state is Liveness.SILENT:
            job, sender.state = self.jobs[sender.job_id], None
            self.jobs[sender.job_id] = replace(job, silent_senders=job.silent_senders - 1)
