"""Draws a roofline report. Matplotlib is slow and not thread-safe: the daemon uses a process."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from finitewatch.reports.roofline import captions
from finitewatch.reports.roofline.captions import LEVEL_NAMES, Json
from finitewatch.reports.roofline.verdicts import bound_in_brief

# Okabe and Ito's colours, each with its own shape for colour-blind readers.
_STYLES = {
    "dram": ("#0072B2", "o"),
    "l2": ("#E69F00", "s"),
    "l1": ("#009E73", "^"),
    "lds": ("#CC79A7", "D"),
}
# Levels often move the same bytes, so each marker is small enough to show inside the one before.
_AREAS = {"dram": 1.0, "l2": 0.36, "l1": 0.2, "lds": 0.1}
_INK, _FAINT, _ALARM = "#222222", "#666666", "#C00000"
_WIDTH, _PLOT_HEIGHT, _LINE = 12.0, 6.0, 0.19  # inches
_NUMBERED, _REASONS, _NAMES_PER_REASON = 12, 8, 3
_SUMMARY_CHARS = 135
_AXIS_LIMIT = 1e60  # Matplotlib's log ticks overflow near a float's limits

_Line = tuple[str, str, bool]  # text, colour, is a heading


def draw(report: Json, image_format: str) -> bytes:
    drawn = [k for k in report["kernels"] if any(map(_is_drawn, k["levels"].values()))]
    numbered = sorted(drawn, key=lambda kernel: kernel["rank"])[:_NUMBERED]
    lines = [(line, _INK, True) for line in textwrap.wrap(report["summary"], _SUMMARY_CHARS)]
    lines += [("", _INK, False)] * bool(lines)
    lines += _kernel_list(numbered, len(drawn)) + _excluded_list(report["kernels"])
    below = 0.75 + _LINE * len(lines)
    height = _PLOT_HEIGHT + below + 0.85
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(_WIDTH, height))
        axes = figure.add_axes((0.095, below / height, 0.72, _PLOT_HEIGHT / height))
        _set_up_axes(axes, drawn, report["ceilings"])
        applying = next((k["nearest_roof"] for k in numbered[:1] if k["bound"]), None)
        _draw_roofs(axes, report["ceilings"], applying)
        tooltips = _draw_points(axes, drawn, report["ceilings"].get("bandwidth", {}))
        _label_points(axes, numbered)
        _draw_titles(figure, report, height)
        for index, (text, colour, is_heading) in enumerate(lines):
            font = {"weight": "bold", "size": 9.5} if is_heading else {"family": "monospace"}
            y = (below - 0.75 - _LINE * index) / height
            figure.text(0.03, y, text, {"size": 8, "color": colour} | font)
        output = io.BytesIO()
        figure.savefig(output, format=image_format, dpi=120)
    image = output.getvalue()
    return _with_tooltips(image, tooltips) if image_format == "svg" else image


def _is_drawn(point: Json) -> bool:
    return point["excluded"] is None


def _clip(value: float) -> float:
    return min(max(value, 1 / _AXIS_LIMIT), _AXIS_LIMIT)


def _draw_titles(figure: Figure, report: Json, height: float) -> None:
    on = f" on {captions.shorten(report['gpu_model'], 40)}" if report["gpu_model"] else ""
    title = f"Roofline of job {captions.shorten(report['job_id'], 50)}{on}"
    ceilings = report["ceilings"]
    roof = "No roof is known for this machine; `finitewatch ceilings` measures one."
    if ceilings:
        roof = f"Roof: {captions.shorten(ceilings['origin'] or 'as declared', 110)}."
    figure.text(0.03, 1 - 0.33 / height, title, size=14, weight="bold", color=_INK)
    figure.text(0.03, 1 - 0.55 / height, captions.provenance(report), size=9, color=_FAINT)
    roof += f" {captions.coverage(report)}"
    figure.text(0.03, 1 - 0.72 / height, roof, size=9, color=_FAINT)


def _set_up_axes(axes: Axes, drawn: Sequence[Json], ceilings: Json) -> None:
    xs = [_clip(p["intensity"]) for k in drawn for p in k["levels"].values() if _is_drawn(p)]
    ys = [_clip(kernel["flop_rate"]) for kernel in drawn]
    xs += [ridge for ridges in ceilings.get("ridges", {}).values() for ridge in ridges.values()]
    ys += ceilings.get("compute", {}).values()
    xs = xs or [0.1, 100]
    ys += [_clip(rate * min(xs)) for rate in ceilings.get("bandwidth", {}).values()]
    ys = ys or [1e9, 1e12]
    axes.set(xscale="log", yscale="log")
    axes.set(xlim=(min(xs) / 3, max(xs) * 3), ylim=(min(ys) / 3, max(ys) * 3))
    axes.set_xlabel("Arithmetic intensity (FLOP/byte)")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: captions.scaled(y, "FLOP/s")))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#E4E4E4", linewidth=0.6)
    axes.set_axisbelow(True)
    if not drawn:
        axes.text(0.5, 0.1, "No point can be drawn", transform=axes.transAxes, ha="center", size=13)


def _draw_roofs(axes: Axes, ceilings: Json, applying: str | None) -> None:
    """The roof that applies to the first kernel is drawn thicker."""
    bandwidth = {k: v for k, v in ceilings.get("bandwidth", {}).items() if k in _STYLES}
    compute = ceilings.get("compute", {})
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    for level, rate in bandwidth.items():
        end = max(compute.values()) / rate if compute else right
        axes.plot(
            [left, end],
            [left * rate, end * rate],
            color=_STYLES[level][0],
            linewidth=3.5 if level == applying else 1.5,
        )
    label_height = 1.03  # as a share of the axes, moving down so that labels never overlap
    for precision, peak in sorted(compute.items(), key=lambda item: -item[1])[:24]:
        start = peak / max(bandwidth.values()) if bandwidth else left
        axes.plot(
            [start, right],
            [peak, peak],
            color=_FAINT,
            linewidth=3.5 if precision == applying else 1,
        )
        label_height = min(label_height - 0.03, math.log(peak / bottom) / math.log(top / bottom))
        axes.annotate(
            f"{captions.shorten(precision, 12)}  {captions.scaled(peak, 'FLOP/s')}",
            (right, peak),
            (1.02, label_height),
            textcoords="axes fraction",
            va="center",
            size=8.5,
            annotation_clip=False,
            arrowprops={"arrowstyle": "-", "color": _FAINT, "lw": 0.5, "relpos": (0, 0.5)},
        )


def _draw_points(axes: Axes, drawn: Sequence[Json], bandwidth: Json) -> list[list[str]]:
    """Returns each marker set's tooltips. A line's markers draw far faster than a scatter."""
    tooltips: list[list[str]] = []
    handles = []
    any_above = False
    for level, (colour, marker) in _STYLES.items():
        points = [
            (kernel, point)
            for kernel in drawn
            if (point := kernel["levels"].get(level)) and _is_drawn(point)
        ]
        if points or level in bandwidth:
            rate = f"  {captions.scaled(bandwidth[level], 'B/s')}" if level in bandwidth else ""
            label, line = LEVEL_NAMES[level] + rate, "-" if rate else "none"
            handles.append(Line2D([], [], color=colour, marker=marker, ls=line, label=label))
        size = math.sqrt(_AREAS[level] * (110 if len(drawn) <= 30 else 64))
        for is_above, edge in ((False, colour), (True, _ALARM)):
            if not (some := [pair for pair in points if bool(pair[1]["above_roof"]) == is_above]):
                continue
            any_above = any_above or is_above
            xs = np.array([_clip(point["intensity"]) for _, point in some])
            ys = np.array([_clip(kernel["flop_rate"]) for kernel, _ in some])
            look: dict[str, Any] = {"ms": size, "mfc": colour, "mec": edge, "mew": 0.9, "zorder": 3}
            axes.plot(xs, ys, marker, gid=f"points-{len(tooltips)}", **look)
            tooltips.append([_tooltip(kernel, level, point) for kernel, point in some])
    if any_above:
        ring: dict[str, Any] = {"marker": "o", "mfc": "none", "mec": _ALARM, "ms": 7, "ls": "none"}
        handles.append(Line2D([], [], label="above its roof", **ring))
    if handles:
        axes.legend(handles=handles, loc="lower right", fontsize=9)
    return tooltips


def _tooltip(kernel: Json, level: str, point: Json) -> str:
    return (
        f"{captions.shorten(kernel['kernel'], 300)}\n{LEVEL_NAMES[level]}: "
        f"{point['intensity']:.3g} FLOP/byte, {captions.scaled(kernel['flop_rate'], 'FLOP/s')}"
    )


def _label_points(axes: Axes, numbered: Sequence[Json]) -> None:
    """Puts each label in the nearest free spot around its kernel's first point."""
    per_point = axes.figure.dpi / 72
    taken: list[tuple[float, float]] = []
    spots = [
        (radius * math.cos(angle), radius * math.sin(angle))
        for radius in (17, 32, 47, 62)
        for angle in np.radians([-45, -90, -135, 45, 90, 135])
    ]
    for number, kernel in enumerate(numbered, 1):
        point = next(filter(_is_drawn, kernel["levels"].values()))
        place = _clip(point["intensity"]), _clip(kernel["flop_rate"])
        x, y = axes.transData.transform(place) / per_point
        dx, dy = next(
            (s for s in spots if all(math.dist((x + s[0], y + s[1]), t) > 15 for t in taken)),
            spots[0],
        )
        taken.append((x + dx, y + dy))
        axes.annotate(
            str(number) if len(numbered) > 6 else captions.shorten(kernel["kernel"], 24),
            place,
            (dx, dy),
            textcoords="offset points",
            ha="center",
            va="center",
            size=8.5,
            arrowprops={"arrowstyle": "-", "color": _FAINT, "lw": 0.5, "shrinkA": 0},
        )


def _kernel_list(numbered: Sequence[Json], drawn: int) -> list[_Line]:
    if not numbered:
        return []
    heading = "Kernels" if drawn == len(numbered) else f"{len(numbered)} of {drawn:,} drawn kernels"
    lines = [(f"{heading}, by the time that reaching their roof would save", _INK, True)]
    lines.append((f"{'saves':>12}  {'of time':>7}  {'of roof':>7}  bound", _FAINT, False))
    for number, kernel in enumerate(numbered, 1):
        missing = " (a precision was not counted)" if kernel["missing_precisions"] else ""
        text = (
            f"{number:>2}  {captions.duration(kernel['seconds_saved']):>8}  "
            f"{captions.percent(kernel['time_share']):>7}  "
            f"{captions.percent(kernel['roof_share']):>7}  {bound_in_brief(kernel):<21}  "
            f"{captions.shorten(kernel['kernel'], 110 - len(missing))}{missing}"
        )
        lines.append((text, _INK, False))
    return [*lines, ("", _INK, False)]


def _excluded_list(kernels: Sequence[Json]) -> list[_Line]:
    groups = captions.exclusions(kernels)
    lines = [("Points that cannot be drawn", _INK, True)] if groups else []
    for reason, levels, names in groups[:_REASONS]:
        count = captions.counted(len(names), "kernel")
        lines.append((f"{levels} of {count}: {reason}", _INK, False))
        shown = [captions.shorten(name, 130) for name in names[:_NAMES_PER_REASON]]
        if len(names) > len(shown):
            shown[-1] += f"  and {len(names) - len(shown):,} more"
        lines += [(f"    {name}", _FAINT, False) for name in shown]
    if len(groups) > _REASONS:
        lines.append((f"and {len(groups) - _REASONS} more reasons, in the JSON", _FAINT, False))
    return lines


def _with_tooltips(svg: bytes, tooltips: Sequence[Sequence[str]]) -> bytes:
    """Matplotlib cannot give a marker a title, but it writes each set's markers in order."""

    def titled(markers: re.Match[str]) -> str:
        titles = (f"<a><title>{escape(tip)}</title>" for tip in tooltips[int(markers[1])])
        return re.sub("<use [^>]*/>", lambda use: f"{next(titles)}{use[0]}</a>", markers[0])

    return re.sub(r'<g id="points-(\d+)">.*?</g>', titled, svg.decode(), flags=re.S).encode()
