"""`finitewatch run`."""

import errno
import logging
import os
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finitewatch.agent import options
from finitewatch.agent.client.identity import MADE_UP_JOB_ID, launcher_fields
from finitewatch.agent.launch import process
from finitewatch.agent.launch.environment import (
    job_environment,
    rendezvous_id,
    scoped_to_job,
    spans_machines,
)
from finitewatch.cli.daemon_options import unset_key_variables
from finitewatch.cli.terminal import fail, say
from finitewatch.process_tuning import raise_file_limit
from finitewatch.protocol.endpoints import check_endpoint
from finitewatch.protocol.limits import DEFAULT_ENDPOINT
from finitewatch.protocol.patterns import check_pattern
from finitewatch.protocol.source import LAUNCHER

if TYPE_CHECKING:
    from finitewatch.agent.launch.relay import Relay
    from finitewatch.daemon.standalone import StandaloneDaemon

_ANSWER_SECONDS = 1.0
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: torchrun train.py")
    ],
    job_id: Annotated[
        str | None,
        typer.Option(help="The job's name.", show_default="its launcher's, or host and pid"),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT",
            envvar="FINITEWATCH_ENDPOINT",
            help="The daemon.",
            show_default=f"{DEFAULT_ENDPOINT}, or one of its own",
        ),
    ] = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also find the operator and the line. Slows the job.")
    ] = False,
    deep_steps: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="--deep for these steps only.")
    ] = None,
    profile: Annotated[bool, typer.Option(help="Record kernels now and then.")] = True,
    stream: Annotated[
        bool, typer.Option("--stream", help="Record every kernel of any CUDA program.")
    ] = False,
    counters: Annotated[
        bool, typer.Option("--counters", help="--stream, with measured bytes and pipe use.")
    ] = False,
    expect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="A module, buffer, weight or `input` with NaN or Inf on purpose. Repeatable.",
        ),
    ] = None,
    capture: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save a bad step here, for `finitewatch replay`."),
    ] = None,
    capture_limit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most that DIR may hold.", show_default="32GiB"),
    ] = None,
    copy_limit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Host memory for a process's copy of a bad step.",
            show_default="its share of a quarter of what is free",
        ),
    ] = None,
) -> None:
    """Watch an unmodified PyTorch or JAX job and its child processes. Exits as the job does."""
    mask = process.block_signals()
    from finitewatch.agent.client.client import InternalClient

    logging.getLogger("finitewatch").setLevel(logging.ERROR)  # leave the terminal to the job
    made_up_id = f"{socket.gethostname()}-{os.getpid()}"
    if job_id is None:
        as_worker = {"TORCHELASTIC_RUN_ID": rendezvous_id(os.environ, command) or "", **os.environ}
        job_id = launcher_fields(as_worker, socket.gethostname(), os.getpid())["job_id"]
    script = next((word for word in command if word.endswith((".py", ".sh"))), command[0])
    connect = partial(InternalClient, job_id=job_id, reporter=LAUNCHER, script=script)
    with ExitStack() as stack:
        try:
            if deep_steps is not None:
                options.parse_steps(deep_steps)
            capture_bytes, copy_bytes = (
                None if size is None else str(options.parse_size(size))
                for size in (capture_limit, copy_limit)
            )
            patterns = [check_pattern(pattern) for pattern in expect or ()]
            endpoint = check_endpoint(to) if to else DEFAULT_ENDPOINT
            client = connect(endpoint, close_timeout=_ANSWER_SECONDS)
        except ValueError as error:
            fail(error)
        daemon = None
        if client.flush(_ANSWER_SECONDS):
            say(f"finitewatch: job {job_id} reports to the daemon at {endpoint}")
        elif to and client.stats.denial:
            say(
                f"finitewatch: job {job_id} is not watched until this is mended: "
                f"{client.stats.denial}"
            )
        elif to:
            say(f"finitewatch: job {job_id} reports to {endpoint}, where no daemon answers yet")
        elif daemon := _start_own_daemon(stack, command):
            reason = client.stats.denial or f"no daemon answers at {DEFAULT_ENDPOINT}"
            client.abandon()
            unset_key_variables()
            endpoint, client = daemon.endpoint, connect(daemon.endpoint)
            say(f"finitewatch: {reason}, so job {job_id} has one of its own at {daemon.url}")
        its_own = {"FINITEWATCH_JOB_ID": job_id}
        if daemon is not None:
            its_own["FINITEWATCH_ENDPOINT"] = endpoint
        variables = {
            "FINITEWATCH_ENDPOINT": endpoint,
            **its_own,
            **scoped_to_job(os.environ, its_own),
            MADE_UP_JOB_ID: job_id if job_id == made_up_id and daemon is None else None,
            options.DEEP: deep_steps or ("0-" if deep else None),
            options.PROFILE: None if profile else "0",
            options.EXPECT: "\n".join(patterns) or None,
            options.CAPTURE: None if capture is None else str(capture.expanduser().absolute()),
            options.CAPTURE_LIMIT: capture_bytes,
            options.COPY_LIMIT: copy_bytes,
        }
        relay = _start_relay(endpoint, counters=counters) if stream or counters else None
        variables |= relay.variables if relay else {}
        ended = _run(command, job_environment(os.environ, variables), mask)
        if relay is not None:
            relay.close()
            if not relay.has_connected:
                say("finitewatch: no kernel stream: no process on this machine started CUDA")
        client.set_exit_code(ended.reported_code)
        client.close()
        if daemon is not None:
            _print_findings(daemon, job_id)
    if ended.code < 0:
        sys.stdout.flush()
        process.exit_by_signal(-ended.code)
    raise typer.Exit(ended.code)


def _run(command: list[str], environ: dict[str, str], mask: "set[int]") -> process.Ended:
    try:
        pid = process.start(command, environ, mask)
    except OSError as error:
        say(f"error: cannot run {command[0]}: {error.strerror}")
        return process.Ended(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)
    raise_file_limit()  # for the relay, and only now, so that the job keeps its own limit
    return process.wait(pid)


def _start_relay(endpoint: str, *, counters: bool) -> "Relay | None":
    from finitewatch.agent.kernels.stream.library import other_profiler, why_missing
    from finitewatch.agent.launch.relay import Relay

    cause = why_missing()
    if variable := other_profiler(os.environ):
        cause = f"the job runs under another profiler, which has set {variable}"
    if cause is None:
        try:
            return Relay(endpoint, say, counters=counters)
        except (OSError, RuntimeError) as error:
            cause = str(error)
    say(f"finitewatch: no kernel stream: {cause}")
    return None


def _start_own_daemon(stack: ExitStack, command: list[str]) -> "StandaloneDaemon | None":
    from finitewatch.daemon.config import Config
    from finitewatch.daemon.settings import Settings
    from finitewatch.daemon.standalone import StandaloneDaemon
    from finitewatch.metrics.packs.catalog import load_catalog

    try:
        folder = Path(tempfile.mkdtemp(prefix="finitewatch-run-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        config = Config(listen="tcp://127.0.0.1:0", http="127.0.0.1:0", data_dir=folder)
        daemon = stack.enter_context(
            StandaloneDaemon(Settings(config, load_catalog()), is_temporary=True)
        )
    except Exception as error:  # the job must run even if it is not watched
        say(f"finitewatch: no daemon answers at {DEFAULT_ENDPOINT}, and none would start: {error}")
        return None
    if spans_machines(os.environ, command):
        say(
            "finitewatch: warning: this job has several tasks, and a daemon of its own sees only "
            "those started here. To find the rank that was first, run `finitewatch serve` and set "
            "FINITEWATCH_ENDPOINT."
        )
    return daemon


def _print_findings(daemon: "StandaloneDaemon", job_id: str) -> None:
    from finitewatch.cli.render.explanation import explanation
    from finitewatch.exporters.job_list import list_incidents

    snapshot = daemon.snapshots.caught_up(timeout_seconds=10)
    if job_id in snapshot.findings:
        say(f"\nfinitewatch: {explanation(list_incidents(snapshot, job_id))}")
    elif job_id in snapshot.jobs and (job := snapshot.jobs[job_id]).records + job.tensor_records:
        say(f"finitewatch: job {job_id} had no incident")
    else:
        say("finitewatch: saw no PyTorch or JAX model in this job")
