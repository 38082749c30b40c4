"""The numbers and the page of each kind of folder, from a single run to a reproduction."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from unskew.errors import InputError
from unskew.metrics import PARTIAL
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Page, Table, Topic, with_content
from unskew.reporting.numbers import gather_numbers
from unskew.reporting.sections import (
    branches,
    curves,
    data,
    errors,
    gains,
    opening,
    operating_points,
    overview,
    results,
)
from unskew.reporting.stored import Json, read_methods
from unskew.reporting.wording import MARKED, amount, bracketed, counted
from unskew.runs.folder import ASSESSMENT, REPORT, REPRODUCTION, check_format, safe_name
from unskew.runs.migrate import FORMAT
from unskew.runs.storage import read_json
from unskew.tasks import TASKS


def read_page(root: Path) -> tuple[Json, Page]:
    if (root / REPRODUCTION).exists():
        return _reproduction(root)
    if (root / ASSESSMENT).exists():
        stored = read_json(root / ASSESSMENT)
        check_format(stored, root)
        return stored, gains.page(root.resolve().name, stored)
    if not (methods := read_methods(root)):
        raise InputError(f"{root} holds no run. Give the --out of `unskew train` or `compare`.")
    numbers = gather_numbers(root, methods)
    rest = {
        "Errors": errors.topics(numbers),
        "Data": data.topics(numbers, methods),
        "Training": curves.topics(numbers),
        "Features": branches.topics(numbers, methods),
        "Convergence": curves.convergence_topics(numbers),
    }
    title = numbers["benchmark"] or root.resolve().name
    page = Page(title, _facts(numbers), warnings=numbers["warnings"], notes=branches.notes(numbers))
    if "sites" not in numbers:
        sections = with_content({"Results": results.topics(numbers), **rest})
        headline, answer = results.headline(numbers), results.answer(numbers)
        return numbers, replace(page, headline=headline, answer=answer, sections=sections)
    first = {
        "Summary": [*overview.topics(numbers), overview.held_out(numbers)],
        "Details": operating_points.topics(numbers),
        "Test split": [overview.test_split(numbers)],
    }
    return numbers, replace(
        page,
        headline=opening.headline(numbers),
        answer=opening.answer(numbers),
        cards=opening.cards(numbers),
        sections=with_content(first | rest),
    )


def _facts(numbers: Json) -> list[str]:
    facts = [
        counted(len(numbers["clients"]), "site"),
        counted(len(numbers["classes"]), "class", "classes")
        if TASKS[numbers["task"]].is_single_label
        else numbers["task"],
    ]
    if numbers["backbone"]:
        facts.append(f"{numbers['backbone']} backbone")
    if "sites" not in numbers:
        return [*facts, counted(sum(m["runs"] for m in numbers["methods"].values()), "run")]
    ((label, method),) = numbers["methods"].items()
    rounds, megabytes = method["rounds"]["done"], method["cost"]["megabytes"]
    facts.append(f"{label}, {counted(rounds, 'round')}" if rounds else label)
    if megabytes >= 0.05:
        facts.append(f"{amount(megabytes, 1)} MB sent")
    if privacy := numbers["privacy"]:
        guarantee = f"ε = {privacy['epsilon']:g} and δ = {privacy['delta']:g}"
        facts.append(f"private for each {privacy['unit']}, with {guarantee}")
    return facts


def _reproduction(root: Path) -> tuple[Json, Page]:
    """Its own tables and sweeps, then the answer and the curves of each comparison."""
    stored = read_json(root / REPRODUCTION)
    check_format(stored, root)
    names, tables, sweeps = (
        [item for found in stored["benchmarks"].values() for item in found[key]]
        for key in ("comparisons", "tables", "sweeps")
    )
    tables = [_with_brackets(table) if "±" in table["title"] else table for table in tables]
    about = {"format": FORMAT, "title": stored["title"], "note": stored.get("note", "")}
    printed = [Table(each["title"], each["columns"], each["rows"], each["note"]) for each in tables]
    colours = charts.colours_of(dict.fromkeys(row[0] for table in tables for row in table["rows"]))
    marked = any(name.endswith(PARTIAL) for sweep in sweeps for name in sweep["series"])
    summary = [
        Topic("Tables", about["note"], tables=printed),
        Topic(
            "Sweeps", MARKED if marked else "", figures=[_sweep(sweep, colours) for sweep in sweeps]
        ),
    ]
    comparisons, warnings = {}, []
    details: list[Topic] = []
    for name in names:
        folder = root / safe_name(name)
        if methods := read_methods(folder):
            numbers = comparisons[name] = gather_numbers(folder, methods)
            warnings += [f"{name}: {warning}" for warning in numbers["warnings"]]
            link = f"./{quote(folder.name)}/{REPORT}" if (folder / REPORT).exists() else None
            details.append(_in_brief(name, numbers, link))
    sections = with_content({"Results": summary, "Comparisons": details})
    facts = [counted(len(comparisons), "comparison")]
    page = Page("reproduction", facts, stored["title"], (), warnings, sections)
    return about | {"tables": tables, "sweeps": sweeps, "comparisons": comparisons}, page


def _with_brackets(table: Json) -> Json:
    """Format 1 wrote a deviation after ±, and said so in the title."""
    rows = [[bracketed(cell) for cell in row] for row in table["rows"]]
    title = table["title"].replace("mean ± deviation", "deviation in brackets")
    return table | {"title": title, "rows": rows}


def _in_brief(name: str, numbers: Json, link: str | None) -> Topic:
    scores = results.methods_topic(numbers)
    return Topic(
        name,
        " ".join([f"{results.headline(numbers)}.", *results.answer(numbers)]),
        [*scores.figures, *curves.progress_figures(numbers, ["round"])],
        [replace(table, title=f"{name}: {table.title}") for table in scores.tables],
        link,
    )


def _sweep(sweep: Json, method_colours: dict[str, str]) -> Figure:
    colours = charts.colours_of(sweep["series"]) | method_colours
    series = [charts.Line(n, colours[n], s["x"], s["y"]) for n, s in sweep["series"].items()]
    draw = charts.lines(series, sweep["x_label"], sweep["y_label"])
    return Figure(f"{sweep['title']}: {sweep['y_label']}", draw)
