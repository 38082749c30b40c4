"""Write the report of a run, a comparison or a reproduction."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unskew.errors import InputError
from unskew.reporting import output
from unskew.reporting.pages import read_page
from unskew.runs.files import write_json, write_text
from unskew.runs.folder import REPORT, REPORT_NUMBERS


@dataclass(frozen=True)
class Report:
    path: Path
    """The HTML file."""
    numbers: dict[str, Any] = field(repr=False)
    """Every number that it shows; the content of report.json."""


def report(
    folder: str | os.PathLike[str], *, export: str | os.PathLike[str] | None = None
) -> Report:
    """Write report.html and report.json in `folder`, from what is stored there.

    It needs no data and no network, and the runs need not have finished.

    Args:
        folder: The `out` of `train`, `compare` or `reproduce`.
        export: A folder that also gets each figure as PNG and PDF, and each table as Markdown
            and LaTeX.
    """
    root = Path(folder)
    if export is not None and Path(export).is_file():
        raise InputError(f"{export} is a file. Give --export a folder.")
    try:
        numbers, page = read_page(root)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"A file in {root} is damaged or incomplete: {error!r}") from error
    write_text(root / REPORT, output.html(page))
    write_json(root / REPORT_NUMBERS, numbers)
    if export is not None:
        output.export(page, Path(export))
    return Report(root / REPORT, numbers)
