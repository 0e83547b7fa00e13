"""How much of the host's memory a job can spare."""

import contextlib
from pathlib import Path

# The folder, the limit, the use, and the part of the use that is reclaimed when memory runs short.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each of our control groups has left."""
    rooms = [_fields(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in _VERSIONS:
            folder, limit, use, cache = _VERSIONS[controllers]
            for path in (Path(name), *Path(name).parents):
                group = root / "sys/fs/cgroup" / folder / path.relative_to("/")
                with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit
                    left = int((group / limit).read_text()) - int((group / use).read_text())
                    rooms.append(left + _fields(group / "memory.stat")[cache])
    return max(0, min(rooms))


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
