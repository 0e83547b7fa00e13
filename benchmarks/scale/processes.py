"""What Linux says that a process has used."""

import contextlib
import re
import time
from pathlib import Path

MB = 1e6


def cpu_seconds(pid: int) -> float:
    """Of all its threads, and of no child."""
    return time.clock_gettime((~pid << 3) | 2)  # as clock_getcpuclockid(3) gives it


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / MB
    return 0


def children_of(pid: int) -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in (path / "status").read_text():
                children.append(int(path.name))
    return children
