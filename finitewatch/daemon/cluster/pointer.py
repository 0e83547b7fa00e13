"""Commits a partition: writes a manifest to the shared folder, then swaps the claim to it."""

import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from finitewatch.daemon.cluster.leases import Ownership
from finitewatch.history.manifest import Manifest, read_manifest
from finitewatch.history.partitions import MANIFESTS, latest_manifest
from finitewatch.journal.jetstream.layout import Buckets, Layout, set_if_absent
from finitewatch.journal.jetstream.link import Link
from finitewatch.journal.jetstream.reader import StreamReader
from finitewatch.storage import StoreError, sync_folder, write_atomically

_log = logging.getLogger(__name__)


def check_folder(root: Path, link: Link, layout: Layout, buckets: Buckets) -> None:
    """Checks that all workers share a folder. Otherwise each would miss the others' history."""
    markers = root / "cluster"
    markers.mkdir(parents=True, exist_ok=True)
    own = markers / uuid.uuid4().hex
    write_atomically(own, b"")
    sync_folder(root)
    first = link.call(set_if_absent(link, layout, buckets.partitions, "folder", own.name))
    if first != own.name:
        own.unlink()
        if not (markers / first).exists():
            raise StoreError(
                f"{root} is not the folder that this cluster's workers share: it lacks "
                f"cluster/{first}. Mount that folder, and give it as --data-dir."
            )


class ClaimPointer:
    def __init__(self, ownership: Ownership, folder: Path, stream: StreamReader) -> None:
        self._ownership, self._folder, self._stream = ownership, folder, stream
        self._manifests = folder / MANIFESTS
        self._manifests.mkdir(parents=True, exist_ok=True)
        for each in (folder, *folder.parents[:2]):
            sync_folder(each)
        self._number = ownership.claim.number

    def read(self) -> Manifest | None:
        """Also commits the manifest again, to prove that this worker holds the partition."""
        claim, stream = self._ownership.claim, self._stream
        manifest: Manifest | None
        # The folder is ahead of the claim if JetStream has lost its data or its unsynced swaps.
        if later := latest_manifest(self._folder, after=claim.number):
            self._number, manifest = later
        elif claim.manifest is not None:
            manifest = read_manifest(self._manifests / claim.manifest)
            if manifest is None:
                raise StoreError(f"{self._manifests / claim.manifest} is missing. Restore it.")
        else:
            return None
        if claim.stream_id != stream.stream_id:
            _log.warning(
                "%s goes on with a new stream; what it had not committed is lost", self._folder
            )
            manifest = replace(manifest, position=0, at_ns=0)
        elif stream.has_lost(manifest.position, manifest.at_ns):
            # New messages will reuse sequence numbers that were committed, so start from the
            # beginning. De-duplication drops the messages that were processed before.
            _log.warning("the stream of %s has lost its end, and is read again", self._folder)
            manifest = replace(manifest, position=stream.first - 1, at_ns=0)
        self.swap(manifest)
        return manifest

    def swap(self, manifest: Manifest) -> None:
        number, content = self._number + 1, manifest.encode()
        name = f"{number:020d}-{uuid.uuid4().hex}.proposed"
        write_atomically(self._manifests / name, content)
        claim = replace(self._ownership.claim, manifest=name, number=number)
        self._ownership.swap(replace(claim, stream_id=self._stream.stream_id))
        self._number = number
        try:
            write_atomically(self._manifests / f"{number:020d}.json", content)
        except OSError as error:
            _log.warning("queries will not see the latest commit of %s: %s", self._folder, error)
            return
        with suppress(OSError):
            for path in self._manifests.iterdir():
                if (digits := path.name.lstrip(".")[:20]).isdecimal() and int(digits) < number:
                    path.unlink(missing_ok=True)
