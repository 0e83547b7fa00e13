"""What a cluster keeps in JetStream, at format version 1. The first process creates it.

stream NAME-journal-<n>    a partition's entries, on the subject NAME.journal.<n>; see parts.py
bucket NAME-partitions     `layout`, `folder`, and for each partition its holder and manifest
bucket NAME-workers        a key for each worker, which expires unless it is renewed
subject NAME.ask.<worker>  requests between workers; see daemon/cluster/calls.py
"""

import asyncio
import json
import logging
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from nats.js import JetStreamContext
from nats.js.api import DiscardPolicy, Header, StorageType, StreamConfig
from nats.js.errors import (
    APIError,
    BucketNotFoundError,
    KeyNotFoundError,
    NotFoundError,
)
from nats.js.kv import KeyValue

from finitewatch.journal.jetstream.link import Link, LinkError
from finitewatch.journal.partitioning import partition_of
from finitewatch.storage import StoreError

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ELECTION_SECONDS = 30  # a cluster that has just started has no leaders yet
_BUCKET_BYTES = 8 << 20
_WRONG_REVISION = (10071, 10164)  # JetStream's error codes


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    partitions: int

    def partition_of(self, job_id: str) -> int:
        return partition_of(job_id, self.partitions)

    def stream(self, partition: int) -> str:
        return f"{self.name}-journal-{partition}"

    def subject(self, partition: int) -> str:
        return f"{self.name}.journal.{partition}"

    def inbox(self, worker: str) -> str:
        return f"{self.name}.ask.{worker}"

    @property
    def partitions_bucket(self) -> str:
        return f"{self.name}-partitions"

    @property
    def workers_bucket(self) -> str:
        return f"{self.name}-workers"


@dataclass(frozen=True, slots=True)
class Buckets:
    partitions: KeyValue
    workers: KeyValue
    lease_seconds: float  # the cluster's value, which may differ from this process's config


def set_up(
    link: Link, layout: Layout, *, replicas: int, lease_seconds: float, stream_bytes: int
) -> Buckets:
    async def attempt() -> Buckets:
        jetstream = link.jetstream
        partitions = await _ensure_bucket(jetstream, layout.partitions_bucket, replicas, None)
        expected = json.dumps({"format_version": FORMAT_VERSION, "partitions": layout.partitions})
        stored = await set_if_absent(link, layout, partitions, "layout", expected)
        _check_stored_layout(layout, json.loads(stored))
        workers = await _ensure_bucket(jetstream, layout.workers_bucket, replicas, lease_seconds)
        for partition in range(layout.partitions):
            await _ensure_stream(jetstream, layout, partition, replicas, stream_bytes)
        return Buckets(partitions, workers, (await workers.status()).ttl or lease_seconds)

    if replicas > 1 and link.has_old_server:
        _log.warning("NATS before 2.9.21 is only fit for a trial; see docs/reference/cluster.md")
    deadline = time.monotonic() + _ELECTION_SECONDS
    while True:
        try:
            return link.call(attempt(), _ELECTION_SECONDS)
        except LinkError as error:  # another process may be creating the same streams
            if time.monotonic() > deadline:
                raise LinkError(
                    f"cannot set up {layout.name!r} in JetStream: {error}. It needs JetStream on "
                    f"{replicas} servers, with {stream_bytes * layout.partitions} bytes on each."
                ) from None
            link.call(asyncio.sleep(0.5))


async def swap_value(link: Link, layout: Layout, key: str, revision: int, value: str) -> int | None:
    """Compare-and-swap. Returns the key's new revision, or None if it was not at `revision`."""
    headers: dict[str, str] = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(revision)}
    if link.has_old_server:
        # These servers check the revision before they replicate, so concurrent swaps all pass.
        # They drop duplicate ids afterwards, so one id per revision lets only the first succeed.
        headers[Header.MSG_ID.value] = f"{key}@{revision}"
    subject = f"$KV.{layout.partitions_bucket}.{key}"
    try:
        answer = await link.jetstream.publish(subject, value.encode(), headers=headers)
    except APIError as error:
        if error.err_code in _WRONG_REVISION:
            return None
        raise
    return None if answer.duplicate else answer.seq


async def set_if_absent(link: Link, layout: Layout, bucket: KeyValue, key: str, value: str) -> str:
    """Sets the key to `value` unless it is already set. Returns the key's value."""
    while True:
        with suppress(KeyNotFoundError):
            return ((await bucket.get(key)).value or b"").decode()
        if await swap_value(link, layout, key, 0, value):
            return value
        await asyncio.sleep(0.1)


def _check_stored_layout(layout: Layout, found: dict[str, int]) -> None:
    if found["format_version"] != FORMAT_VERSION:
        raise StoreError(
            f"the cluster {layout.name!r} has format version {found['format_version']}, and this "
            f"finitewatch reads version {FORMAT_VERSION}. Upgrade it."
        )
    if found["partitions"] != layout.partitions:
        raise StoreError(
            f"the cluster {layout.name!r} has {found['partitions']} partitions, and "
            f"jetstream.partitions is {layout.partitions}. Their number cannot change; start "
            "another cluster, with another jetstream.name and data folder."
        )


async def _ensure_bucket(
    jetstream: JetStreamContext, name: str, replicas: int, ttl: float | None
) -> KeyValue:
    with suppress(BucketNotFoundError):
        return await jetstream.key_value(name)
    # Not `direct`: any replica could then answer, with a value that is out of date.
    return await jetstream.create_key_value(
        bucket=name, replicas=replicas, ttl=ttl, direct=False, max_bytes=_BUCKET_BYTES
    )


async def _ensure_stream(
    jetstream: JetStreamContext, layout: Layout, partition: int, replicas: int, max_bytes: int
) -> None:
    try:
        config = (await jetstream.stream_info(layout.stream(partition))).config
    except NotFoundError:
        wanted = StreamConfig(
            name=layout.stream(partition),
            description=uuid.uuid4().hex,  # differs from an earlier stream of the same name
            subjects=[layout.subject(partition)],
            storage=StorageType.FILE,
            num_replicas=replicas,
            max_bytes=max_bytes,
            discard=DiscardPolicy.NEW,  # a full stream refuses new messages and keeps the old
        )
        await jetstream.add_stream(wanted)
        return
    # A smaller limit would make JetStream drop the oldest messages, which may not be committed.
    if 0 < (config.max_bytes or 0) < max_bytes:
        await jetstream.update_stream(replace(config, max_bytes=max_bytes))
