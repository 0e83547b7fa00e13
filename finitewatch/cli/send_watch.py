"""`finitewatch send --watch`."""

import json
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from finitewatch.agent.client.client import InternalClient
from finitewatch.cli.daemon_options import stop_on_signals
from finitewatch.cli.terminal import Exit, Format, fail, print_csv, say
from finitewatch.files.importer.delivery import DeniedError, UnansweredError
from finitewatch.files.importer.sent_files import SentFilesError
from finitewatch.files.importer.watch import FolderWatch, Outcome
from finitewatch.files.readers.capture import ReadContext
from finitewatch.protocol.source import Source
from finitewatch.reports.roofline.captions import counted, printable

_POLL_SECONDS = 0.5


def watch_folders(
    jobs: Sequence[tuple[Path, str]],
    endpoint: str,
    context: ReadContext,
    settle: float,
    timeout: float,
    form: Format,
) -> None:
    """Runs until SIGINT or SIGTERM. If the daemon is down, waits for it."""
    stop, has_warned = stop_on_signals(), False
    logging.getLogger("finitewatch").setLevel(logging.ERROR)

    def keep_waiting(waited: float) -> bool:
        nonlocal has_warned
        if waited >= timeout and not has_warned:
            say(f"warning: no daemon answers at {endpoint}; the files wait for it")
            has_warned = True
        return not stop.is_set()

    for folder, _ in jobs:
        if not folder.is_dir():
            fail(f"{folder}: --watch takes a folder that exists")
    with ExitStack() as stack, suppress(UnansweredError):
        try:
            watches = [
                stack.enter_context(closing(FolderWatch(folder, job_id, endpoint, context, settle)))
                for folder, job_id in jobs
            ]
            for folder, job_id in jobs:
                say(f"watching {folder} for job {job_id}; Ctrl-C stops")
            if form is Format.CSV:
                print_csv(["path", "job_id", "records"], [])
            kept_alive = set()
            while not stop.is_set():
                for watch in watches:
                    for outcome in watch.poll(time.monotonic(), keep_waiting):
                        has_warned = False
                        _report(outcome, form)
                        if (source := outcome.source) and source.job_id not in kept_alive:
                            kept_alive.add(source.job_id)
                            stack.enter_context(_heartbeat_client(endpoint, source))
                time.sleep(min(_POLL_SECONDS, settle))
        except DeniedError as error:
            fail(error, Exit.UNREACHABLE)
        except SentFilesError as error:
            fail(error)


def _heartbeat_client(endpoint: str, source: Source) -> InternalClient:
    """A client whose heartbeats keep the job and its window from expiring between files."""
    return InternalClient(
        endpoint, imported=True, job_id=source.job_id, node=source.node, attempt=0
    )


def _report(outcome: Outcome, form: Format) -> None:
    for remark in outcome.remarks:
        say(f"note: {remark}")
    if outcome.source is None:
        return
    row = {"path": str(outcome.path), "job_id": outcome.source.job_id, "records": outcome.records}
    if form is Format.JSON:
        print(json.dumps(row))
    elif form is Format.CSV:
        print_csv([], [list(row.values())])
    else:
        print(printable(f"{outcome.path}: sent {counted(outcome.records, 'record')}"))
    sys.stdout.flush()
