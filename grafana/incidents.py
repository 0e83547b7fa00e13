"""Incidents, as a table and as annotations. `scope` is a label matcher that chooses the jobs."""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import AnnotationQuery

from grafana.base import PROMETHEUS
from grafana.panels import SEVERITY_COLORS, Column, latest, rows

SEVERITY = Column("severity", "Severity", 90)
LAST_EVIDENCE = Column("Value", "Last evidence", 140, "dateTimeFromNow")
SUMMARY = Column("summary", "Summary")
_ORIGIN = "state, summary, rank, node, gpu_uuid, step, phase, module, metric, kernel, certain"


def incident_table(title: str, description: str, scope: str, columns: list[Column]) -> table.Panel:
    info = f"finitewatch_incident_info{{{scope}}}"
    evidence = latest(f"finitewatch_incident_last_timestamp_seconds{{{scope}}}")
    # An incident leaves a series behind whenever its severity, state or origin changes. The
    # query takes the current series, or for an expired job the series that was scraped last.
    expr = f"""
        1000 * topk by (job_id, incident_id) (1,
          max by (job_id, incident_id, severity) (
            finitewatch_incident_last_timestamp_seconds{{{scope}}}
            or on (job_id, incident_id) {evidence}
          )
        )
        * on (job_id, incident_id) group_left ({_ORIGIN})
        sgn(topk by (job_id, incident_id) (1,
          {info}
          or on (job_id, incident_id) max_over_time(timestamp({info})[$__range:1m])
        ))
    """
    return rows(
        title, description, [expr], columns, by="Value", empty="No incident in this time range"
    ).span(24)


def incident_annotations(severity: str, scope: str) -> AnnotationQuery:
    """A region for as long as the incident's alert counts it as active."""
    active = f'incident:finitewatch_active:max{{severity="{severity}", {scope}}}'
    info = f"finitewatch_incident_info{{{scope}}}"
    return (
        AnnotationQuery()
        .name(f"{severity.title()} incidents")
        .datasource(PROMETHEUS)
        .icon_color(SEVERITY_COLORS[severity])
        .expr(
            f"max by (job_id, incident_id, summary) (max_over_time({info}[$__interval]))\n"
            f"and on (job_id, incident_id) max_over_time({active}[$__interval])"
        )
        .step("1m")
        .title_format("Job {{job_id}}")
        .text_format("{{summary}}")
    )
