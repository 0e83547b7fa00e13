"""One job: where its fault began, how it spread, and how fast its kernels run."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.common import GraphThresholdsStyleConfig
from grafana_foundation_sdk.builders.dashboard import Dashboard, QueryVariable, Row
from grafana_foundation_sdk.models.common import GraphThresholdsStyleMode, LineInterpolation

from grafana.base import new_dashboard, query_variable
from grafana.incidents import LAST_EVIDENCE, SEVERITY, SUMMARY, incident_annotations, incident_table
from grafana.panels import (
    Column,
    graph,
    invalid_values,
    latest_by,
    log_scale,
    number,
    rows,
    setting,
    steps,
)
from grafana.roofline import roofline

# A job id may be any text, and no format of Grafana makes a PromQL string of all: a backtick ends
# a raw string, `json` leaves a string as it is, and what the data source escapes by default depends
# on a feature toggle. `doublequote` misses only backslashes, so the variable's value doubles those.
_JOB = "job_id=${job:doublequote}"
_MAX_BACKSLASHES = 16  # label_replace cannot repeat, so its pattern has a group for each
# At the series cap, a job may lack any one of these.
_SERIES_WITH_JOB_ID = ("job_info", "incident_info", "kernel_records_total", "training_step")
_LABELS = {
    "training_step": "job_id",
    "skipped_steps_total": "job_id",
    "tensor_invalid_values_total": "node, phase, kind",
    "invalid_values_total": "node, metric, kind, cause",
    "kernel_records_total": "node",
    "dropped_records_total": "node",
    "kernel_seconds_total": "kernel",
    "kernel_launches_total": "kernel",
}
_LOW_HEADROOM = 4  # as in FinitewatchLowHeadroom
_NOT_WATCHED = "Not watched"


def dashboard() -> Dashboard:
    return (
        new_dashboard("job", "One job's incidents, invalid values, training and roofline.", "3h")
        .with_variable(_job_variable())
        .annotation(incident_annotations("critical", _JOB))
        .annotation(incident_annotations("warning", _JOB))
        .with_panel(
            incident_table(
                "What happened",
                "The job's incidents. `finitewatch explain` says how each spread, and what to do.",
                _JOB,
                [SEVERITY, Column("state", "State", 100), LAST_EVIDENCE, SUMMARY],
            ).height(5)
        )
        .with_panel(_origin())
        .with_panel(
            number(
                "Step",
                "The latest training step.",
                f"max({_latest('training_step')})",
                unit="locale",
                empty=_NOT_WATCHED,
            )
        )
        .with_panel(
            number(
                "Skipped steps",
                "Steps skipped for non-finite gradients. A loss scaler skips a few on purpose.",
                f"sum({_latest('skipped_steps_total')})",
                empty=_NOT_WATCHED,
            )
        )
        .with_panel(
            number(
                "Invalid tensor elements",
                "NaN and infinite elements since the job began, masks included.",
                f"sum({_latest('tensor_invalid_values_total')})",
                empty="None",
            )
        )
        .with_panel(
            number(
                "Invalid values",
                "Invalid values of counters and metrics since the job began.",
                f"sum({_latest('invalid_values_total')})",
                empty="None",
            )
        )
        .with_panel(
            number(
                "Kernel records",
                "Kernel records processed since the job began.",
                f"sum({_latest('kernel_records_total')})",
                empty="None",
            )
        )
        .with_panel(
            number(
                "Dropped records",
                "Records that the job's clients had no room for. With any, counts are too low.",
                f"sum({_latest('dropped_records_total')})",
                empty="None",
                colors=steps("text", (1, "orange")),
            )
        )
        .with_row(Row("Invalid values"))
        .with_panel(
            invalid_values(
                "Invalid tensor elements by node",
                "In watched and observed tensors. Attention masks count as neginf.",
                f"job_id_node_kind_phase:finitewatch_tensor_invalid_values:increase1m{{{_JOB}}}",
                "node",
                "kind",
                empty="No NaN or Inf in tensors",
            ).span(8)
        )
        .with_panel(
            invalid_values(
                "Invalid values by node",
                "Of counters and metrics.",
                f"job_id_node_kind_cause:finitewatch_invalid_values:increase1m{{{_JOB}}}",
                "node",
                "kind",
                empty="No invalid counters or metrics",
            ).span(8)
        )
        .with_panel(_by_metric().span(8))
        .with_row(Row("Training"))
        .with_panel(_loss_scale())
        .with_panel(_headroom())
        .with_panel(_stragglers())
        .with_row(Row("Kernels"))
        .with_panel(roofline(_JOB).span(14).height(14))
        .with_panel(_top_kernels().span(10).height(14))
    )


def _job_variable() -> QueryVariable:
    pattern = r"([^\\]*)(\\?)" * _MAX_BACKSLASHES + r"([^\\]*)"
    doubled = "".join(f"${n}" * (2 - n % 2) for n in range(1, 2 * _MAX_BACKSLASHES + 2))
    ids = " or ".join(
        f"group by (job_id) (last_over_time(finitewatch_{name}[$__range]))"
        for name in _SERIES_WITH_JOB_ID
    )
    query = f'query_result(label_replace({ids}, "quoted", "{doubled}", "job_id", `{pattern}`))'
    return query_variable("job", query).regex('/job_id="(?<text>.*)", ?quoted="(?<value>.*)"}/')


def _latest(name: str) -> str:
    return latest_by(f"finitewatch_{name}{{{_JOB}}}", _LABELS[name])


def _origin() -> table.Panel:
    return incident_table(
        "Origin",
        "Where each incident began. A late rank may still correct one that is not certain.",
        _JOB,
        [
            SEVERITY,
            Column("rank", "Rank", 70),
            Column("step", "Step", 90),
            Column("phase", "Phase", 100),
            Column("module", "Module"),
            Column("metric", "Metric"),
            Column("kernel", "Kernel"),
            Column("node", "Node"),
            Column("gpu_uuid", "GPU"),
            Column("certain", "Certain", 80),
        ],
    ).height(5)


def _by_metric() -> table.Panel:
    return rows(
        "Invalid values by metric",
        "Since the job began.",
        [f"sum by (metric, kind, cause) ({_latest('invalid_values_total')})"],
        [
            Column("metric", "Metric"),
            Column("kind", "Kind", 110),
            Column("cause", "Cause", 110),
            Column("Value", "Values", 80, "short"),
        ],
        by="Value",
        empty="No invalid counters or metrics",
    )


def _loss_scale() -> timeseries.Panel:
    return (
        graph(
            "Loss scale and skipped steps",
            "A scale that keeps falling while the skips add up is a run that no longer learns.",
            {
                "loss scale": f"max(finitewatch_loss_scale{{{_JOB}}})",
                "skipped steps": f"max(finitewatch_skipped_steps_total{{{_JOB}}})",
            },
            unit="short",
            empty="This job's training is not watched",
        )
        .line_interpolation(LineInterpolation.STEP_AFTER)
        .override_by_query(
            "A",
            [setting("unit", "none"), setting("custom.scaleDistribution", log_scale(2).build())],
        )
        .override_by_query(
            "B",
            [setting("custom.axisPlacement", "right"), setting("min", 0), setting("decimals", 0)],
        )
    )


def _headroom() -> timeseries.Panel:
    return (
        graph(
            "Headroom",
            "How many times the tightest tensor can grow before its dtype overflows. "
            f"Under {_LOW_HEADROOM}, float16 raises an alert.",
            {"{{dtype}}": f"min by (dtype) (finitewatch_headroom_ratio{{{_JOB}}})"},
            unit="sci",
            empty="This job's tensors are not watched",
        )
        .decimals(1)
        .scale_distribution(log_scale(10))
        .axis_soft_min(1)
        .thresholds(steps("red", (_LOW_HEADROOM, "transparent")))
        .thresholds_style(GraphThresholdsStyleConfig().mode(GraphThresholdsStyleMode.AREA))
    )


def _stragglers() -> timeseries.Panel:
    ratio = f"max by (rank, node, measure) (finitewatch_straggler_ratio{{{_JOB}}})"
    return (
        graph(
            "Stragglers",
            "How many times as long as its peers a steadily slower rank takes for the same work, "
            "in its kernels or in its steps. Waiting in collectives is left out.",
            {"rank {{rank}} on {{node}}, {{measure}}": ratio},
            unit="short",
            empty="No rank is slower than its peers",
        )
        .min(1)
        .span(24)
        .height(6)
    )


def _top_kernels() -> table.Panel:
    seconds = f"sum by (kernel) ({_latest('kernel_seconds_total')})"
    top = f"topk(20, {seconds})"
    return rows(
        "Top kernels",
        "The 20 with the most recorded time since the job began. Those past the series cap "
        "add up under `other`.",
        [
            top,
            f"{top} / scalar(sum({seconds}))",
            f"sum by (kernel) ({_latest('kernel_launches_total')}) and on (kernel) {top}",
        ],
        [
            Column("kernel", "Kernel"),
            Column("Value #A", "Time", 90, "s"),
            Column("Value #B", "Share", 80, "percentunit"),
            Column("Value #C", "Launches", 100, "short"),
        ],
        by="Value #A",
        empty="This job sent no timed kernels",
    )
