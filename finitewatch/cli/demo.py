"""`finitewatch demo`."""

import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finitewatch.cli import daemon_options as options
from finitewatch.cli.render.roofline_table import print_roofline
from finitewatch.cli.terminal import Exit, fail, log_to_stderr, print_table, say

if TYPE_CHECKING:
    from finitewatch.daemon.settings import Settings
    from finitewatch.daemon.standalone import StandaloneDaemon

_SECONDS = 30.0


def demo(
    duration: Annotated[
        float | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="Run the job this long, and then stop. Without it the job runs for 30 seconds, "
            "and on a terminal the page stays up until Ctrl-C.",
        ),
    ] = None,
    config: options.ConfigFile = None,
    listen: options.Listen = None,
    http: options.Http = None,
    data_dir: options.DataDir = None,
    packs: options.Packs = None,
    insecure: options.Insecure = False,
) -> None:
    """Run a daemon, and a real NumPy job that overflows half-way through."""
    stop = options.stop_on_signals()
    settings = options.load_settings(
        config, listen=listen, http=http, data_dir=data_dir, packs=packs, insecure=insecure
    )
    if settings.keys:
        fail("the demo's job has no key, so its config may have no access.key_file")
    if settings.config.journal.backend != "files":
        fail("the demo is no part of a cluster, so its config may have no journal.backend")
    options.unset_key_variables()
    log_to_stderr()
    with _open_daemon(settings) as daemon:
        taken = daemon.snapshots.caught_up(timeout_seconds=60).jobs
        names = ("demo", *(f"demo-{number}" for number in range(2, len(taken) + 2)))
        job_id = next(name for name in names if name not in taken)
        seconds = duration or _SECONDS
        say(
            f"A NumPy job runs for {seconds:g} s. Half-way through, its power iteration stops "
            f"normalising and overflows. Watch it at\n\n  {daemon.url}/\n"
        )
        code = _run_job(daemon, job_id, seconds, stop)
        if duration is None and sys.stderr.isatty() and not (code or stop.is_set()):
            say(f"The job has ended. Its page stays at {daemon.url}/?job={job_id} until Ctrl-C.")
            while not (stop.wait(0.1) or daemon.failed.is_set()):
                pass
    if daemon.failed.is_set() or (code and not stop.is_set()):
        fail(f"the demo {'job' if code else 'daemon'} failed; its error is above", Exit.FAILED)
    _summarise(daemon, job_id)


def _open_daemon(settings: "Settings") -> "StandaloneDaemon":
    """Stays out of the way of a real daemon: uses a temporary folder, and free ports if needed."""
    from finitewatch.daemon.errors import AddressInUseError, StartError
    from finitewatch.daemon.standalone import StandaloneDaemon

    config, given = settings.config, settings.config.model_fields_set
    if "data_dir" not in given:
        folder = Path(tempfile.mkdtemp(prefix="finitewatch-demo-"))
        config = config.model_copy(update={"data_dir": folder})
    free = {"listen": "tcp://127.0.0.1:0", "http": "127.0.0.1:0"}
    try:
        try:
            return StandaloneDaemon(replace(settings, config=config))
        except AddressInUseError:
            free = {name: address for name, address in free.items() if name not in given}
            return StandaloneDaemon(replace(settings, config=config.model_copy(update=free)))
    except StartError as error:
        fail(error)


def _run_job(daemon: "StandaloneDaemon", job_id: str, seconds: float, stop: threading.Event) -> int:
    command = [sys.executable, "-P", "-m", "finitewatch.cli.demo_job"]
    arguments = [daemon.endpoint, job_id, str(seconds)]
    # In a new session the job does not get Ctrl-C, so this process can end it cleanly.
    with subprocess.Popen([*command, *arguments], start_new_session=True) as job:
        while job.poll() is None and not (stop.is_set() or daemon.failed.is_set()):
            time.sleep(0.1)
        job.terminate()
    return job.returncode


def _summarise(daemon: "StandaloneDaemon", job_id: str) -> None:
    from finitewatch.exporters.job_list import list_jobs
    from finitewatch.exporters.roofline_files import job_folder
    from finitewatch.reports.roofline.report import roofline_report

    snapshot = daemon.snapshots.snapshot
    job = next((job for job in list_jobs(snapshot) if job["job_id"] == job_id), None)
    if job is None or not job["records"]:
        say("The job was stopped before it ran a kernel.")
        return
    invalid = job["invalid_values"]
    print(
        f"\n{job['records']:,} records processed, {job['dropped_records']:,} dropped; "
        f"{sum(row['count'] for row in invalid):,} invalid values quarantined.\n"
    )
    if invalid:
        headers = ["metric", "kind", "cause", "count"]
        print_table(headers, ([row[key] for key in headers] for row in invalid), numbers=["count"])
        print()
    print_roofline(roofline_report(snapshot, job_id))
    say(f"\nThe picture stays at {job_folder(daemon.rooflines_folder, job_id) / 'latest.svg'}")
