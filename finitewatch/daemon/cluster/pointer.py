"""A partition's commits: a manifest in the shared folder, and then a swap of its claim."""

import logging
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from finitewatch.daemon.cluster.leases import Hold
from finitewatch.history.manifest import Manifest, read_manifest
from finitewatch.history.partitions import MANIFESTS, latest_manifest
from finitewatch.journal.jetstream.layout import Buckets, Layout, first_value
from finitewatch.journal.jetstream.link import Link
from finitewatch.journal.jetstream.reader import StreamReader
from finitewatch.storage import StoreError, sync_folder, write_atomically

_log = logging.getLogger(__name__)


def check_folder(root: Path, link: Link, layout: Layout, buckets: Buckets) -> None:
    """Workers with different folders would each take the others' history for lost."""
    marks = root / "cluster"
    marks.mkdir(parents=True, exist_ok=True)
    own = marks / uuid.uuid4().hex
    write_atomically(own, b"")
    sync_folder(root)
    first = link.call(first_value(link, layout, buckets.partitions, "folder", own.name))
    if first != own.name:
        own.unlink()
        if not (marks / first).exists():
            raise StoreError(
                f"{root} is not the folder that this cluster's workers share: it lacks "
                f"cluster/{first}. Mount that folder, and give it as --data-dir."
            )


class ClaimPointer:
    def __init__(self, hold: Hold, folder: Path, stream: StreamReader) -> None:
        self._hold, self._folder, self._stream = hold, folder, stream
        self._manifests = folder / MANIFESTS
        self._manifests.mkdir(parents=True, exist_ok=True)
        for each in (folder, *folder.parents[:2]):
            sync_folder(each)
        self._number = hold.claim.number

    def read(self) -> Manifest | None:
        """Commits what it has read once more, which proves that the partition is still ours."""
        claim, stream = self._hold.claim, self._stream
        manifest: Manifest | None
        # JetStream has lost its data, or in a power cut the swaps that it had not yet synced.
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
            # New messages get sequences that were committed. Senders' marks keep the old ones out.
            _log.warning("the stream of %s has lost its end, and is read again", self._folder)
            manifest = replace(manifest, position=stream.first - 1, at_ns=0)
        self.swap(manifest)
        return manifest

    def swap(self, manifest: Manifest) -> None:
        number, content = self._number + 1, manifest.encode()
        name = f"{number:020d}-{uuid.uuid4().hex}.proposed"
        write_atomically(self._manifests / name, content)
        claim = replace(self._hold.claim, manifest=name, number=number)
        self._hold.swap(replace(claim, stream_id=self._stream.stream_id))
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
