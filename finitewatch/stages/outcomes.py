"""How a job has ended, from its senders' goodbyes and silences.

A launcher's exit code counts before those of the processes that it started, because it may start
them again or expect some to fail. A job's id can be used again, so all this is of its latest run.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from finitewatch.protocol.exit_codes import LOST_PEER, STOPPED, is_crash
from finitewatch.protocol.messages import Envelope
from finitewatch.protocol.source import Source

_KEPT_FAILURES = 8


class Outcome(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    LOST = "lost"  # stopped without a goodbye
    NO_DATA = "no_data"  # finished, but sent no record
    UNKNOWN = "unknown"  # last heard by a release that kept no outcomes


@dataclass(frozen=True, slots=True)
class Failure:
    """Where a run first went wrong. With neither an exit code nor an error, it was lost."""

    attempt: int
    node: str
    rank: int | None
    gpu_uuid: str | None = None
    exit_code: int | None = None
    error: str | None = None

    @property
    def is_own(self) -> bool:
        """Whether it began in this process, and does not follow from another's failure."""
        return self.error != LOST_PEER if self.error else is_crash(self.exit_code)


@dataclass(frozen=True, slots=True)
class Ending:
    has_launcher: bool = False
    launcher_code: int | None = None  # the first that was not 0, or else 0
    first_failure: Failure | None = None  # among the goodbyes
    earlier: tuple[Failure, ...] = ()  # of the runs before this one, oldest first

    def with_goodbye(self, envelope: Envelope, source: Source, attempt: int) -> "Ending":
        code, failure = self.launcher_code, self.first_failure
        if source.is_launcher and not code:
            code = envelope.exit_code
        if envelope.exit_code or envelope.error:
            place = attempt, source.node, source.rank, source.gpu_uuid
            new = Failure(*place, envelope.exit_code, envelope.error)
            if failure is None or (failure.error == LOST_PEER and new.is_own):
                failure = new
        elif source.is_launcher and code == 0 and failure and failure.node == source.node:
            failure = None  # the launcher has expected it
        return replace(self, launcher_code=code, first_failure=failure)

    def with_earlier(self, failure: Failure | None) -> "Ending":
        if failure is None:
            return self
        return replace(self, earlier=(*self.earlier, failure)[-_KEPT_FAILURES:])

    def with_lost(self, lost: Failure) -> "Ending":
        """Adds a process of an earlier attempt, whose silence is noticed only after the restart."""
        known = next((each for each in self.earlier if each.attempt == lost.attempt), None)
        if known and (known.error or known.exit_code is None):
            return self
        others = tuple(each for each in self.earlier if each is not known)
        return replace(self, earlier=others).with_earlier(lost)

    def failure(self, silent: Failure | None, *, is_launcher_silent: bool) -> Failure | None:
        """`silent` is the process that has been quiet for longest.

        When one rank is killed, its launcher stops the others, and when a node dies the others
        time out. In both cases the goodbyes come from the wrong place.
        """
        first = self.first_failure
        if self.launcher_code == 0 and not is_launcher_silent:
            return None
        if first is None:
            return silent
        if self.launcher_code in STOPPED and not first.is_own:
            # A scheduler also stops a job because it has lost a node.
            stopped = replace(first, exit_code=self.launcher_code, error=None)
            return silent if is_launcher_silent else stopped
        if silent is None or (first.error and first.is_own and not is_launcher_silent):
            return first
        return replace(silent, exit_code=self.launcher_code or first.exit_code or 1)
