"""`finitewatch serve`."""

import logging
import time

import typer

from finitewatch.cli import daemon_options as options
from finitewatch.cli.terminal import Exit, fail, log_to_stderr

_log = logging.getLogger(__name__)


def serve(
    config: options.ConfigFile = None,
    listen: options.Listen = None,
    http: options.Http = None,
    data_dir: options.DataDir = None,
    packs: options.Packs = None,
    insecure: options.Insecure = False,
) -> None:
    """Run the daemon. It needs no config."""
    stop = options.stop_on_signals()
    from finitewatch.daemon.daemon import Daemon
    from finitewatch.daemon.errors import StartError

    settings, catalog = options.load_settings(
        config, listen=listen, http=http, data_dir=data_dir, packs=packs, insecure=insecure
    )
    log_to_stderr()
    skipped = [(metric, reason) for metric, reason in catalog.listing() if reason]
    for metric, reason in skipped:
        if metric.cell is None:
            _log.warning("metric %r is not computed: %s", metric.name, reason)
    if cells := sum(1 for metric, _ in skipped if metric.cell):
        _log.info("%d cells of the panels are for `analyze` only; `check` lists them", cells)
    try:
        daemon = Daemon(settings, catalog)
    except StartError as error:
        fail(error)
    with daemon:
        _log.info(
            "taking records on %s, serving %s, data in %s",
            daemon.endpoint,
            daemon.url,
            settings.data_dir,
        )
        while not (stop.is_set() or daemon.failed.is_set()):
            time.sleep(0.1)
        _log.info("stopping")
    if daemon.failed.is_set():
        raise typer.Exit(Exit.FAILED)
