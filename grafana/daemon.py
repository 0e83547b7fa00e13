"""The daemon's throughput, its refusals and drops, and its use of resources."""

from functools import partial

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models.dashboard import ValueMap, ValueMappingResult

from grafana.base import NO_DAEMON, label_variable, new_dashboard
from grafana.panels import graph, number, steps

_INSTANCE = '{instance=~"$instance"}'
_number = partial(number, empty=NO_DAEMON)
_graph = partial(graph, empty=NO_DAEMON)


def dashboard() -> Dashboard:
    instances = label_variable("instance", "finitewatch_build_info", "instance")
    built = (
        new_dashboard(
            "daemon", "The daemon's ingest rate, lag, refusals, drops, series and disk.", "6h"
        )
        .with_variable(instances.multi(True).include_all(True))
        .with_panel(
            _number(
                "Taking records",
                "No if it cannot write its data folder; `/-/ready` gives the cause.",
                f"min({_series('ready')})",
                colors=steps("red", (1, "green")),
            ).mappings([_boolean_texts("No", "Yes")])
        )
        .with_panel(
            _number(
                "Last reload",
                "After a failed one, the daemon runs with its old settings.",
                f"min({_series('config_last_reload_successful')})",
                colors=steps("orange", (1, "green")),
            ).mappings([_boolean_texts("Failed", "Fine")])
        )
        .with_panel(
            _number(
                "Uptime",
                "Since the latest start.",
                f"time() - max({_own('process_start_time_seconds' + _INSTANCE)})",
                unit="s",
            )
        )
        .with_panel(
            _number(
                "Jobs",
                "Running, ended and silent jobs that have not expired.",
                f"sum({_series('jobs')})",
            )
        )
        .with_panel(
            _number(
                "Records set aside or lost",
                "Acknowledged, but not processed, since the data folder was made.",
                'sum(finitewatch_records_total{outcome=~"set_aside|lost", instance=~"$instance"})',
                colors=steps("text", (1, "orange")),
            )
        )
        .with_panel(
            _number(
                "Disk free",
                "By default the daemon stops taking records at 512 MiB.",
                f"min({_series('disk_free_bytes')})",
                unit="bytes",
                colors=steps("red", (2**30, "orange"), (10 * 2**30, "green")),
            )
        )
    )
    for panel in (*_throughput_panels(), *_rejection_panels(), *_resource_panels()):
        built.with_panel(panel.min(0).span(8))
    return built


def _throughput_panels() -> list[timeseries.Panel]:
    return [
        _graph(
            "Ingest rate",
            "Records processed, of kernels and of tensors.",
            {"processed": f"sum({_records('processed')})"},
            unit="recps",
        ),
        _graph(
            "Lag",
            "At each scrape, the age of the last entry processed, and of the last one committed. "
            "The first is up to a second when idle, and raises an alert above a minute.",
            {"processed": _age("processed"), "committed": _age("commit")},
            unit="s",
        ),
        _graph(
            "Backlog",
            "What is in the journal but not yet processed, and what waits unanswered for its turn.",
            {
                "in the journal": f"sum({_series('journal_lag_bytes')})",
                "waiting": f"sum({_series('waiting_bytes')})",
            },
            unit="bytes",
        ),
    ]


def _rejection_panels() -> list[timeseries.Panel]:
    return [
        _graph(
            "Refusals",
            "Refused messages by reason. Deferred ones are sent again; duplicates were had before.",
            {
                "{{reason}}": f"sum by (reason) ({_rate('refused_messages_total')}) > 0",
                "deferred": f"sum({_rate('deferred_messages_total')})",
                "duplicate": f"sum({_rate('duplicate_messages_total')})",
            },
            unit="mps",
        ),
        _graph(
            "Drops",
            "Records that clients dropped, or that the daemon refused, set aside or lost.",
            {"{{outcome}}": f"sum by (outcome) ({_records('dropped|refused|set_aside|lost')})"},
            unit="recps",
        ),
        _graph(
            "Denials and failures",
            "Strangers kept out, files that could not be written, and failed incident rules.",
            {
                "denied": f"sum({_rate('denied_requests_total')})",
                "failed write: {{file}}": f"sum by (file) ({_rate('write_failures_total')})",
                "failed rule": f"sum({_rate('incident_rule_failures_total')})",
            },
            unit="cps",
        ),
    ]


def _resource_panels() -> list[timeseries.Panel]:
    return [
        _graph(
            "Series",
            "Those that series.max_total caps, and the metric values that the caps leave out.",
            {
                "of jobs": f"sum({_series('job_series')})",
                "left out": f"sum({_series('omitted_metric_series')})",
            },
            unit="short",
        ),
        _graph(
            "Disk used",
            "The journal, and each table of history.",
            {
                "journal": f"sum({_series('journal_bytes')})",
                "{{table}}": f"sum by (table) ({_series('history_bytes')})",
            },
            unit="bytes",
        ),
        _graph(
            "Room on the disk",
            "On the data folder's file system.",
            {"{{instance}}": f"min by (instance) ({_series('disk_free_bytes')})"},
            unit="bytes",
        ),
        _graph(
            "CPU",
            "100% is one core.",
            {"{{instance}}": _own(f"rate(process_cpu_seconds_total{_INSTANCE}[$__rate_interval])")},
            unit="percentunit",
        ),
        _graph(
            "Memory",
            "Resident.",
            {"{{instance}}": _own(f"process_resident_memory_bytes{_INSTANCE}")},
            unit="bytes",
        ),
        _graph(
            "Scrape time",
            "It grows with the series. Past Prometheus's timeout the daemon counts as down.",
            {"{{instance}}": _own(f"scrape_duration_seconds{_INSTANCE}")},
            unit="s",
        ),
    ]


def _series(name: str) -> str:
    return f"finitewatch_{name}{_INSTANCE}"


def _own(expr: str) -> str:
    """Keeps only finitewatch's targets, for series that other programs have too."""
    return f"{expr} and on (job, instance) finitewatch_build_info"


def _rate(name: str) -> str:
    """rate() works here because the daemon's counters, unlike a job's, exist from the start."""
    return f"rate({_series(name)}[$__rate_interval])"


def _records(outcomes: str) -> str:
    chosen = f'outcome=~"{outcomes}", instance=~"$instance"'
    return f"rate(finitewatch_records_total{{{chosen}}}[$__rate_interval])"


def _age(name: str) -> str:
    """Uses timestamp(), since time() would add the scrape's age. A value of 0 means none yet."""
    series = _series(f"{name}_timestamp_seconds")
    return f"clamp_min(max(timestamp({series}) - ({series} > 0)), 0)"


def _boolean_texts(zero: str, one: str) -> ValueMap:
    return ValueMap({"0": ValueMappingResult(text=zero), "1": ValueMappingResult(text=one)})
