"""Messages that wait for their turn in the journal, so that the stages are never far behind.

Each job may have an even share of a limit in the journal and not yet processed. Beyond that its
messages wait here, unanswered, which fills its senders' windows. A quiet job's message thus has
little before it, however many senders a flooding job has. The limit follows the stages' pace.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

_MESSAGE_BYTES = 32 << 10  # what a message costs the stages, besides its size
_WAITING_BYTES = 1 << 10  # and the memory that it takes here
_LEAST_LIMIT, _FIRST_LIMIT = 1 << 20, 8 << 20
_TARGET_SECONDS = 1.0  # from the journal to the end of the stages
_OVERSHOOT = 4  # every job may add one message, however large, up to this many limits


@dataclass(frozen=True, slots=True)
class Message:
    peer: bytes
    frames: list[bytes]
    oversize: int = 0  # of a batch that was too large to keep

    @property
    def cost(self) -> int:
        return sum(map(len, self.frames)) + _MESSAGE_BYTES

    @property
    def size(self) -> int:
        """A burst of small messages must find room, since a resend comes only seconds later."""
        return sum(map(len, self.frames)) + _WAITING_BYTES

    @property
    def identity(self) -> Hashable:
        return self.peer, *self.frames[:2]


@dataclass(slots=True)
class _Line:
    messages: dict[Hashable, Message] = field(default_factory=dict)  # oldest first
    size: int = 0


class Backlog:
    def __init__(self, max_bytes: int) -> None:
        """`max_bytes` bounds both what waits here and the limit."""
        self.max_bytes = max_bytes
        self.waiting_bytes = 0
        self.turned_away = 0
        self._limit = float(_FIRST_LIMIT)
        self._lines: dict[str, _Line] = {}
        self._ahead: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        self._groups: deque[tuple[int, float, Counter[str]]] = deque()  # position, time, costs

    def offer(self, job_id: str, message: Message) -> None:
        """Without room, the job with most waiting loses its latest, which its sender resends."""
        line = self._lines.setdefault(job_id, _Line())
        if message.identity in line.messages:
            return
        line.messages[message.identity] = message
        self._change(job_id, message.size)
        while self.waiting_bytes > self.max_bytes:
            longest = max(self._lines, key=lambda key: self._lines[key].size)
            if len(self._lines) == len(self._lines[longest].messages) == 1:
                break
            self._change(longest, -self._lines[longest].messages.popitem()[1].size)
            self.turned_away += 1

    def take(self, processed: int, end: int, now: float) -> Iterator[Message]:
        """Jobs take turns. `processed` and `end` are positions of the journal."""
        self._release(processed, now)
        share = min(self._limit, self.max_bytes) / max(
            1, len(self._lines.keys() | self._ahead.keys())
        )
        room = _OVERSHOOT * self.max_bytes - max(end - processed, self._ahead.total())
        turns = deque(self._lines)
        while turns and room > 0:
            job_id = turns.popleft()
            if self._ahead[job_id] < share:
                line = self._lines[job_id] = self._lines.pop(job_id)  # to the back
                message = line.messages.pop(next(iter(line.messages)))
                cost = message.cost
                self._ahead[job_id] += cost
                self._taken[job_id] += cost
                room -= cost
                self._change(job_id, -message.size)
                turns += [job_id] if line.messages else []
                yield message

    def written(self, end: int, now: float) -> None:
        """All that has been taken lies before `end`."""
        if self._taken:
            self._groups.append((end, now, self._taken))
            self._taken = Counter()

    def _release(self, processed: int, now: float) -> None:
        longest = None
        while self._groups and self._groups[0][0] <= processed:
            _, written_at, costs = self._groups.popleft()
            longest = longest or max(now - written_at, 1e-3)
            self._ahead -= costs
        if longest is None:
            return
        if self._lines or longest > _TARGET_SECONDS:
            self._limit *= min(max(_TARGET_SECONDS / longest, 0.5), 2.0)
        else:  # so that the next flood does not find it wide open
            self._limit += 0.1 * (_FIRST_LIMIT - self._limit)
        self._limit = min(max(self._limit, _LEAST_LIMIT), self.max_bytes)

    def _change(self, job_id: str, size: int) -> None:
        self._lines[job_id].size += size
        self.waiting_bytes += size
        if not self._lines[job_id].messages:
            del self._lines[job_id]
