"""The `finitewatch` command. Each subcommand imports what it needs when it runs."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from finitewatch.agent.client.identity import drop_inherited
from finitewatch.cli.analyze import analyze
from finitewatch.cli.ceilings import ceilings
from finitewatch.cli.check import check
from finitewatch.cli.compare import compare
from finitewatch.cli.demo import demo
from finitewatch.cli.explain import explain
from finitewatch.cli.keygen import keygen
from finitewatch.cli.node import node
from finitewatch.cli.query import query
from finitewatch.cli.replay import replay
from finitewatch.cli.roofline import roofline
from finitewatch.cli.run import run
from finitewatch.cli.scan import scan
from finitewatch.cli.send import send
from finitewatch.cli.serve import serve
from finitewatch.cli.status import status
from finitewatch.process_tuning import tune_for_daemon, tune_libraries


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"finitewatch {version('finitewatch')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Streaming NaN/Inf telemetry and live rooflines for GPU clusters."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for kernel names in an ASCII locale
    drop_inherited(os.environ)
    if sys.argv[1:2] in (["analyze"], ["roofline"], ["compare"], ["send"]):
        tune_libraries()
    elif sys.argv[1:2] == ["serve"]:
        tune_for_daemon()
    make_app()(prog_name="finitewatch")


def make_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        context_settings={"help_option_names": ["-h", "--help"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.command(context_settings={"allow_interspersed_args": False})(run)
    for command in (
        status,
        explain,
        replay,
        query,
        serve,
        node,
        demo,
        send,
        analyze,
        roofline,
        compare,
        scan,
        ceilings,
        check,
        keygen,
    ):
        app.command()(command)
    return app
