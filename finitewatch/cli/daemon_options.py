"""The options of the commands that run or check a daemon."""

import signal
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finitewatch.cli.terminal import fail
from finitewatch.wire.limits import DEFAULT_ENDPOINT, DEFAULT_HTTP

if TYPE_CHECKING:
    from finitewatch.daemon.config import Config
    from finitewatch.packs.catalog import Catalog

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings.")
]
Listen = Annotated[
    str | None,
    typer.Option(metavar="ENDPOINT", help="Where jobs connect.", show_default=DEFAULT_ENDPOINT),
]
Http = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where metrics are served.", show_default=DEFAULT_HTTP),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER",
        help="Where the journal and the rooflines go.",
        show_default="~/.local/state/finitewatch",
    ),
]
Packs = Annotated[
    list[Path] | None,
    typer.Option(
        "--pack",
        metavar="PACK",
        help="A metric pack, or a folder of packs or of AMD's panels. Repeatable.",
    ),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Listen beyond loopback, with no authentication.")
]


def load_settings(config_file: Path | None, **flags: Any) -> tuple["Config", "Catalog"]:
    from finitewatch.daemon.config import load_config
    from finitewatch.packs.catalog import load_catalog
    from finitewatch.settings.yaml_file import SettingsError

    try:
        config = load_config(config_file, flags)
        return config, load_catalog(config.packs)
    except SettingsError as error:
        fail(error)


def stop_on_signals() -> threading.Event:
    """Poll the event with `is_set`: a handler that interrupted `wait` could deadlock with it."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop
