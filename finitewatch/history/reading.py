"""Opens the files of one commit, so that compaction and retention cannot take them away."""

import os
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count, filterfalse, islice
from pathlib import Path

from finitewatch.history import partitions
from finitewatch.history.manifest import NAME, DataFile, read_manifest
from finitewatch.storage import StoreError

_TRIES = 20


@contextmanager
def committed(
    folder: Path,
    wanted: Callable[[DataFile], bool],
    allow: Callable[[list[str]], object] | None = None,
) -> Iterator[dict[DataFile, str]]:
    """For each file, a path that stays good until the block ends.

    `allow` is for a reader that checks resolved paths against a list. It must resolve them at once.
    """
    with suppress(ValueError, OSError):  # the usual 1,024 descriptors may be too few
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    files = _files(folder)
    for _ in range(_TRIES):
        with ExitStack() as stack:
            paths, missing, chosen = {}, None, list(filter(wanted, files))
            if allow:
                allow(_resolutions(folder, chosen, stack))
            for file in chosen:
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


def _resolutions(folder: Path, files: list[DataFile], stack: ExitStack) -> list[str]:
    """Names that resolve now to all that the paths of `files`, once opened, may resolve to later.

    That is the file's own path; once it is removed, that with ` (deleted)`; and once its folder is
    too, the descriptor's path, as for one that is not open yet.
    """
    root = os.open(folder, os.O_PATH)  # so that the names are plain text, whatever the folder's is
    stack.callback(os.close, root)
    own = [f"/proc/self/fd/{root}/{file.path}{end}" for file in files for end in ("", " (deleted)")]
    unused = filterfalse(os.path.lexists, (f"/proc/self/fd/{number}" for number in count()))
    return [*own, *islice(unused, len(files))]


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
