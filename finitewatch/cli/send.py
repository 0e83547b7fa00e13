"""`finitewatch send`."""

import logging
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finitewatch.cli.terminal import Exit, Format, FormatOption, fail, print_rows, say
from finitewatch.readers.decimal import Decimal
from finitewatch.readers.errors import ReadError
from finitewatch.wire.endpoints import check_endpoint
from finitewatch.wire.limits import DEFAULT_ENDPOINT

if TYPE_CHECKING:
    from finitewatch.client.client import Client
    from finitewatch.readers.capture import Capture

# Far more than one chunk of a file, which is all that is ever queued here.
_BUFFER_BYTES = 1 << 30


def send(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="rocprof-compute workload folders.")
    ],
    job_id: Annotated[
        str | None, typer.Option(help="The job to file them under.", show_default="the folder")
    ] = None,
    to: Annotated[
        str, typer.Option(envvar="FINITEWATCH_ENDPOINT", metavar="ENDPOINT", help="The daemon.")
    ] = DEFAULT_ENDPOINT,
    decimal: Annotated[
        Decimal | None, typer.Option(help="The decimal mark, for a file that leaves it in doubt.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=86_400, metavar="SECONDS", help="How long to wait for an answer."
        ),
    ] = 10.0,
    form: FormatOption = Format.TABLE,
) -> None:
    """Stream profiler files to the daemon."""
    from finitewatch.readers.rocprof_compute import open_workload

    logging.getLogger("finitewatch").setLevel(logging.ERROR)  # the outcome is reported below
    try:
        endpoint = check_endpoint(to)
        captures = [open_workload(path, decimal) for path in paths]
        # Read everything first, so that a bad line leaves nothing half sent.
        sizes = [sum(table.num_rows for table in capture.tables()) for capture in captures]
        rows = []
        for path, capture, size in zip(paths, captures, sizes, strict=True):
            for remark in capture.remarks:
                say(f"note: {remark}")
            name = capture.name if job_id is None else job_id
            _deliver(capture, name, endpoint, timeout)
            rows.append({"path": str(path), "job_id": name, "records": size})
    except (ReadError, ValueError) as error:
        fail(error)
    print_rows(form, "sent", ["path", "job_id", "records"], rows)


def _deliver(capture: "Capture", job_id: str, endpoint: str, timeout: float) -> None:
    from finitewatch.client.client import OwnClient

    # The capture says where it was made; this machine's launcher and roof say nothing about it.
    identity: dict[str, Any] = asdict(capture.machine) | {"job_id": job_id, "attempt": 0}
    ceilings = None if capture.ceilings is None else asdict(capture.ceilings)
    os.environ.pop("FINITEWATCH_CEILINGS", None)
    with OwnClient(
        endpoint, imported=True, ceilings=ceilings, buffer_bytes=_BUFFER_BYTES, **identity
    ) as client:
        if not client.flush(timeout):
            fail(
                f"no daemon answered at {endpoint} within {timeout:g} s. Start one with "
                "`finitewatch serve`, or name it with --to.",
                Exit.UNREACHABLE,
            )
        for table in capture.tables():
            client.send(table)
            _wait_for_answers(client, endpoint, timeout)


def _wait_for_answers(client: "Client", endpoint: str, timeout: float) -> None:
    """Waits for as long as the daemon keeps making progress."""
    acknowledged, heard_at = client.stats.acknowledged, time.monotonic()
    while not client.flush(min(timeout, 1.0)) or client.stats.dropped:
        stats = client.stats
        so_far = f"{stats.acknowledged} records of job {client.job_id} were acknowledged"
        if stats.refusals:
            fail(f"the daemon refused a batch: {stats.refusals[-1].detail}; {so_far}")
        if stats.dropped:
            fail(f"{stats.dropped} records are too large to send; {so_far}")
        if stats.acknowledged > acknowledged:
            acknowledged, heard_at = stats.acknowledged, time.monotonic()
        elif time.monotonic() - heard_at >= timeout:
            fail(f"the daemon at {endpoint} stopped answering; {so_far}", Exit.UNREACHABLE)
