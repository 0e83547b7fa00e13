"""The options of the commands that read profiler files, and how those commands read them."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finitewatch.cli.terminal import fail
from finitewatch.files.readers.decimal import Decimal
from finitewatch.files.readers.errors import ReadError
from finitewatch.files.readers.files import Progress
from finitewatch.protocol.limits import MAX_NAME_CHARS
from finitewatch.protocol.source import Variable

if TYPE_CHECKING:
    from finitewatch.files.readers.capture import Capture, ReadContext

CapturePath = Annotated[
    Path | None,
    typer.Argument(metavar="[PATH]", help="A profiler's file or folder.", show_default=False),
]
JobIds = Annotated[
    list[str] | None,
    typer.Option("--job-id", help="A daemon's job, in place of a PATH.", show_default=False),
]
DecimalOption = Annotated[
    Decimal | None,
    typer.Option("--decimal", help="The decimal mark, for a file that leaves it in doubt."),
]
Facts = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="VAR=VALUE", help="Give or override a fact, such as max_sclk. Repeatable."
    ),
]
Kernels = Annotated[
    list[str] | None,
    typer.Option(
        "--kernel", "-k", metavar="TEXT", help="Only kernels whose name has this. Repeatable."
    ),
]

_PROGRESS_BAR_MIN_BYTES = 8 << 20
_TEXT_FACTS = ("gpu_arch", "gpu_model")


def parse_facts(settings: Sequence[str] | None) -> dict[str, Variable]:
    from finitewatch.files.readers.amd.machine import FACTS

    facts: dict[str, Variable] = {}
    for setting in settings or ():
        name, _, text = (part.strip() for part in setting.partition("="))
        name = name.removeprefix("$")
        if not (name.isidentifier() and text and text.isprintable()):
            fail(f"--set takes VAR=VALUE, such as max_sclk=1700, not {setting!r:.80}")
        if max(len(name), len(text)) > MAX_NAME_CHARS:
            fail(f"--set takes names and values of at most {MAX_NAME_CHARS} characters")
        try:
            value = float(text)
        except ValueError:
            value = None
        if name in _TEXT_FACTS or (value is None and name not in FACTS):
            facts[name] = text
        elif value is None or not math.isfinite(value):
            fail(f"--set {name}: {text!r} is no finite number")
        else:
            facts[name] = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return facts


def one_source(path: Path | None, job_ids: list[str] | None, **path_options: object) -> str:
    """Returns the job's id, which is empty if there is a path."""
    if len(set(job_ids or ())) > 1:
        fail("this takes one --job-id. `finitewatch compare A B` compares two jobs.")
    if (path is None) == (not job_ids):
        both = ", not both" * (path is not None)
        fail(f"name a profiler's file or folder, or else a daemon's job with --job-id{both}")
    if job_ids and (given := [name for name, value in path_options.items() if value]):
        fail(f"--{given[0]} goes with a PATH; a job has the daemon's packs and its own facts")
    return job_ids[0] if job_ids else ""


@contextmanager
def open_capture(
    path: Path, decimal: Decimal | None, settings: Sequence[str] | None
) -> Iterator[tuple["Capture", "ReadContext"]]:
    """Ends the command on a bad file, pack or selection, also from inside the `with` block."""
    from finitewatch.files.readers.capture import ReadContext
    from finitewatch.files.readers.folders import find_captures, open_together
    from finitewatch.reports.analysis.selection import SelectionError
    from finitewatch.yaml_file import SettingsError

    context = ReadContext(decimal, parse_facts(settings))
    try:
        found = find_captures(path, context)
        size = size_of(file for each in found for file in each.files)
        with progress_bar("reading", size) as progress:
            context = replace(context, progress=progress)
            yield open_together(found, context), context
    except (ReadError, SettingsError) as error:
        fail(error)
    except SelectionError as error:
        fail(f"{path}: {error}")


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Progress | None]:
    if total < _PROGRESS_BAR_MIN_BYTES or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), progress.DownloadColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda size: bar.advance(task, size)
