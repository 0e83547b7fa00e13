"""Serves the manual, so that an alert's link to its runbook opens on a cluster with no internet."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from finitewatch.exporters.web.render import render

_PACKAGE = Path(__file__).parents[2]


@cache
def _files() -> dict[str, Path]:
    """hatch_build.py puts docs/ into a wheel as manual/. A checkout has only the former."""
    folder = next(filter(Path.is_dir, [_PACKAGE / "manual"]), _PACKAGE.parent / "docs")
    paths = (path for path in folder.rglob("*") if path.suffix in (".md", ".png"))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def manual_routes() -> list[BaseRoute]:
    def page(request: Request) -> Response:
        name = request.path_params["name"] or "README.md"
        if (path := _files().get(name)) is None:
            raise HTTPException(404, f"the manual has no page {name!r:.200}")
        if path.suffix != ".md":
            return FileResponse(path)
        text = path.read_text(encoding="utf-8")
        title, root = text.partition("\n")[0].lstrip("# "), "../" * (name.count("/") + 1)
        return render("manual.html", title=title, content=_as_html(text, root), root=root)

    return [Route("/docs/{name:path}", page)]


def _as_html(text: str, root: str) -> str:
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(text)
    for token, content in pairwise(tokens):
        if token.type == "heading_open":  # as on a code host, for which the links are written
            token.attrs["id"] = re.sub(r"[^\w -]", "", content.content.lower()).replace(" ", "-")
        for link in token.children or ():
            if str(link.attrs.get("href", "")).startswith(root):  # a file of the source code
                link.attrs = {"title": str(link.attrs["href"]).removeprefix(root)}
    return str(markdown.renderer.render(tokens, markdown.options, {}))
