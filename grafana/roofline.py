"""A log-log roofline from the core XY chart.

Two queries give the x and the y of every point, under the same two labels. `series` says which
line or set of points it belongs to, and `point` which kernel it is, or which end of a line. On log
axes a roof is straight, so its two ends are enough.
"""

from dataclasses import dataclass

from grafana_foundation_sdk.builders import xychart
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models.dashboard import FieldColorModeId
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

from grafana.panels import (
    described,
    latest_by,
    legend,
    log_scale,
    setting,
    table_query,
    transformation,
)

_MARGIN = 4  # how many times further out than any kernel or ridge the roofs reach
_EMPTY = "unknown: this job sent no kernel with FLOPs, bytes and a duration"
_X, _Y = "/^Intensity/", "/^Rate/"


@dataclass(frozen=True, slots=True)
class _Points:
    x: str
    y: str
    series_from: str  # the label that the series' name is made from
    series: str  # the series' name, in which $1 is that label's value
    end: str | None = None  # which end of a line this is, or None for a kernel's point


def roofline(scope: str) -> xychart.Panel:
    points = _points(scope)
    return (
        described(
            xychart.Panel(),
            "Roofline",
            "The latest point of up to 20 kernels with the most time, at each memory level. "
            "Hover over a point for its kernel. The lines are the GPU's peaks, if they are known.",
            "-",
        )
        .with_target(table_query(_union([_labelled(each.x, each) for each in points]), "X"))
        .with_target(table_query(_union([_labelled(each.y, each) for each in points]), "Y"))
        .with_transformation(transformation("merge"))
        .with_transformation(transformation("sortBy", sort=[{"field": "series"}]))
        .with_transformation(
            transformation(
                "organize",
                excludeByName={"Time": True},
                renameByName={"Value #X": "Intensity", "Value #Y": "Rate"},
            )
        )
        .with_transformation(transformation("partitionByValues", fields=["series"]))
        .mapping(SeriesMapping.AUTO)
        .series(
            [
                xychart.XYSeriesConfig()
                .x(xychart.XychartXYSeriesConfigX().matcher(_named(_X)))
                .y(xychart.XychartXYSeriesConfigY().matcher(_named(_Y)))
            ]
        )
        .show(XYShowMode.POINTS)
        .point_size(xychart.XychartFieldConfigPointSize().fixed(10))
        .color_scheme(FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .scale_distribution(log_scale(10))
        .legend(legend())
        .override_by_regexp(
            _X, [setting("unit", "short"), setting("custom.axisLabel", "FLOPs per byte")]
        )
        .override_by_regexp(
            _Y, [setting("unit", "flops"), setting("custom.axisLabel", "FLOPs per second")]
        )
        .override_by_regexp("/^Rate (roof|unknown:) /", [setting("custom.show", XYShowMode.LINES)])
    )


def _points(scope: str) -> list[_Points]:
    def gauge(name: str, labels: str) -> str:
        return latest_by(f"finitewatch_{name}{{{scope}}}", labels)

    intensity = gauge("roofline_flops_per_byte", "kernel, level")
    rate = gauge("roofline_flops_per_second", "kernel")
    bandwidth = gauge("roof_bytes_per_second", "level")
    peak = gauge("roof_flops_per_second", "precision")

    # A roof may lack either its peaks or its bandwidths. The other then runs from edge to edge.
    left = f"min({intensity} or min({peak}) / max({bandwidth})) / {_MARGIN}"
    right = f"max({intensity} or max({peak}) / min({bandwidth})) * {_MARGIN}"
    top = f"max({peak}) or max({bandwidth}) * ({right})"
    ridge = f"{peak} / on () group_left () max({bandwidth})"

    def each_of(roofs: str, value: str) -> str:
        return f"sgn({roofs}) * scalar({value})"

    return [
        _Points(intensity, f"sgn({intensity}) * on (kernel) group_left () {rate}", "level", "$1"),
        _Points(
            each_of(bandwidth, left), f"{bandwidth} * scalar({left})", "level", "roof $1", "start"
        ),
        _Points(f"scalar({top}) / {bandwidth}", each_of(bandwidth, top), "level", "roof $1", "end"),
        _Points(f"{ridge} or {each_of(peak, left)}", peak, "precision", "roof $1", "start"),
        _Points(each_of(peak, right), peak, "precision", "roof $1", "end"),
        # With no series the XY chart says only "Err". A line of one point draws nothing, and
        # its name in the legend says why.
        _Points(f"absent({intensity})", f"absent({intensity})", "level", _EMPTY, "none"),
    ]


def _labelled(expr: str, points: _Points) -> str:
    series = f'"series", "{points.series}", "{points.series_from}", "(.*)"'
    point = f'"point", "{points.end or "$1"}", "kernel", "(.*)"'
    return f"label_replace(label_replace(\n    {expr},\n  {series}), {point})"


def _union(exprs: list[str]) -> str:
    return "max by (series, point) (\n  " + "\n  or ".join(exprs) + "\n)"


def _named(pattern: str) -> xychart.MatcherConfig:
    return xychart.MatcherConfig().id("byRegexp").options(pattern)
