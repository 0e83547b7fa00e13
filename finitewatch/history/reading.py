"""Opens the files of one commit, so that compaction and retention cannot take them away."""

import os
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from finitewatch.history import partitions
from finitewatch.history.manifest import NAME, DataFile, StoreError, read_manifest

_TRIES = 20


@contextmanager
def committed(folder: Path, wanted: Callable[[DataFile], bool]) -> Iterator[dict[DataFile, str]]:
    """For each file, a path that stays good until the block ends."""
    with suppress(ValueError, OSError):  # the usual 1,024 descriptors may be too few
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    files = _files(folder)
    for _ in range(_TRIES):
        with ExitStack() as stack:
            paths, missing = {}, None
            for file in filter(wanted, files):
                try:
                    descriptor = os.open(folder / file.path, os.O_RDONLY)
                except FileNotFoundError:
                    missing = file
                    break
                stack.callback(os.close, descriptor)
                paths[file] = f"/proc/self/fd/{descriptor}"
            if missing is None:
                yield paths
                return
        files = _files(folder)
        if missing in files:
            raise StoreError(
                f"{folder / missing.path} has been removed. A daemon on this folder drops it from "
                f"{NAME} within a minute."
            )
    raise StoreError(f"{folder} keeps changing; try again")


def _files(folder: Path) -> list[DataFile]:
    """A single daemon's, and those of a cluster's partitions."""
    own, shares = read_manifest(folder / NAME), partitions.folders(folder)
    if own is None and not shares:
        raise StoreError(f"{folder} has no {NAME}, so it is no daemon's data folder")
    files = list(own.files if own else ())
    for share in shares:
        if latest := partitions.latest_manifest(share):
            prefix = share.relative_to(folder)
            files += [replace(file, path=f"{prefix}/{file.path}") for file in latest[1].files]
    return files
