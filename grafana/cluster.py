"""Which jobs are in trouble, and whether a GPU is to blame."""

from grafana_foundation_sdk.builders import stat, table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from grafana.base import NO_DAEMON, new_dashboard
from grafana.incidents import LAST_EVIDENCE, SEVERITY, SUMMARY, incident_annotations, incident_table
from grafana.panels import SEVERITY_COLORS, Column, graph, invalid_values, number, rows, steps

_EVERY_JOB = 'job_id!=""'
_JOB = Column("job_id", "Job")
_SUSPECTS = "gpu_uuid_node:finitewatch_origin_jobs:count7d >= 2"


def dashboard() -> Dashboard:
    return (
        new_dashboard("cluster", "Jobs by severity, their invalid values, and suspect GPUs.", "6h")
        .annotation(incident_annotations("critical", _EVERY_JOB))
        .annotation(incident_annotations("warning", _EVERY_JOB).enable(False))
        .with_panel(_jobs_of("critical", "Critical jobs"))
        .with_panel(_jobs_of("warning", "Jobs with warnings"))
        .with_panel(
            number(
                "Healthy jobs",
                "Jobs with no incident, including those that have ended and not yet expired.",
                # At the series cap, healthy jobs lack finitewatch_job_info, so subtract.
                "sum(finitewatch_jobs)"
                ' - (count(finitewatch_job_info{severity!="ok"}) or vector(0))',
                empty=NO_DAEMON,
                colors=steps("text", (1, "green")),
            )
        )
        .with_panel(
            number(
                "Running jobs",
                "Jobs that are still sending.",
                'sum(finitewatch_jobs{state="running"})',
                empty=NO_DAEMON,
            )
        )
        .with_panel(
            _count(
                "Jobs with a silent rank",
                "Jobs in which a process stopped without a goodbye.",
                "finitewatch_silent_senders",
                "orange",
            )
        )
        .with_panel(
            _count(
                "Suspect GPUs",
                "GPUs on which the NaNs of two or more jobs began in the last seven days.",
                _SUSPECTS,
                "red",
            )
        )
        .with_panel(
            incident_table(
                "Incidents",
                "Those served in this time range, latest evidence first.",
                _EVERY_JOB,
                [
                    Column("job_id", "Job", 180),
                    SEVERITY,
                    Column("state", "State", 100),
                    LAST_EVIDENCE,
                    Column("node", "Node", 140),
                    SUMMARY,
                ],
            )
        )
        .with_panel(_jobs())
        .with_panel(_suspect_gpus())
        .with_panel(
            invalid_values(
                "Invalid values by kind and cause",
                "Of counters and metrics. A steady zero_division is usual in a profiler's metrics.",
                "job_id_node_kind_cause:finitewatch_invalid_values:increase1m",
                "kind",
                "cause",
                empty="No invalid counters or metrics",
            )
        )
        .with_panel(
            invalid_values(
                "Invalid tensor elements by kind and phase",
                "In watched and observed tensors. Attention masks count as neginf.",
                "job_id_node_kind_phase:finitewatch_tensor_invalid_values:increase1m",
                "kind",
                "phase",
                empty="No NaN or Inf in tensors",
            )
        )
        .with_panel(
            graph(
                "Jobs by state",
                "Ended and silent jobs count until they expire.",
                {"{{state}}": "sum by (state) (finitewatch_jobs)"},
                unit="short",
                empty=NO_DAEMON,
            )
            .min(0)
            .decimals(0)
            .span(24)
            .height(6)
        )
    )


def _jobs_of(severity: str, title: str) -> stat.Panel:
    return _count(
        title,
        f"Jobs whose gravest incident has the severity {severity}, until they expire.",
        f'finitewatch_job_info{{severity="{severity}"}}',
        SEVERITY_COLORS[severity],
    )


def _count(title: str, description: str, series: str, color: str) -> stat.Panel:
    """Shows 0 only while a daemon or worker answers, so that an outage does not look healthy."""
    expr = f"count({series}) or 0 * count(finitewatch_jobs)"
    return number(title, description, expr, empty=NO_DAEMON, colors=steps("text", (1, color)))


def _jobs() -> table.Panel:
    priority = """
        max by (job_id, severity, state) (
          4 * finitewatch_job_info{severity="critical"}
          or 3 * finitewatch_job_info{severity="warning"}
          or 2 * finitewatch_job_info{state="silent"}
          or finitewatch_job_info
        )
    """
    return rows(
        "Jobs by severity",
        "The jobs that the daemon serves at the end of the time range, gravest first.",
        [priority],
        [_JOB, SEVERITY, Column("state", "State", 100)],
        by="Value",
        empty="No jobs. Start one with finitewatch run",
    )


def _suspect_gpus() -> table.Panel:
    each_job = f"""
        sgn(last_over_time(gpu_uuid_node_job_id:finitewatch_origin:count[7d]))
        * on (gpu_uuid, node) group_left () ({_SUSPECTS})
    """
    return rows(
        "Jobs whose NaNs began on a suspect GPU",
        "GPUs that were the certain origin in two or more jobs in seven days, bad input aside. "
        "Unrelated jobs point at the hardware; reruns of one script may not.",
        [each_job],
        [
            Column("gpu_uuid", "GPU"),
            Column("node", "Node", 120),
            Column("Value", "Jobs on it", 100, "short"),
            _JOB,
        ],
        by="Value",
        empty="No GPU was the origin in two jobs",
    )
