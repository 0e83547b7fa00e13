"""`finitewatch analyze`."""

from typing import Annotated

import typer

from finitewatch.cli import capture_options as options
from finitewatch.cli.daemon_api import DEFAULT_URL, Url, fetch
from finitewatch.cli.daemon_options import Packs
from finitewatch.cli.render.metric_summary import say_summary
from finitewatch.cli.render.metric_tables import print_metrics
from finitewatch.cli.terminal import Format, FormatOption, fail
from finitewatch.metrics.packs.norm import Norm
from finitewatch.reports.analysis.selection import By, Selection


def analyze(
    path: options.CapturePath = None,
    packs: Packs = None,
    by: Annotated[
        By | None,
        typer.Option(help="What to aggregate over.", show_default="all, or dispatch if given"),
    ] = None,
    kernels: options.Kernels = None,
    dispatches: Annotated[
        list[int] | None,
        typer.Option(
            "--dispatch", metavar="ID", min=0, max=2**63 - 1, help="Only this launch. Repeatable."
        ),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="TEXT",
            help="Only metrics and counters whose name has this, or a panel's number. Repeatable.",
        ),
    ] = None,
    norm: Annotated[
        Norm | None,
        typer.Option(help="What AMD's panels divide counts by.", show_default=Norm.PER_KERNEL),
    ] = None,
    facts: options.Facts = None,
    decimal: options.DecimalOption = None,
    job_ids: options.JobIds = None,
    url: Url = DEFAULT_URL,
    form: FormatOption = Format.TABLE,
) -> None:
    """Show the metrics of a profiler's capture. It needs no daemon."""
    job_id = options.one_source(
        path, job_ids, pack=packs, dispatch=dispatches, norm=norm, set=facts, decimal=decimal
    )
    by = by or (By.DISPATCH if dispatches else By.ALL)
    if path is None:
        if by is By.DISPATCH:
            fail("--by dispatch goes with a PATH; the daemon keeps sums by kernel")
        query = {"by": [by.value], "kernel": kernels or [], "metric": metrics or []}
        report = fetch(url, job_id, "metrics", query)
    else:
        from finitewatch.reports.analysis import captures

        selection = Selection(by, kernels or (), dispatches or (), metrics or ())
        with options.open_capture(path, decimal, facts) as (capture, context):
            catalog = captures.catalog_for(capture, packs or (), context, norm or Norm.PER_KERNEL)
            report = captures.analyze(capture, catalog, selection, context)
    print_metrics(report, by, form)
    say_summary(report, by)
