"""A page as one HTML file, or as a folder of figures and tables."""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2

from unskew.reporting.blocks import Figure, Page
from unskew.reporting.formats import WIDTH, latex, markdown, render
from unskew.runs.storage import write_new


def html(page: Page) -> str:
    return from_template("report.html", page=page, figure_width=WIDTH)


def from_template(name: str, /, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unskew.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _data_url, "slug": _slug}
    return environment.get_template(name).render(values)


def export(page: Page, folder: Path, overwrite: bool) -> None:
    taken: set[str] = set()
    exported: dict[Path, bytes] = {}

    def add(title: str, files: dict[str, bytes]) -> None:
        stem, copy = _slug(title), 1
        while stem in taken:
            stem, copy = f"{_slug(title)}-{copy + 1}", copy + 1
        taken.add(stem)
        for suffix, content in files.items():
            exported[folder / f"{stem}.{suffix}"] = content

    for topic in page.topics():
        for figure in topic.figures:
            add(f"{topic.title} {figure.title}", render(figure, ("png", "pdf")))
        for table in topic.tables:
            add(table.title, {"md": markdown(table).encode(), "tex": latex(table).encode()})
    write_new(exported, overwrite)


def _data_url(figure: Figure) -> str:
    """As an image, an SVG file can run no script and clash with no other's identifiers."""
    svg = render(figure, ["svg"])["svg"]
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _slug(title: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", title.lower())[:80].strip("-") or "untitled"
