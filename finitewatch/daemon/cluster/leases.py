"""Records which worker holds each partition, in JetStream's key-value store.

A worker's lease is a key that expires unless it is renewed. A partition's claim is a key that names
its holder and its manifest, and changes only by compare-and-swap. Once another worker has taken a
partition, the old holder's next commit fails, however long that holder was paused. Safety therefore
depends on no clock. Leases only decide when a partition may be taken.
"""

import asyncio
import json
import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from nats.js.errors import KeyNotFoundError

from finitewatch.journal.jetstream.layout import Buckets, Layout, swap_value
from finitewatch.journal.jetstream.link import LeaseLostError, Link, LinkError


@dataclass(frozen=True, slots=True)
class Claim:
    """All fields but `revision` are stored as JSON, so their names must not change."""

    holder: str | None = None
    manifest: str | None = None  # the file name of the latest commit's manifest
    number: int = 0  # counts the partition's commits
    stream_id: str | None = None  # the stream to which the manifest's position refers
    revision: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class ClusterView:
    workers: list[str]  # the workers that have a lease, sorted
    claims: list[Claim]  # by partition

    def share_of(self, worker: str) -> int:
        even_share, rest = divmod(len(self.claims), len(self.workers))
        return even_share + (self.workers.index(worker) < rest)


class Leases:
    def __init__(self, link: Link, layout: Layout, buckets: Buckets) -> None:
        self._link, self._layout, self._buckets = link, layout, buckets
        self.seconds = buckets.lease_seconds
        host = re.sub(r"[^A-Za-z0-9-]", "_", socket.gethostname())[:60]
        self.worker = f"{host}_{os.getpid()}_{uuid.uuid4().hex[:8]}"

    def renew(self) -> None:
        self._link.call(self._buckets.workers.put(self.worker, b""))

    def leave(self) -> None:
        stream, subject = f"KV_{self._layout.workers_bucket}", self._subject(self.worker)
        with suppress(LinkError):  # deleting the key would leave a marker until it expired
            self._link.call(self._link.jetstream.purge_stream(stream, subject=subject))

    def view(self) -> ClusterView:
        """Reads claims before leases, or a worker that joined in between would look dead."""

        async def read() -> ClusterView:
            claims = await asyncio.gather(*map(self._claim, range(self._layout.partitions)))
            stream = f"KV_{self._layout.workers_bucket}"
            info = await self._link.jetstream.stream_info(stream, self._subject("*"))
            workers = sorted(key.rpartition(".")[2] for key in info.state.subjects or ())
            return ClusterView(workers, claims)

        return self._link.call(read())

    def claim(self, partition: int) -> Claim:
        return self._link.call(self._claim(partition))

    def swap(self, partition: int, old: Claim, new: Claim) -> Claim:
        """A reply can be lost, so this retries until the outcome is known or a lease is over."""
        value = asdict(new)
        del value["revision"]
        key, content = f"partition.{partition}", json.dumps(value)
        deadline = time.monotonic() + self.seconds
        while True:
            cause = "another swap is under way"
            try:
                swapping = swap_value(self._link, self._layout, key, old.revision, content)
                if revision := self._link.call(swapping):
                    return replace(new, revision=revision)
                if (found := self.claim(partition)).revision != old.revision:
                    if found == new:
                        return found
                    raise LeaseLostError(f"{found.holder or 'nobody'} holds it")
            except LinkError as error:
                cause = str(error)
            if time.monotonic() > deadline:
                raise LeaseLostError(f"NATS does not say who holds it: {cause}")
            time.sleep(0.2)

    def _subject(self, key: str) -> str:
        return f"$KV.{self._layout.workers_bucket}.{key}"

    async def _claim(self, partition: int) -> Claim:
        try:
            entry = await self._buckets.partitions.get(f"partition.{partition}")
        except KeyNotFoundError:
            return Claim()
        return Claim(**json.loads(entry.value or b"{}"), revision=entry.revision or 0)


class Ownership:
    """One worker's ownership of one partition. A lost ownership is never regained."""

    def __init__(self, leases: Leases, partition: int, found: Claim) -> None:
        self._leases, self.partition, self.claim = leases, partition, found
        self._lock = threading.Lock()
        self.lost_reason: str | None = None
        self.swap(replace(found, holder=leases.worker))

    def swap(self, new: Claim) -> None:
        with self._lock:
            if self.lost_reason is not None:
                raise LeaseLostError(self.lost_reason)
            try:
                self.claim = self._leases.swap(self.partition, self.claim, new)
            except LeaseLostError as error:
                self.lost_reason = str(error)
                raise

    def check_against(self, seen: Claim) -> None:
        if seen.revision > self.claim.revision and seen.holder != self._leases.worker:
            self.lost_reason = f"{seen.holder or 'nobody'} holds it"

    def give_up(self) -> None:
        with suppress(LeaseLostError):
            self.swap(replace(self.claim, holder=None))
        self.lost_reason = self.lost_reason or "it has been handed over"
