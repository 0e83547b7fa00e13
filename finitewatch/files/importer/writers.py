"""Which files a process on this machine has open for writing, as far as /proc shows."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def being_written(paths: Collection[Path]) -> set[Path]:
    wanted = {path.resolve(): path for path in paths}
    found = set()
    for folder in Path("/proc").glob("[0-9]*/fd") if wanted else ():
        with suppress(OSError):  # another user's process, or one that has just ended
            for link in folder.iterdir():
                with suppress(OSError):
                    # A descriptor's link has the permissions that it was opened with.
                    if (target := link.readlink()) in wanted and link.lstat().st_mode & 0o200:
                        found.add(wanted[target])
    return found
