"""How much of the host's memory a job can spare."""

import contextlib
from pathlib import Path

# By cgroup version (2, then 1): the folder, the files of limit and use, and the reclaimable cache.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes(root: Path = Path("/")) -> int:
    """The minimum of the machine's free memory and the room left in each enclosing cgroup."""
    rooms = [_fields(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in _VERSIONS:
            folder, limit, use, cache = _VERSIONS[controllers]
            for path in (Path(name), *Path(name).parents):
                group = root / "sys/fs/cgroup" / folder / path.relative_to("/")
                with contextlib.suppress(OSError, ValueError, KeyError):  # no limit is set
                    left = int((group / limit).read_text()) - int((group / use).read_text())
                    rooms.append(left + _fields(group / "memory.stat")[cache])
    return max(0, min(rooms))


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
