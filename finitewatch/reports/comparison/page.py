"""A comparison as a self-contained HTML page."""

import jinja2

from finitewatch.reports.comparison import words
from finitewatch.reports.roofline.captions import Json, printable


def as_page(report: Json) -> bytes:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    templates.filters["printable"] = printable
    page = templates.get_template("comparison_file.html").render(report=report, words=words)
    return page.encode(errors="replace")
