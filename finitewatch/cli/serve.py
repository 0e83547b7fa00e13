"""`finitewatch serve`."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import typer

from finitewatch.cli import daemon_options as options
from finitewatch.cli.terminal import Exit, fail
from finitewatch.process_tuning import raise_file_limit

if TYPE_CHECKING:
    from finitewatch.daemon.logs import DaemonLog
    from finitewatch.daemon.service import Service
    from finitewatch.daemon.settings import Settings

_log = logging.getLogger("finitewatch")


def serve(
    config: options.ConfigFile = None,
    listen: options.Listen = None,
    http: options.Http = None,
    data_dir: options.DataDir = None,
    packs: options.Packs = None,
    insecure: options.Insecure = False,
    role: options.RoleOption = None,
    workers: options.Workers = None,
) -> None:
    """Run the daemon. It needs no config. SIGHUP reloads the config, packs and keys."""
    stop, hang_up = options.stop_on_signals(), threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: hang_up.set())
    from finitewatch.daemon.errors import StartError
    from finitewatch.daemon.logs import DaemonLog
    from finitewatch.daemon.settings import load_settings
    from finitewatch.daemon.systemd import Notifier

    flags = {
        "listen": listen,
        "http": http,
        "data_dir": data_dir,
        "packs": packs,
        "insecure": insecure,
        "role": role and role.value,
        "workers": workers,
    }
    log, notifier = DaemonLog(), Notifier(os.environ)
    with log.buffered():
        settings = options.load_settings(config, **flags)
        _set_up_log(settings, log)
    raise_file_limit()
    try:
        with notifier.starting():
            daemon = _open_daemon(settings)
    except StartError as error:
        fail(error)
    daemon.health.suppressed_lines = lambda: log.suppressed
    with daemon:
        status = daemon.status
        _log.info("%s", daemon.summary)
        while not (stop.is_set() or daemon.failed.is_set()):
            if hang_up.is_set():
                hang_up.clear()
                notifier.reloading()
                _reload(daemon, partial(load_settings, config, flags), log)
            notifier.report(
                is_replaying=status.is_replaying,
                fault=status.why_not_ready,
                alive_at=daemon.alive_at,
            )
            time.sleep(0.1)
        notifier.stopping()
        _log.info("stopping")
    if daemon.failed.is_set():
        raise typer.Exit(Exit.FAILED)


def _open_daemon(settings: "Settings") -> "Service":
    if settings.config.workers > 1:
        from finitewatch.daemon.workers.daemon import DaemonWithWorkers

        return DaemonWithWorkers(settings)
    if settings.config.journal.backend == "files":
        from finitewatch.daemon.standalone import StandaloneDaemon

        return StandaloneDaemon(settings)
    if not all(map(find_spec, ("nats", "nkeys"))):
        fail("journal.backend: jetstream needs the `nats` extra; install finitewatch with [nats]")
    from finitewatch.daemon.cluster.daemon import ClusterDaemon

    return ClusterDaemon(settings)


def _reload(daemon: "Service", load: Callable[[], "Settings"], log: "DaemonLog") -> None:
    from finitewatch.yaml_file import SettingsError

    try:
        settings = load()
        daemon.apply(settings)
    except Exception as error:  # no content of those files may stop the daemon
        is_expected = isinstance(error, SettingsError)
        _log.error("the old settings stay: %s", error, exc_info=not is_expected)
        daemon.health.last_reload_worked = False
    else:
        _set_up_log(settings, log)
        _log.info("reloaded the config, packs and keys")
        daemon.health.last_reload_worked = True
    daemon.health.reloads["applied" if daemon.health.last_reload_worked else "failed"] += 1


def _set_up_log(settings: "Settings", log: "DaemonLog") -> None:
    log.install(settings.config.log)
    skipped = [(metric, reason) for metric, reason in settings.catalog.listing() if reason]
    for metric, reason in skipped:
        if metric.cell is None:
            _log.warning("metric %r is not computed: %s", metric.name, reason)
    if cells := sum(1 for metric, _ in skipped if metric.cell):
        _log.info("%d cells of the panels are for `analyze` only; `check` lists them", cells)
