"""`unskew report`."""

from pathlib import Path
from typing import Annotated

import typer

import unskew

app = typer.Typer()

FolderArgument = Annotated[Path, typer.Argument(help="A run, a comparison or a reproduction.")]
ExportOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also save figures (PNG, PDF) and tables (Markdown, LaTeX)."),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace such files in DIR.")]


@app.command()
def report(
    folder: FolderArgument, export: ExportOption = None, overwrite: OverwriteOption = False
) -> None:
    """Write report.html and report.json in a folder, finished or not."""
    print(f"Report: {unskew.report(folder, export=export, overwrite=overwrite).path}")
    if export:
        print(f"Figures and tables: {export}")
