"""The kinds of panel. Each has a description, a unit, and a text for when it has no data."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from textwrap import dedent
from typing import TypeVar

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import stat, table, timeseries, xychart
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models.dashboard import (
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
    ValueMap,
    ValueMappingResult,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from grafana.base import PROMETHEUS, url_of

_Panel = TypeVar("_Panel", stat.Panel, table.Panel, timeseries.Panel, xychart.Panel)
SEVERITY_COLORS = {"critical": "red", "warning": "orange", "ok": "green"}


@dataclass(frozen=True, slots=True)
class Column:
    field: str  # a label, or "Value", or with several queries "Value #A"
    title: str
    width: int | None = None
    unit: str | None = None


def query(expr: str, ref_id: str) -> Dataquery:
    return (
        Dataquery()
        .datasource(PROMETHEUS)
        .ref_id(ref_id)
        .editor_mode(QueryEditorMode.CODE)
        .expr(dedent(expr).strip())
    )


def table_query(expr: str, ref_id: str) -> Dataquery:
    return query(expr, ref_id).instant().format(PromQueryFormat.TABLE)


def latest(selector: str) -> str:
    """A job's series disappear when it expires, and an instant query would then find nothing."""
    return f"last_over_time({selector}[$__range])"


def latest_by(selector: str, labels: str) -> str:
    """One value for each set of `labels`, though each worker that had the job left a series."""
    return f"max by ({labels}) ({selector} or on ({labels}) {latest(selector)})"


def described(panel: _Panel, title: str, description: str, empty: str) -> _Panel:
    return panel.title(title).description(description).no_value(empty).datasource(PROMETHEUS)


def setting(name: str, value: object) -> DynamicConfigValue:
    return DynamicConfigValue(id_val=name, value=value)


def transformation(name: str, **settings: object) -> DataTransformerConfig:
    return DataTransformerConfig(id_val=name, options=settings)


def steps(base: str, *above: tuple[float, str]) -> ThresholdsConfig:
    rest = [Threshold(value, color) for value, color in above]
    return ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps([Threshold(None, base), *rest])


def log_scale(base: int) -> options.ScaleDistributionConfig:
    return options.ScaleDistributionConfig().type(common.ScaleDistribution.LOG).log(base)


def legend() -> options.VizLegendOptions:
    return options.VizLegendOptions().show_legend(True)


def number(
    title: str,
    description: str,
    expr: str,
    *,
    empty: str,
    unit: str = "short",
    colors: ThresholdsConfig | None = None,
) -> stat.Panel:
    return (
        described(stat.Panel(), title, description, empty)
        .with_target(query(expr, "A").instant())
        .unit(unit)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_scheme(FieldColor().mode(FieldColorModeId.THRESHOLDS))
        .thresholds(colors or steps("text"))
        .span(4)
        .height(4)
    )


def graph(
    title: str, description: str, series: Mapping[str, str], *, unit: str, empty: str
) -> timeseries.Panel:
    """`series` maps each legend to its query."""
    return (
        described(timeseries.Panel(), title, description, empty)
        .targets(
            [
                query(expr, ref_id).range().legend_format(name)
                for ref_id, (name, expr) in zip(ascii_uppercase, series.items(), strict=False)
            ]
        )
        .unit(unit)
        .legend(legend())
        .tooltip(
            options.VizTooltipOptions()
            .mode(common.TooltipDisplayMode.MULTI)
            .sort(common.SortOrder.DESCENDING)
        )
        .span(12)
        .height(8)
    )


def invalid_values(
    title: str, description: str, recorded: str, *labels: str, empty: str
) -> timeseries.Panel:
    """Bars of a rule's count per minute. Each is the peak of its step, so no burst is skipped."""
    name = " / ".join("{{" + label + "}}" for label in labels)
    expr = f"sum by ({', '.join(labels)}) (max_over_time({recorded}[$__interval])) > 0"
    description += " A bar is the highest count for one minute within its step."
    return (
        graph(title, description, {name: expr}, unit="cpm", empty=empty)
        .interval("1m")
        .draw_style(common.GraphDrawStyle.BARS)
        .fill_opacity(80)
        .stacking(options.StackingConfig().mode(common.StackingMode.NORMAL))
        .min(0)
    )


def rows(
    title: str,
    description: str,
    exprs: list[str],
    columns: list[Column],
    *,
    by: str,
    empty: str,
) -> table.Panel:
    """A row for each set of labels, highest `by` first. A job's id links to its dashboard."""
    panel = (
        described(table.Panel(), title, description, empty)
        .targets([table_query(*each) for each in zip(exprs, ascii_uppercase, strict=False)])
        .with_transformation(transformation("merge"))
        .with_transformation(transformation("sortBy", sort=[{"field": by, "desc": True}]))
        .with_transformation(
            transformation(
                "organize",
                includeByName={column.field: True for column in columns},
                indexByName={column.field: index for index, column in enumerate(columns)},
                renameByName={column.field: column.title for column in columns},
            )
        )
        .inspect(True)
        # The text for an empty table would otherwise fill each empty cell.
        .override_by_regexp("/.*/", [setting("noValue", "-")])
        .span(12)
        .height(8)
    )
    for column in columns:
        panel.override_by_name(column.title, _settings(column))
    return panel


def _settings(column: Column) -> list[DynamicConfigValue]:
    # Without the unit "string", Grafana formats a label such as "007" or "1e5" as a number.
    found = [setting("unit", column.unit or "string")]
    if column.width:
        found.append(setting("custom.width", column.width))
    if column.field == "job_id":
        url = url_of("job") + "&var-job=${__value.raw:percentencode}&${__url_time_range}"
        found.append(setting("links", [{"title": "Open this job", "url": url}]))
    if column.field == "severity":
        colors = {name: ValueMappingResult(color=color) for name, color in SEVERITY_COLORS.items()}
        found.append(setting("mappings", [ValueMap(colors)]))
        found.append(setting("custom.cellOptions", {"type": "color-text"}))
    return found
