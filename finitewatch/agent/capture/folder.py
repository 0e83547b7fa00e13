"""A capture folder: `JOB/step-N/rank-R.pt` has a rank's tensors, and `rank-R.json` describes them.

The JSON file is written last, so a capture that has it is complete.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

from finitewatch.protocol.tensor_records import PHASES

FORMAT_VERSION = 1
_DEPTHS = ("", "*/", "*/*/")


class CaptureError(Exception):
    """The message is shown to the user as it is."""


@dataclass(frozen=True, slots=True)
class Description:
    job_id: str
    step: int
    rank: int
    world_size: int
    origin: dict[str, Any]  # as a tensor record
    is_replicated: bool  # under DDP, where all ranks have the same weights
    has_own_random_numbers: bool  # compiled code and CUDA graphs do not draw eager code's numbers
    device: str
    expect: list[str]
    gaps: list[str]  # what the capture lacks
    format_version: int = FORMAT_VERSION


def tensors_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.pt"


class CaptureFolder:
    """Writes one process's captures into a folder that other processes may share."""

    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._root, self._limit = root, limit_bytes
        self._own: list[Path] = []

    def reserve(self, job_id: str, step: int, rank: int, size: int) -> Path:
        """Reserves space and returns the step's folder. May delete this process's old captures."""
        name = re.sub(r"^\.|[^\w.-]", "_", job_id, flags=re.ASCII)[:200]
        path = tensors_path(self._root / name / f"step-{step}", rank).with_suffix(".partial")
        if size > self._limit:
            raise CaptureError(f"a capture takes {size:,} bytes, which is over --capture-limit")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                file.truncate(size)  # so that other ranks count this space at once
            while (reason := self._why_full(path, size)) and self._own:
                _remove(self._own.pop(0))
            if reason:
                raise CaptureError(reason)
        except BaseException:
            _remove(path)
            raise
        return path.parent

    def write(
        self, folder: Path, description: Description, save: Callable[[BinaryIO], None]
    ) -> None:
        path = tensors_path(folder, description.rank)
        partial = path.with_suffix(".partial")
        try:
            path.with_suffix(".json").unlink(missing_ok=True)  # of an earlier run of this job
            with partial.open("r+b") as file:
                save(file)
                file.truncate()
            partial.replace(path)
            partial.write_text(json.dumps(asdict(description), indent=1))
            partial.replace(path.with_suffix(".json"))
        except BaseException:
            _remove(path)
            raise
        self._own.append(path)

    def _why_full(self, own: Path, size: int) -> str | None:
        """When ranks reserve at the same moment, those whose paths sort first get the space."""
        used = 0
        for path in self._root.glob("*/step-*/rank-*"):
            if path.suffix != ".partial" or path <= own:
                with contextlib.suppress(FileNotFoundError):
                    used += path.stat().st_size
        if used > self._limit:
            return "the folder has reached --capture-limit"
        # Leave disk space for the job's own checkpoint.
        return "its disk is nearly full" if shutil.disk_usage(own).free < 2 * size else None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        for suffix in (".json", ".pt", ".partial"):
            path.with_suffix(suffix).unlink(missing_ok=True)
        path.parent.rmdir()


def newest_capture(root: Path) -> tuple[Path, list[Description]]:
    """Searches a capture folder, or a job's or a step's. The origin's rank is listed first."""
    if not root.is_dir():
        raise CaptureError(f"{root}: is not a folder")
    paths = [path for depth in _DEPTHS for path in root.glob(f"{depth}rank-*.json")]
    if not paths:
        raise CaptureError(f"{root}: holds no capture; `finitewatch run --capture` writes them")
    folder = max(paths, key=lambda path: path.stat().st_mtime).parent
    descriptions = [_read(path) for path in paths if path.parent == folder]
    return folder, sorted(descriptions, key=_precedence)


def _read(path: Path) -> Description:
    try:
        data = json.loads(path.read_text())
        if data["format_version"] > FORMAT_VERSION:
            raise CaptureError(f"{path}: was written by a later finitewatch")
        description = Description(**{each.name: data[each.name] for each in fields(Description)})
        _precedence(description)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CaptureError(f"{path}: cannot be read as a capture: {error!r}") from None
    if not path.with_suffix(".pt").is_file():
        raise CaptureError(f"{path.with_suffix('.pt')}: is missing")
    return description


def _precedence(description: Description) -> tuple[bool, int, int]:
    origin = description.origin
    return origin["role"] != "origin", PHASES.index(origin["phase"]), int(description.rank)
