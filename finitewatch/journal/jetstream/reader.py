"""A worker's end of one partition's journal. A position is the sequence of the last message read.

Only the commit records a partition's progress. The JetStream consumer is therefore disposable, and
is replaced whenever it seems to have failed or to have skipped a message.
"""

import logging
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamInfo

from finitewatch.journal.entry import Entry, EntryKind
from finitewatch.journal.jetstream.link import FAILURES, LeaseLostError, Link, LinkError
from finitewatch.journal.jetstream.parts import Assembler
from finitewatch.journal.jetstream.removal import remove_before
from finitewatch.storage import free_and_total_bytes

_log = logging.getLogger(__name__)

_FETCH_BYTES, _FETCH_MESSAGES = 32 << 20, 256
_MAX_PULL_BYTES = 256 << 20  # if every message turns out to be as large as NATS allows
_FETCH_SECONDS = 0.2
_POLL_SECONDS = 1.0
_STALL_SECONDS = 5.0
_ROUNDING_SECONDS = 0.001
_IDLE_CONSUMER_SECONDS = 60


def pull_count(max_payload: int, mean_bytes: int) -> int:
    """The client drops messages beyond its limit on pending bytes, and a pull names no size."""
    usual = max(_FETCH_BYTES // max_payload, _FETCH_BYTES // 8 // mean_bytes)
    return max(1, min(_FETCH_MESSAGES, usual, _MAX_PULL_BYTES // max_payload))


class StreamReader:
    torn_bytes = 0

    def __init__(self, link: Link, stream: str, folder: Path) -> None:
        self._link, self._stream, self._folder = link, stream, folder
        info = link.call(link.jetstream.stream_info(stream))
        self.stream_id = info.config.description or ""
        self.fault: str | None = None
        self.first = max(1, info.state.first_seq)  # the oldest sequence at start-up
        # Start at the oldest message: an entry after the commit may have parts before it.
        self._last_read, self._committed = self.first - 1, 0
        self._update_from(info)
        self._assembler = Assembler()
        self._ready: deque[tuple[int, Entry]] = deque()
        self._consumer: tuple[str, JetStreamContext.PullSubscription] | None = None
        self._delivered = 0
        self._polled_at = self._progress_at = time.monotonic()

    @property
    def free_bytes(self) -> int:
        return free_and_total_bytes(self._folder)[0]

    def latest(self) -> int | None:
        try:
            return self._link.call(self._link.jetstream.stream_info(self._stream)).state.last_seq
        except LinkError:
            return None

    def has_lost(self, position: int, at_ns: int) -> bool:
        """Whether the stream has lost the message that was committed at `position` and `at_ns`.

        The stream is then either shorter, or has grown again and has a newer message there.
        """
        if not (at_ns and self.first <= position <= self.end):
            return position > self.end
        stored = self._link.call(self._link.jetstream.get_msg(self._stream, position)).time
        return stored is not None and stored.timestamp() - at_ns / 1e9 > _ROUNDING_SECONDS

    def bytes_between(self, start: int, end: int) -> int:
        """An estimate, from the mean size of a message."""
        return (end - start) * self._mean_bytes

    def wait_past(self, position: int, timeout_seconds: float) -> None:
        if not (self._ready or self._fetch(position, timeout_seconds)) and self.fault:
            time.sleep(timeout_seconds)

    def read(
        self, position: int, max_bytes: int, until: int | None = None
    ) -> tuple[list[Entry], int]:
        entries: list[Entry] = []
        size, end = 0, min(self.end, until or self.end)
        while size < max_bytes and position < end:
            if not self._ready:
                if self._fetch(position, _FETCH_SECONDS):
                    continue
                break
            sequence, entry = self._ready[0]
            if sequence > position + 1:
                _log.error(
                    "%s lacks its messages %d to %d", self._stream, position + 1, sequence - 1
                )
                sequence, entry = sequence - 1, Entry(EntryKind.DAMAGED, 0)
            else:
                self._ready.popleft()
            entries.append(entry)
            position, size = sequence, size + len(entry.body) + 1024
        return entries, position

    def release(self, committed: int) -> None:
        """Each poll retries the purge, since a full stream gets no ticks and so no commits."""
        self._committed = committed
        self._purge()

    def close(self) -> None:
        with suppress(LinkError):
            self._link.call(self._drop_consumer())

    def _purge(self) -> None:
        if self._last_read < self._committed:  # the parts that are needed are not known yet
            return
        # Keep the last message, so that the stream's sequence never depends on metadata alone.
        keep = min(self._assembler.first_needed(self._committed), self._committed)
        with suppress(LinkError):
            self._link.call(remove_before(self._link, self._info, keep))

    def _update_from(self, info: StreamInfo) -> None:
        self._info, state = info, info.state
        self.size_bytes: int = state.bytes
        self._mean_bytes = max(1, state.bytes // max(1, state.messages))
        self.end: int = max(self._last_read, state.last_seq)

    def _fetch(self, position: int, seconds: float) -> bool:
        """Returns whether any message came. Those up to `position` only feed the assembler."""
        try:
            self._poll_stream_info()
            messages = self._link.call(self._pull(seconds))
        except LinkError as error:
            fault, self.fault = self.fault, f"cannot read the stream {self._stream}: {error}"
            if fault is None:
                _log.error("%s", self.fault)
            self.close()
            return False
        self.fault = None
        for message in messages:
            metadata, self._progress_at = message.metadata, time.monotonic()
            if metadata.sequence.consumer != self._delivered + 1:  # a message was lost in transit
                self.close()
                break
            self._delivered, sequence = metadata.sequence.consumer, metadata.sequence.stream
            if sequence <= self._last_read:  # a lagging replica before NATS 2.11 resends these
                continue
            at_ns = round(metadata.timestamp.timestamp() * 1e6) * 1000
            entry = self._assembler.take(sequence, at_ns, message.data, self._progress_at)
            self._last_read, self.end = sequence, max(self.end, sequence + metadata.num_pending)
            if sequence > position:
                self._ready.append((sequence, entry))
        return bool(messages)

    def _poll_stream_info(self) -> None:
        now = time.monotonic()
        if now - self._polled_at < _POLL_SECONDS:
            return
        info = self._link.call(self._link.jetstream.stream_info(self._stream))
        if (info.config.description or "") != self.stream_id:
            raise LeaseLostError(f"the stream {self._stream} has been replaced")
        self._update_from(info)
        self._assembler.abandon(self._last_read, info.state.last_seq, now)
        self._purge()
        if self._last_read >= self.end or now - self._polled_at > _STALL_SECONDS:
            self._progress_at = now
        elif now - self._progress_at > _STALL_SECONDS:
            self.close()
        self._polled_at = now

    async def _pull(self, seconds: float) -> list[Msg]:
        jetstream = self._link.jetstream
        if self._consumer is None:
            config = ConsumerConfig(
                deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
                opt_start_seq=self._last_read + 1,
                ack_policy=AckPolicy.NONE,
                inactive_threshold=_IDLE_CONSUMER_SECONDS,
                num_replicas=1,
                mem_storage=True,
            )
            name = (await jetstream.add_consumer(self._stream, config)).name
            # The messages of a pull that has timed out can arrive together with the next one's.
            pulled = jetstream.pull_subscribe_bind(
                name, self._stream, pending_bytes_limit=3 * _MAX_PULL_BYTES
            )
            self._consumer = name, await pulled
            self._delivered, self._progress_at = 0, time.monotonic()
        count = pull_count(self._link.client.max_payload, self._mean_bytes)
        try:
            return await self._consumer[1].fetch(count, seconds)
        except TimeoutError:
            return []

    async def _drop_consumer(self) -> None:
        if self._consumer is not None:
            (name, subscription), self._consumer = self._consumer, None
            with suppress(*FAILURES):
                await subscription.unsubscribe()
            await self._link.jetstream.delete_consumer(self._stream, name)
