"""Whether the daemon keeps up, what it turns away, and how much room it has."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import ValueMap, ValueMappingResult

from grafana.board import board, label_variable
from grafana.panels import graph, number, steps

_CHOSEN = '{instance=~"$instance"}'
_NO_DAEMON = "No daemon"


def dashboard() -> Dashboard:
    instances = label_variable("instance", "finitewatch_build_info", "instance")
    built = (
        board("daemon", "The daemon's ingest rate, lag, refusals, drops, series and disk.", "6h")
        .with_variable(instances.multi(True).include_all(True))
        .with_panel(
            number(
                "Taking records",
                "No if it cannot write its data folder; `/-/ready` gives the cause.",
                f"min({_of('ready')})",
                empty=_NO_DAEMON,
                colors=steps("red", (1, "green")),
            ).mappings([_words("No", "Yes")])
        )
        .with_panel(
            number(
                "Last reload",
                "After a failed one, the daemon runs with its old settings.",
                f"min({_of('config_last_reload_successful')})",
                empty=_NO_DAEMON,
                colors=steps("orange", (1, "green")),
            ).mappings([_words("Failed", "Fine")])
        )
        .with_panel(
            number(
                "Uptime",
                "Since the latest start.",
                f"time() - max({_ours('process_start_time_seconds' + _CHOSEN)})",
                unit="s",
                empty=_NO_DAEMON,
            )
        )
        .with_panel(
            number(
                "Jobs",
                "Running, ended and silent jobs that have not expired.",
                f"sum({_of('jobs')})",
                empty=_NO_DAEMON,
            )
        )
        .with_panel(
            number(
                "Records set aside or lost",
                "Acknowledged, but not processed, since the data folder was made.",
                'sum(finitewatch_records_total{outcome=~"set_aside|lost", instance=~"$instance"})',
                empty=_NO_DAEMON,
                colors=steps("text", (1, "orange")),
            )
        )
        .with_panel(
            number(
                "Disk free",
                "By default the daemon stops taking records at 512 MiB.",
                f"min({_of('disk_free_bytes')})",
                unit="bytes",
                empty=_NO_DAEMON,
                colors=steps("red", (2**30, "orange"), (10 * 2**30, "green")),
            )
        )
    )
    for panel in (*_flow(), *_turned_away(), *_room()):
        built.with_panel(panel.min(0).span(8))
    return built


def _flow() -> list[timeseries.Panel]:
    return [
        graph(
            "Ingest rate",
            "Records processed, of kernels and of tensors.",
            {"processed": f"sum({_records('processed')})"},
            unit="recps",
            empty=_NO_DAEMON,
        ),
        graph(
            "Lag",
            "At each scrape, the age of the last entry processed, and of the last one committed. "
            "The first is up to a second when idle, and raises an alert above a minute.",
            {"processed": _age("processed"), "committed": _age("commit")},
            unit="s",
            empty=_NO_DAEMON,
        ),
        graph(
            "Backlog",
            "What is in the journal but not yet processed, and what waits unanswered for its turn.",
            {
                "in the journal": f"sum({_of('journal_lag_bytes')})",
                "waiting": f"sum({_of('waiting_bytes')})",
            },
            unit="bytes",
            empty=_NO_DAEMON,
        ),
    ]


def _turned_away() -> list[timeseries.Panel]:
    return [
        graph(
            "Refusals",
            "Refused messages by reason. Deferred ones are sent again; duplicates were had before.",
            {
                "{{reason}}": f"sum by (reason) ({_rate('refused_messages_total')}) > 0",
                "deferred": f"sum({_rate('deferred_messages_total')})",
                "duplicate": f"sum({_rate('duplicate_messages_total')})",
            },
            unit="mps",
            empty=_NO_DAEMON,
        ),
        graph(
            "Drops",
            "Records that clients dropped, or that the daemon refused, set aside or lost.",
            {"{{outcome}}": f"sum by (outcome) ({_records('dropped|refused|set_aside|lost')})"},
            unit="recps",
            empty=_NO_DAEMON,
        ),
        graph(
            "Denials and failures",
            "Strangers kept out, files that could not be written, and failed incident rules.",
            {
                "denied": f"sum({_rate('denied_requests_total')})",
                "failed write: {{file}}": f"sum by (file) ({_rate('write_failures_total')})",
                "failed rule": f"sum({_rate('incident_rule_failures_total')})",
            },
            unit="cps",
            empty=_NO_DAEMON,
        ),
    ]


def _room() -> list[timeseries.Panel]:
    return [
        graph(
            "Series",
            "Those that series.max_total caps, and the metric values that the caps leave out.",
            {
                "of jobs": f"sum({_of('job_series')})",
                "left out": f"sum({_of('omitted_metric_series')})",
            },
            unit="short",
            empty=_NO_DAEMON,
        ),
        graph(
            "Disk used",
            "The journal, and each table of history.",
            {
                "journal": f"sum({_of('journal_bytes')})",
                "{{table}}": f"sum by (table) ({_of('history_bytes')})",
            },
            unit="bytes",
            empty=_NO_DAEMON,
        ),
        graph(
            "Room on the disk",
            "On the data folder's file system.",
            {"{{instance}}": f"min by (instance) ({_of('disk_free_bytes')})"},
            unit="bytes",
            empty=_NO_DAEMON,
        ),
        graph(
            "CPU",
            "100% is one core.",
            {"{{instance}}": _ours(f"rate(process_cpu_seconds_total{_CHOSEN}[$__rate_interval])")},
            unit="percentunit",
            empty=_NO_DAEMON,
        ),
        graph(
            "Memory",
            "Resident.",
            {"{{instance}}": _ours(f"process_resident_memory_bytes{_CHOSEN}")},
            unit="bytes",
            empty=_NO_DAEMON,
        ),
        graph(
            "Scrape time",
            "It grows with the series. Past Prometheus's timeout the daemon counts as down.",
            {"{{instance}}": _ours(f"scrape_duration_seconds{_CHOSEN}")},
            unit="s",
            empty=_NO_DAEMON,
        ),
    ]


def _of(name: str) -> str:
    return f"finitewatch_{name}{_CHOSEN}"


def _ours(expr: str) -> str:
    """For series that other programs have too."""
    return f"{expr} and on (job, instance) finitewatch_build_info"


def _rate(name: str) -> str:
    """Unlike those of jobs, the daemon's counters are there from its start."""
    return f"rate({_of(name)}[$__rate_interval])"


def _records(outcomes: str) -> str:
    chosen = f'outcome=~"{outcomes}", instance=~"$instance"'
    return f"rate(finitewatch_records_total{{{chosen}}}[$__rate_interval])"


def _age(name: str) -> str:
    """Against time(), the age of the scrape would be added. 0 stands for "none yet"."""
    series = _of(f"{name}_timestamp_seconds")
    return f"clamp_min(max(timestamp({series}) - ({series} > 0)), 0)"


def _words(zero: str, one: str) -> ValueMap:
    return ValueMap({"0": ValueMappingResult(text=zero), "1": ValueMappingResult(text=one)})
