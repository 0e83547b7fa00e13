"""Names the job of a capture that is sent without an id."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

# What profilers and their manuals call their output. Such a name says nothing about the job.
_GENERAL = ("trace", "results", "profile", "report", "kernel_trace", "counter_collection")


def default_job_ids(paths: Sequence[Path]) -> list[tuple[Path, str]]:
    """A name that is general, or that two of the paths share, gets its folder and a hash too."""
    names = {path.resolve(): _name(path.resolve()) for path in paths}
    taken = list(names.values())

    def job_id(path: Path) -> str:
        name = names[path]
        if taken.count(name) > 1 or (name.lower() in _GENERAL and not path.is_dir()):
            name = f"{path.parent.name}-{name}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:6]}"
        return name.encode(errors="replace").decode()

    return [(path, job_id(path.resolve())) for path in paths]


def _name(path: Path) -> str:
    name = path.name if path.is_dir() else path.name.removesuffix(".gz").rpartition(".")[0]
    return (path.parent.name if name == "pmc_perf" else name or path.name) or "capture"
