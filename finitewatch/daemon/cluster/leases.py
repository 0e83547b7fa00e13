"""Who holds each partition, in JetStream's key-value store.

A worker's lease is a key that expires unless it is renewed. A partition's key names its holder and
its manifest, and changes only by compare-and-swap. So once another has taken a partition, the old
holder's next commit fails, however long it was paused. Safety rests on that alone, and on no
clock. Leases only say when a partition may be taken.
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
    holder: str | None = None
    manifest: str | None = None  # a file's name
    number: int = 0  # of the commit
    stream_id: str | None = None  # of the stream that the manifest's position is in
    revision: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class View:
    workers: list[str]  # those with a lease, in order
    claims: list[Claim]  # by partition

    def share_of(self, worker: str) -> int:
        each, rest = divmod(len(self.claims), len(self.workers))
        return each + (self.workers.index(worker) < rest)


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

    def view(self) -> View:
        """Claims first: whoever holds one of them had its lease before the leases are listed."""

        async def look() -> View:
            claims = await asyncio.gather(*map(self._claim, range(self._layout.partitions)))
            stream = f"KV_{self._layout.workers_bucket}"
            info = await self._link.jetstream.stream_info(stream, self._subject("*"))
            return View(sorted(key.rpartition(".")[2] for key in info.state.subjects or ()), claims)

        return self._link.call(look())

    def claim(self, partition: int) -> Claim:
        return self._link.call(self._claim(partition))

    def swap(self, partition: int, old: Claim, new: Claim) -> Claim:
        """An answer can be lost, so it asks until it knows, or until a lease would have ended."""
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


class Hold:
    """One worker's hold on one partition. Once it is lost, it stays lost."""

    def __init__(self, leases: Leases, partition: int, found: Claim) -> None:
        self._leases, self.partition, self.claim = leases, partition, found
        self._lock = threading.Lock()
        self.loss: str | None = None
        self.swap(replace(found, holder=leases.worker))

    def swap(self, new: Claim) -> None:
        with self._lock:
            if self.loss is not None:
                raise LeaseLostError(self.loss)
            try:
                self.claim = self._leases.swap(self.partition, self.claim, new)
            except LeaseLostError as error:
                self.loss = str(error)
                raise

    def compare(self, seen: Claim) -> None:
        if seen.revision > self.claim.revision and seen.holder != self._leases.worker:
            self.loss = f"{seen.holder or 'nobody'} holds it"

    def give_up(self) -> None:
        with suppress(LeaseLostError):
            self.swap(replace(self.claim, holder=None))
        self.loss = self.loss or "it has been handed over"
