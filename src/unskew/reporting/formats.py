"""A figure as SVG, PNG or PDF, and a table as Markdown or LaTeX. Text is never read as markup."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.figure
import matplotlib.style
from matplotlib.layout_engine import ConstrainedLayoutEngine

from unskew.reporting.blocks import Figure, Table
from unskew.reporting.charts import INK, MUTED, RULE

WIDTH = 4.0
STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # the browser has glyphs for every script
    "svg.hashsalt": "unskew",
    "pdf.fonttype": 42,
    "savefig.dpi": 250,
    "axes.edgecolor": RULE,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": RULE,
    "lines.linewidth": 1.6,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.handlelength": 0.9,
    "legend.handletextpad": 0.3,
    "legend.columnspacing": 0.8,
    "legend.borderaxespad": 0,
    "legend.labelspacing": 0.25,
    **{f"{axis}tick.color": MUTED for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}
NO_DATE: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # options of a preceding \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "\N{EN DASH}": "--",
    "\N{DAGGER}": r"$^\dagger$",
    "\n": " ",
}


def render(figure: Figure, formats: Sequence[str]) -> dict[str, bytes]:
    """The user's own Matplotlib settings neither apply nor change."""
    files = {}
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        canvas = matplotlib.figure.Figure((WIDTH, figure.height), layout="constrained")
        figure.draw(canvas.subplots())
        ConstrainedLayoutEngine().execute(canvas)
        canvas.set_layout_engine(None)  # or every save would draw the figure twice
        for format in formats:
            file = io.BytesIO()
            canvas.savefig(file, format=format, metadata=NO_DATE.get(format))
            files[format] = file.getvalue()
    return files


def escaped(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~#!])", r"\\\1", text).replace("\n", " ")


def markdown(table: Table) -> str:
    rule = [":--", *["--:"] * (len(table.columns) - 1)]
    rows = [map(escaped, table.columns), rule, *_cells(table, escaped, "**{}**")]
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"**{escaped(table.title)}**\n\n{body}\n\n{escaped(table.note)}".rstrip() + "\n"


def latex(table: Table) -> str:
    """For the packages booktabs and graphicx. A table that is wider than the text is shrunk."""

    def text(cell: str) -> str:
        return re.sub(r"^-(?=\d)", "$-$", cell.translate(str.maketrans(LATEX)))

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    body = [line(row) for row in _cells(table, text, r"\textbf{{{}}}")]
    if table.rule_before is not None and table.rule_before < len(body):
        body.insert(table.rule_before, r"\midrule")
    caption = text(f"{table.title}. {table.note}".rstrip())
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}", r"\toprule"]
    lines += [line(map(text, table.columns)), r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}}", r"\end{table}", ""])


def _cells(table: Table, text: Callable[[str], str], bold: str) -> list[list[str]]:
    rows = [list(map(text, row)) for row in table.rows]
    for row, column in table.strong:
        rows[row][column] = bold.format(rows[row][column])
    return rows
