"""A cluster's data folder, in which each partition has a store of its own.

    partitions/<n>/manifests/<number>.json            a commit; the highest number is current
    partitions/<n>/manifests/<number>-<id>.proposed   the same, as JetStream's pointer names it
    partitions/<n>/state/, history/, rooflines/       as in a single daemon's folder

The pointer in JetStream is authoritative. The .json copy is written after the pointer is swapped,
for readers that have only the folder, and in case JetStream loses a swap. A worker that wakes from
a pause can add a file with a lower number, but cannot replace a newer one.
"""

from pathlib import Path

from finitewatch.history.manifest import Manifest, read_manifest
from finitewatch.storage import StoreError

MAX_PARTITIONS = 256
MANIFESTS = "manifests"
_RECORD_BITS = 54
_TRIES = 20


def folder_of(root: Path, partition: int) -> Path:
    return root / "partitions" / str(partition)


def folders(root: Path) -> list[Path]:
    return sorted(each.parent for each in root.glob(f"partitions/*/{MANIFESTS}"))


def first_record(partition: int) -> int:
    """Gives each partition its own range of `record_id`. A single daemon's range starts at 0."""
    return (partition + 1) << _RECORD_BITS


def latest_manifest(folder: Path, after: int = 0) -> tuple[int, Manifest] | None:
    for _ in range(_TRIES):
        paths = [path for path in (folder / MANIFESTS).glob("*.json") if path.stem.isdecimal()]
        paths = [path for path in paths if int(path.stem) > after]
        if not paths:
            return None
        path = max(paths, key=lambda each: int(each.stem))
        if manifest := read_manifest(path):
            return int(path.stem), manifest
    raise StoreError(f"{folder} keeps changing; try again")
