"""`finitewatch send --watch`."""

import json
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from finitewatch.agent.client.client import OwnClient
from finitewatch.cli.daemon_options import stop_on_signals
from finitewatch.cli.terminal import Exit, Format, fail, print_csv, say
from finitewatch.files.importer.delivery import DeniedError, UnansweredError
from finitewatch.files.importer.sent_files import SentFilesError
from finitewatch.files.importer.watch import FolderWatch, Outcome
from finitewatch.files.readers.capture import Reading
from finitewatch.protocol.source import Source
from finitewatch.reports.roofline.captions import counted, printable

_POLL_SECONDS = 0.5


def watch_folders(
    jobs: Sequence[tuple[Path, str]],
    endpoint: str,
    reading: Reading,
    settle: float,
    timeout: float,
    form: Format,
) -> None:
    """Until a signal. A daemon that is away is waited for."""
    stop, has_complained = stop_on_signals(), False
    logging.getLogger("finitewatch").setLevel(logging.ERROR)

    def keep_waiting(waited: float) -> bool:
        nonlocal has_complained
        if waited >= timeout and not has_complained:
            say(f"warning: no daemon answers at {endpoint}; the files wait for it")
            has_complained = True
        return not stop.is_set()

    for folder, _ in jobs:
        if not folder.is_dir():
            fail(f"{folder}: --watch takes a folder that exists")
    with ExitStack() as stack, suppress(UnansweredError):
        try:
            watches = [
                stack.enter_context(closing(FolderWatch(folder, job_id, endpoint, reading, settle)))
                for folder, job_id in jobs
            ]
            for folder, job_id in jobs:
                say(f"watching {folder} for job {job_id}; Ctrl-C stops")
            if form is Format.CSV:
                print_csv(["path", "job_id", "records"], [])
            present = set()
            while not stop.is_set():
                for watch in watches:
                    for outcome in watch.poll(time.monotonic(), keep_waiting):
                        has_complained = False
                        _report(outcome, form)
                        if (source := outcome.source) and source.job_id not in present:
                            present.add(source.job_id)
                            stack.enter_context(_presence(endpoint, source))
                time.sleep(min(_POLL_SECONDS, settle))
        except DeniedError as error:
            fail(error, Exit.UNREACHABLE)
        except SentFilesError as error:
            fail(error)


def _presence(endpoint: str, source: Source) -> OwnClient:
    """Its heartbeats keep the job, and so its window, from one file to the next."""
    return OwnClient(endpoint, imported=True, job_id=source.job_id, node=source.node, attempt=0)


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
