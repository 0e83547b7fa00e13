"""Removes a stream's oldest messages."""

import asyncio
import json
import time

from nats.js.api import DEFAULT_PREFIX, StreamInfo

from finitewatch.journal.jetstream.link import ANSWER_SECONDS, Link

_DELETES_AT_ONCE = 64
_DELETE_SECONDS = 0.3  # the worker processes nothing meanwhile


async def remove_before(link: Link, stream: StreamInfo, keep: int) -> None:
    """It may stop early, so call it again until the stream's first message is `keep`."""
    name, first = stream.config.name or "", max(1, stream.state.first_seq)
    if keep <= first:  # NATS takes a purge up to 0 or 1 to mean every message
        return
    if not (link.has_old_server and (stream.config.num_replicas or 1) > 1):
        await link.jetstream.purge_stream(name, keep)
        return
    # After a restart, such a replica repeats a purge without its sequence, and so removes messages
    # that are not committed. It repeats the deletion of one message correctly.
    deadline = time.monotonic() + _DELETE_SECONDS
    while first < keep and time.monotonic() < deadline:
        sequences = range(first, min(first + _DELETES_AT_ONCE, keep))
        await asyncio.gather(*(_delete(link, name, sequence) for sequence in sequences))
        first = sequences.stop


async def _delete(link: Link, stream: str, sequence: int) -> None:
    """nats-py's `delete_msg` has the server overwrite the message, and fails if it is gone."""
    request = json.dumps({"seq": sequence, "no_erase": True}).encode()
    subject = f"{DEFAULT_PREFIX}.STREAM.MSG.DELETE.{stream}"
    await link.client.request(subject, request, ANSWER_SECONDS)
