"""A roofline as a self-contained HTML page: the picture, and a table of every kernel."""

from typing import Any

import jinja2

from finitewatch.reports.roofline import captions, verdicts
from finitewatch.reports.roofline.bounds import ranked
from finitewatch.reports.roofline.captions import LEVEL_NAMES
from finitewatch.reports.roofline.picture import draw


def as_page(report: dict[str, Any]) -> bytes:
    svg = draw(report | {"summary": ""}, "svg").decode()
    kernels = ranked(report)
    levels = {
        key: name for key, name in LEVEL_NAMES.items() if kernels and key in kernels[0]["levels"]
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    page = templates.get_template("roofline.html").render(
        report=report,
        svg=svg[svg.index("<svg") :],
        kernels=kernels,
        levels=levels,
        c=captions,
        v=verdicts,
    )
    return page.encode(errors="replace")
