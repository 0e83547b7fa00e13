"""Holds records until the daemon acknowledges or refuses them, within a budget of bytes.

A piece counts against the budget from the time it is queued until its batch is answered. An eighth
of the budget is reserved for records with NaN or Inf that arrive when the rest is full. Later
records never evict earlier ones from this reserve, so the first NaN is kept.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from finitewatch.agent.client.pieces import MAX_CELLS, TARGET_BYTES, Piece, cut, make_piece
from finitewatch.protocol.limits import MAX_FRAME_BYTES
from finitewatch.protocol.messages import Reply
from finitewatch.protocol.record_types import KERNELS, RecordType

_log = logging.getLogger("finitewatch")

LINGER_SECONDS = 0.1  # how long a piece waits for others to share its batch
# A piece with NaN or Inf skips that wait, but only this often, so that a job that is full of NaN
# still sends in batches.
URGENT_EVERY_SECONDS = 1.0
_LOG_EVERY_SECONDS = 60.0
_KEPT_REFUSALS = 16


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: str
    detail: str
    records: int


@dataclass(frozen=True, slots=True)
class Stats:
    """Every record given to a client is in exactly one of the four counts."""

    acknowledged: int
    pending: int
    dropped: int
    refused: int
    refusals: tuple[Refusal, ...]  # the latest ones
    denial: str | None = None  # why the daemon rejects this client; None once it is connected


class Outbox:
    def __init__(self, budget_bytes: int, wake: Callable[[], None]) -> None:
        reserve = budget_bytes // 8
        # The key is `Piece.reserved`.
        self._capacity = {True: reserve, False: budget_bytes - reserve}
        self._used = {True: 0, False: 0}
        self._piece_bytes = min(TARGET_BYTES, budget_bytes // 4)
        self._wake = wake
        # The lock is reentrant, so that a signal handler can close the client during a `send`.
        self.changed = threading.Condition()
        self._queued: dict[int, Piece] = {}  # by serial, oldest first
        self._queued_bytes = 0
        self._unsettled: dict[int, Piece] = {}  # queued or in flight
        self._urgent: deque[Piece] = deque()
        self._serial = 0
        self._hurry_until = 0  # the pieces up to this serial do not linger
        self._hurried_at = -math.inf
        self._logged_at: dict[str, float] = {}
        self._acknowledged = self._refused = 0
        self._refusals: deque[Refusal] = deque(maxlen=_KEPT_REFUSALS)
        self.dropped = 0
        self.reported_dropped = -1  # the drops that the daemon has confirmed; -1 before any answer
        self.answered_at = -math.inf
        self.is_closed = False

    def stats(self, not_yet_queued: int) -> Stats:
        with self.changed:
            pending = not_yet_queued + sum(piece.rows for piece in self._unsettled.values())
            refusals = tuple(self._refusals)
            return Stats(self._acknowledged, pending, self.dropped, self._refused, refusals)

    @property
    def is_half_full(self) -> bool:
        return self._used[False] * 2 > self._capacity[False]

    @property
    def is_empty(self) -> bool:
        return not self._unsettled

    def put(
        self,
        table: pa.Table,
        kind: RecordType = KERNELS,
        *,
        wait: bool = False,
        force: bool = False,
    ) -> bool:
        """False if any record was dropped. `wait` waits for room; `force` exceeds the budget."""
        complete = True
        for part in cut(table, self._piece_bytes) if table.num_rows else ():
            invalid = kind.urgent_rows(part)
            # When the budget is spent, do not encode records only to drop them.
            is_full = not (wait or force or self._has_room(False, part.num_rows * 8))
            if is_full or not self._enqueue(
                make_piece(part, kind), invalid is not None, wait, force
            ):
                saved = 0 if invalid is None else self._put_in_reserve(part.filter(invalid), kind)
                if saved < part.num_rows:
                    self.drop(part.num_rows - saved)
                    complete = False
        return complete

    def drop(self, rows: int, why: str | None = None) -> None:
        with self.changed:
            self.dropped += rows
        if why is None:
            why = "the daemon is not keeping up or down"
            why = "the client is closed" if self.is_closed else why
        if rows:
            self._warn("dropped", f"finitewatch dropped {self.dropped} records so far: {why}")

    def take(self, *, urgent_only: bool) -> list[Piece]:
        """The next batch, if one is due."""
        with self.changed:
            while self._urgent and self._urgent[0].serial not in self._queued:
                self._urgent.popleft()
            if urgent_only:
                pieces = [self._urgent[0]] if self._urgent else []
            else:
                pieces = self._oldest_batch() if self._is_due() else []
            for piece in pieces:
                self._queued_bytes -= self._queued.pop(piece.serial).size
            return pieces

    def settle(self, pieces: Sequence[Piece], reply: Reply, reported_dropped: int) -> None:
        with self.changed:
            rows = sum(piece.rows for piece in pieces)
            self._release(pieces)
            self.answered_at = time.monotonic()
            self.reported_dropped = max(self.reported_dropped, reported_dropped)
            if reply.reason is None:
                self._acknowledged += rows
            else:
                self._refused += rows
                self._refusals.append(Refusal(reply.reason, str(reply.detail), rows))
            self.changed.notify_all()
        if reply.reason is not None:
            self._warn(reply.reason, f"finitewatch refused {rows} records: {reply.detail}")

    def hurry(self) -> None:
        with self.changed:
            self._hurry_until = self._serial
        self._wake()

    def wait_settled(self, timeout: float | None) -> bool:
        """Waits until the daemon has answered every piece and confirmed every drop so far."""
        with self.changed:
            serial, dropped = self._serial, self.dropped

            def settled() -> bool:
                oldest = next(iter(self._unsettled), math.inf)
                return oldest > serial and self.reported_dropped >= dropped

            self.hurry()
            self.changed.wait_for(lambda: settled() or self.is_closed, timeout)
            return settled()

    def close(self) -> None:
        """Drops the queued pieces, and every piece that comes later."""
        with self.changed:
            self.is_closed = True
            queued = list(self._queued.values())
            self._queued.clear()
            self._release(queued)
            self.dropped += sum(piece.rows for piece in queued)
            self.changed.notify_all()

    def _has_room(self, reserved: bool, size: int) -> bool:
        """An empty main queue takes a piece of any size."""
        used = self._used[reserved]
        fits = used + size <= self._capacity[reserved] or not (used or reserved)
        return fits and not self.is_closed

    def _enqueue(self, piece: Piece, has_invalid: bool, wait: bool, force: bool) -> bool:
        if len(piece.stream) > MAX_FRAME_BYTES:  # the daemon would disconnect at every resend
            return False
        with self.changed:
            while not (self._has_room(piece.reserved, piece.size) or force) or self.is_closed:
                if self.is_closed or not wait:
                    return False
                self.hurry()
                self.changed.wait()
            piece.serial = self._serial = self._serial + 1
            piece.queued_at = time.monotonic()
            self._queued[piece.serial] = self._unsettled[piece.serial] = piece
            self._used[piece.reserved] += piece.size
            self._queued_bytes += piece.size
            may_hurry = piece.queued_at - self._hurried_at >= URGENT_EVERY_SECONDS
            if piece.reserved or (has_invalid and may_hurry):
                self._hurried_at = piece.queued_at
                self._urgent.append(piece)
                self.hurry()
            elif self._queued_bytes >= self._piece_bytes:
                self._wake()
            return True

    def _put_in_reserve(self, invalid: pa.Table, kind: RecordType) -> int:
        """Queues as many leading records as fit in the reserve, and returns their number."""
        rows = invalid.num_rows
        while rows and self._has_room(True, 1024):
            piece = make_piece(invalid.slice(0, rows), kind)
            piece.reserved = True
            if self._enqueue(piece, has_invalid=True, wait=False, force=False):
                return int(rows)
            rows //= 2
        return 0

    def _is_due(self) -> bool:
        oldest = next(iter(self._queued.values()), None)
        return oldest is not None and (
            oldest.serial <= self._hurry_until
            or self._queued_bytes >= self._piece_bytes
            or time.monotonic() - oldest.queued_at >= LINGER_SECONDS
        )

    def _oldest_batch(self) -> list[Piece]:
        queued = iter(self._queued.values())
        first = next(queued)
        batch, size, cells, skipped = [first], first.size, first.cells, 0
        for piece in queued if first.join_key else ():
            if piece.join_key != first.join_key:
                skipped += 1
                if skipped > 4096:
                    break
                continue
            size, cells = size + piece.size, cells + piece.cells
            if size > TARGET_BYTES or cells > MAX_CELLS:
                break
            batch.append(piece)
        return batch

    def _release(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            del self._unsettled[piece.serial]
            self._used[piece.reserved] -= piece.size

    def _warn(self, topic: str, message: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(topic, -math.inf) >= _LOG_EVERY_SECONDS:
            self._logged_at[topic] = now
            _log.warning("%s", message)
