"""`finitewatch send`."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finitewatch.cli import capture_options as options
from finitewatch.cli.terminal import Exit, Format, FormatOption, fail, print_rows, say
from finitewatch.files.importer.job_ids import default_job_ids
from finitewatch.files.readers.errors import ReadError
from finitewatch.protocol.endpoints import check_endpoint
from finitewatch.protocol.fields import FieldError, check_text
from finitewatch.protocol.limits import DEFAULT_ENDPOINT, MAX_ID_CHARS

if TYPE_CHECKING:
    from finitewatch.files.importer.spool import Spooled
    from finitewatch.files.readers.capture import ReadContext

HEADERS = ["path", "job_id", "records"]


def send(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Profilers' files or folders.")
    ],
    job_id: Annotated[
        str | None, typer.Option(help="The job to file them under.", show_default="the path's name")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep running, and send each finished file once.")
    ] = False,
    settle: Annotated[
        float,
        typer.Option(
            min=0.1,
            max=86_400,
            metavar="SECONDS",
            help="With --watch, how long a file must have stayed as it is.",
        ),
    ] = 2.0,
    to: Annotated[
        str, typer.Option(envvar="FINITEWATCH_ENDPOINT", metavar="ENDPOINT", help="The daemon.")
    ] = DEFAULT_ENDPOINT,
    facts: options.Facts = None,
    decimal: options.DecimalOption = None,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=86_400, metavar="SECONDS", help="How long to wait for an answer."
        ),
    ] = 10.0,
    form: FormatOption = Format.TABLE,
) -> None:
    """Stream profiler files to the daemon."""
    from finitewatch.cli.send_watch import watch_folders
    from finitewatch.files.readers.capture import ReadContext

    context = ReadContext(decimal, options.parse_facts(facts))
    try:
        endpoint = check_endpoint(to)
        jobs = default_job_ids(paths) if job_id is None else [(path, job_id) for path in paths]
        for _, name in jobs:
            check_text("--job-id", name, MAX_ID_CHARS)
    except ValueError as error:
        fail(error)
    try:
        if watch:
            watch_folders(jobs, endpoint, context, settle, timeout, form)
        else:
            print_rows(form, "sent", HEADERS, _send_once(jobs, endpoint, context, timeout))
    except (ReadError, FieldError) as error:
        fail(error)


def _send_once(
    jobs: list[tuple[Path, str]], endpoint: str, context: "ReadContext", timeout: float
) -> list[dict[str, object]]:
    from finitewatch.files.importer.spool import Spool
    from finitewatch.files.readers.folders import find_captures

    found = [find_captures(path, context) for path, _ in jobs]
    size = options.size_of(file for captures in found for each in captures for file in each.files)
    with Spool() as spool:
        with options.progress_bar("reading", size) as progress:
            context = replace(context, progress=progress)
            spooled = [
                [spool.add(each, name, context) for each in captures]
                for (_, name), captures in zip(jobs, found, strict=True)
            ]
        for remark in context.remarks:
            say(f"note: {remark}")
        _deliver([each for captures in spooled for each in captures], endpoint, timeout)
    return [
        {"path": str(path), "job_id": name, "records": sum(each.records for each in captures)}
        for (path, name), captures in zip(jobs, spooled, strict=True)
    ]


def _deliver(captures: list["Spooled"], endpoint: str, timeout: float) -> None:
    from finitewatch.files.importer.delivery import (
        Delivery,
        DeniedError,
        RefusalError,
        UnansweredError,
    )

    done = 0
    with options.progress_bar("sending", sum(each.size for each in captures)) as progress:
        for spooled in captures:
            with Delivery(endpoint, spooled, uuid.uuid4().hex) as delivery:
                try:
                    delivery.send(lambda waited: waited < timeout, progress)
                except RefusalError as error:
                    done += delivery.acknowledged
                    fail(f"the daemon refused a batch: {error}; {done} records were acknowledged")
                except DeniedError as error:
                    fail(error, Exit.UNREACHABLE)
                except UnansweredError:
                    done += delivery.acknowledged
                    fail(_no_answer_message(endpoint, timeout, done), Exit.UNREACHABLE)
                delivery.say_goodbye()
                done += delivery.acknowledged


def _no_answer_message(endpoint: str, timeout: float, acknowledged: int) -> str:
    if acknowledged:
        return (
            f"the daemon at {endpoint} stopped answering; {acknowledged} records were acknowledged"
        )
    return (
        f"no daemon answered at {endpoint} within {timeout:g} s. Start one with "
        "`finitewatch serve`, or name it with --to."
    )
