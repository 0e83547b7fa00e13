"""`finitewatch check`."""

from finitewatch.cli import daemon_options as options
from finitewatch.cli.terminal import Format, FormatOption, print_rows, say


def check(
    config: options.ConfigFile = None,
    packs: options.Packs = None,
    insecure: options.Insecure = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Check a config and packs as the daemon would, and list their metrics."""
    from finitewatch.formula.printer import show

    _, catalog = options.load_settings(config, packs=packs, insecure=insecure)
    rules = catalog.for_unstated
    metrics = [metric for metric in rules.metrics.values() if not metric.built_in]
    rows = [
        {
            "metric": metric.name,
            "unit": metric.unit or None,
            "formula": show(metric.tree),
            "skipped": rules.not_streamable.get(metric.name),
        }
        for metric in metrics or rules.metrics.values()
    ]
    print_rows(form, "metrics", ["metric", "unit", "formula", "skipped"], rows)
    skipped = f"; the daemon skips {len(rules.not_streamable)}" * bool(rules.not_streamable)
    built_in = len(rules.metrics) - len(metrics)
    say(f"ok: {built_in} built-in metrics and {len(metrics)} of yours{skipped}")
