"""The numbers and the page of each kind of folder, from a single run to a reproduction."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from unskew.errors import InputError
from unskew.metrics import PARTIAL
from unskew.reporting import charts, regression
from unskew.reporting.blocks import Figure, Page, Table, Topic, with_content
from unskew.reporting.numbers import gather_numbers
from unskew.reporting.sections import (
    appraisal,
    branches,
    columns,
    curves,
    data,
    errors,
    gains,
    masks,
    opening,
    operating_points,
    overview,
    results,
)
from unskew.reporting.stored import Json, read_methods
from unskew.reporting.wording import MARKED, amount, counted
from unskew.runs import migrate
from unskew.runs.folder import ASSESSMENT, REGRESSION, REPORT, REPRODUCTION, check_format, safe_name
from unskew.runs.storage import read_json
from unskew.tasks import TASKS


def read_page(root: Path) -> tuple[Json, Page]:
    if (root / REPRODUCTION).exists():
        return _reproduction(root)
    if (root / ASSESSMENT).exists():
        stored = _read(root, ASSESSMENT)
        return stored, gains.page(root.resolve().name, stored)
    if (root / REGRESSION).exists():
        stored = _read(root, REGRESSION)
        return stored, regression.page(root.resolve().name, stored)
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
        "Details": [*operating_points.topics(numbers), *masks.topics(numbers, methods)],
        "Appraisal": appraisal.topics(numbers),
        "Columns": columns.topics(numbers),
        "Test split": [overview.test_split(numbers)],
    }
    return numbers, replace(
        page,
        headline=opening.headline(numbers),
        answer=opening.answer(numbers),
        cards=opening.cards(numbers),
        sections=with_content(first | rest),
    )


def _read(root: Path, name: str) -> Json:
    stored: Json = read_json(root / name)
    check_format(stored, root)
    return stored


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
    stored = migrate.reproduction(_read(root, REPRODUCTION))
    names, tables, sweeps = (
        [item for found in stored["benchmarks"].values() for item in found[key]]
        for key in ("comparisons", "tables", "sweeps")
    )
    about = {"format": migrate.FORMAT, "title": stored["title"], "note": stored["note"]}
    printed = [Table(each["title"], each["columns"], each["rows"], each["note"]) for each in tables]
    colours = charts.colours_of(dict.fromkeys(row[0] for table in tables for row in table["rows"]))
    marked = any(name.endswith(PARTIAL) for sweep in sweeps for name in sweep["series"])
    figures = [_sweep(sweep, colours) for sweep in sweeps]
    summary = [
        Topic("Tables", about["note"], tables=printed),
        Topic("Sweeps", MARKED * marked, figures),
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
