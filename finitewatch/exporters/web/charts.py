"""The shapes of an incident's pictures, which templates/incident.html draws."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 284, 10, 84  # of the plot, in a picture of 300 by 108
_SERIES = {"loss": "Loss", "gradient_norm": "Gradient norm", "headroom": "Headroom"}
_WIDE_RANGE = 100  # above this ratio of the highest value to the lowest, the axis is logarithmic
_FLAT = 1e-9


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    step: int
    value: float


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    is_logarithmic: bool
    points: list[Point]
    lowest: Point
    highest: Point
    fault_x: float = _RIGHT


def lead_up_charts(incident: Json) -> list[Chart]:
    """A chart for each figure that was measured in the steps before the fault."""
    fault_step, charts = incident["origin"]["step"], []
    steps = [each for each in incident.get("lead_up", ()) if None not in (each["step"], fault_step)]
    for key, title in _SERIES.items():
        known = {each["step"]: each[key] for each in steps if each.get(key) is not None}
        if values := {step: known[step] for step in sorted(known) if step < fault_step}:
            charts.append(_chart(title, values, fault_step))
    return charts


def _chart(title: str, values: dict[int, float], fault_step: int) -> Chart:
    least, most, first = min(values.values()), max(values.values()), min(values)
    is_logarithmic = least > 0 and most / least > _WIDE_RANGE

    def height(value: float) -> float:
        """Divides first, because a difference can overflow."""
        return math.log(value) if is_logarithmic else value / (max(most, -least) or 1)

    extent, points = height(most) - height(least), []
    for step, value in values.items():
        x = _LEFT + (_RIGHT - _LEFT) * (step - first) / (fault_step - first)
        share = (height(value) - height(least)) / extent if extent > _FLAT else 0.5
        points.append(Point(round(x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * share, 1), step, value))
    by_value = sorted(points, key=lambda point: point.value)
    return Chart(title, is_logarithmic, points, by_value[0], by_value[-1])


def layer_rows(incident: Json) -> list[tuple[str, list[Json]]]:
    """For each depth down to the origin: the module that holds these layers, and the layers."""
    origin, rows = incident["origin"], list[tuple[str, list[Json]]]()
    lines, path = incident.get("layers", []), list[str]()
    for depth in sorted({line["depth"] for line in lines}):
        layers = [line for line in lines if line["depth"] == depth]
        rows.append((".".join(path) or origin["model"] or "the model", layers))
        path += [line["name"] for line in layers if line["mark"] == "parent"][:1]
    if rows:
        is_loss = origin["phase"] == "loss" or (
            origin["phase"] == "backward" and origin["module"] is None
        )
        rows[0][1].insert(0, _end("input", origin["phase"] == "input"))
        rows[0][1].append(_end("loss", is_loss))
    return rows


def _end(name: str, is_origin: bool) -> Json:
    return {"name": name, "layers": 1, "mark": "origin" if is_origin else "end"}
