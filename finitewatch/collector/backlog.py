"""Queues messages in front of the journal, fairly by job, so that the stages never lag far.

The bytes that are journalled but not yet processed have a limit, which the active jobs share
equally. A job that has used its share waits here, unanswered, and its senders stop once their
windows are full. A quiet job's message therefore waits behind little, however many senders another
job has. The limit adapts so that the stages take about `_TARGET_SECONDS` to reach a new entry.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

_MESSAGE_COST_BYTES = 32 << 10  # the stages' fixed cost for a message, in bytes of batch
_QUEUE_OVERHEAD_BYTES = 1 << 10  # the memory that a queued message takes besides its frames
_MIN_LIMIT, _INITIAL_LIMIT = 1 << 20, 8 << 20
_TARGET_SECONDS = 1.0  # from the journal to the end of the stages
_OVERSHOOT = 4  # a job may pass its share by one message, but the total stops at 4 * `max_bytes`


@dataclass(frozen=True, slots=True)
class Message:
    peer: bytes
    frames: list[bytes]
    oversize: int = 0  # the size of a batch that was too large to keep, or 0

    @property
    def cost(self) -> int:
        return sum(map(len, self.frames)) + _MESSAGE_COST_BYTES

    @property
    def size(self) -> int:
        """Far less than `cost`, so that a burst of small messages fits: a resend takes seconds."""
        return sum(map(len, self.frames)) + _QUEUE_OVERHEAD_BYTES

    @property
    def identity(self) -> Hashable:
        return self.peer, *self.frames[:2]


@dataclass(slots=True)
class _JobQueue:
    messages: dict[Hashable, Message] = field(default_factory=dict)  # oldest first
    size: int = 0


class Backlog:
    def __init__(self, max_bytes: int) -> None:
        """`max_bytes` bounds both the queued bytes and the limit on unprocessed bytes."""
        self.max_bytes = max_bytes
        self.waiting_bytes = 0
        self.deferred = 0
        self._limit = float(_INITIAL_LIMIT)
        self._queues: dict[str, _JobQueue] = {}
        self._unprocessed: Counter[str] = Counter()  # cost by job
        self._taken: Counter[str] = Counter()  # cost by job since the last call of `written`
        # For each write: the journal's end, the time, and the cost by job.
        self._writes: deque[tuple[int, float, Counter[str]]] = deque()

    def offer(self, job_id: str, message: Message) -> None:
        """When full, drops the newest message of the longest queue. Its sender will resend it."""
        queue = self._queues.setdefault(job_id, _JobQueue())
        if message.identity in queue.messages:
            return
        queue.messages[message.identity] = message
        self._resize(job_id, message.size)
        while self.waiting_bytes > self.max_bytes:
            longest = max(self._queues, key=lambda key: self._queues[key].size)
            if len(self._queues) == len(self._queues[longest].messages) == 1:
                break
            self._resize(longest, -self._queues[longest].messages.popitem()[1].size)
            self.deferred += 1

    def take(self, processed: int, end: int, now: float) -> Iterator[Message]:
        """Jobs take turns. `processed` and `end` are positions of the journal."""
        self._release(processed, now)
        share = min(self._limit, self.max_bytes) / max(
            1, len(self._queues.keys() | self._unprocessed.keys())
        )
        room = _OVERSHOOT * self.max_bytes - max(end - processed, self._unprocessed.total())
        turns = deque(self._queues)
        while turns and room > 0:
            job_id = turns.popleft()
            if self._unprocessed[job_id] < share:
                queue = self._queues[job_id] = self._queues.pop(job_id)  # last in the next round
                message = queue.messages.pop(next(iter(queue.messages)))
                cost = message.cost
                self._unprocessed[job_id] += cost
                self._taken[job_id] += cost
                room -= cost
                self._resize(job_id, -message.size)
                turns += [job_id] if queue.messages else []
                yield message

    def written(self, end: int, now: float) -> None:
        """Notes that every message taken so far is in the journal, before position `end`."""
        if self._taken:
            self._writes.append((end, now, self._taken))
            self._taken = Counter()

    def _release(self, processed: int, now: float) -> None:
        lag = None
        while self._writes and self._writes[0][0] <= processed:
            _, written_at, costs = self._writes.popleft()
            lag = lag or max(now - written_at, 1e-3)
            self._unprocessed -= costs
        if lag is None:
            return
        if self._queues or lag > _TARGET_SECONDS:
            self._limit *= min(max(_TARGET_SECONDS / lag, 0.5), 2.0)
        else:  # shrink when idle, or the next burst would be let in whole
            self._limit += 0.1 * (_INITIAL_LIMIT - self._limit)
        self._limit = min(max(self._limit, _MIN_LIMIT), self.max_bytes)

    def _resize(self, job_id: str, size: int) -> None:
        self._queues[job_id].size += size
        self.waiting_bytes += size
        if not self._queues[job_id].messages:
            del self._queues[job_id]
