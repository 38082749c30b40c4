"""Write the report of a run, a comparison or a reproduction."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unskew.errors import InputError, explaining_failures
from unskew.reporting import output
from unskew.reporting.pages import read_page
from unskew.runs.folder import REPORT, REPORT_NUMBERS
from unskew.runs.storage import write_json, write_text


@dataclass(frozen=True)
class Report:
    """What `report` returns.

    Attributes:
        path: The HTML file.
        numbers: Every number that the report shows, which is the content of report.json.
    """

    path: Path
    numbers: dict[str, Any] = field(repr=False)


@explaining_failures()
def report(
    folder: str | os.PathLike[str],
    *,
    export: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Report:
    """Write report.html and report.json in `folder`, from what is stored there.

    It needs no data and no network, and the runs need not have finished. The report holds no
    site's confusion matrix and no count below 5. It shows single examples only for a public
    benchmark, or if the run had `show_images`.

    Args:
        folder: The `out` of `train`, `adapt`, `assess`, `compare` or `reproduce`.
        export: A folder that also gets each figure as PNG and PDF, and each table as Markdown
            and LaTeX.
        overwrite: Replace files of the same names in `export`.

    Returns:
        The path of the report, and its numbers.

    Raises:
        InputError: The folder holds no run, a file in it is damaged, or a file in `export` is in
            the way.
    """
    root = Path(folder)
    if export is not None and Path(export).is_file():
        raise InputError(f"{export} is a file. Give --export a folder.")
    try:
        numbers, page = read_page(root)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"A file in {root} is damaged or incomplete: {error!r}") from error
    html = output.html(page)
    write_json(root / REPORT_NUMBERS, numbers)
    write_text(root / REPORT, html)  # last, since it marks the report as written
    if export is not None:
        output.export(page, Path(export), overwrite)
    return Report(root / REPORT, numbers)
