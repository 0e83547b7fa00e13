"""Renders the pages on the server. static/live.js fetches them again to keep them up to date."""

from functools import cache
from typing import Any
from urllib.parse import quote

import jinja2
from starlette.responses import HTMLResponse, Response

from finitewatch.reports import comparison, endings, explanation, moments
from finitewatch.reports.roofline import captions

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'",
    "Cache-Control": "no-store",
}


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PackageLoader(name) for name in (__package__, comparison.__name__)]
        ),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"explanation": explanation, "endings": endings, "root": "./"}
    templates.filters |= {
        "counted": captions.counted,
        "shorten": captions.shorten,
        "printable": captions.printable,
        "minute": moments.to_the_minute,
        "number": "{:,}".format,
        "figure": lambda value: f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}",
        "quoted": lambda text: quote(text, safe=""),
    }
    return templates


def render(name: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(_templates().get_template(name).render(values), status, _HEADERS)
