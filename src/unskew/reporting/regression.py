"""A regression's tables, its paragraph of methods and its page, from regression.json."""

import math
from importlib.metadata import version
from typing import Any

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Page, Table, Topic
from unskew.reporting.formats import latex
from unskew.reporting.wording import UNDEFINED, capitalised, counted
from unskew.runs.storage import csv_text

Json = dict[str, Any]
NAMES = (
    *("coefficients.csv", "coefficients.tex", "table1.csv", "table1.tex", "sites.csv"),
    *("survival.csv", "methods.txt"),
)
HIDDEN, ALL, MOST_FORESTS = "hidden", "all sites", 12
_LINEAR = ("term", "estimate", "std_error", "low", "high", "p")


def coefficient_rows(found: Json) -> list[Json]:
    def ratios(row: Json) -> Json:
        ends = {"ratio": "estimate", "ratio_low": "low", "ratio_high": "high"}
        return {name: _exp(row[key]) for name, key in ends.items() if found["ratio"]}

    return [
        {key: row[key] for key in _LINEAR}
        | ratios(row)
        | {key: row[key] for key in ("p_sites_differ", "i_squared")}
        for row in found["coefficients"]
    ]


def tables(found: Json) -> dict[str, str]:
    """The text of each file."""
    rows, first = coefficient_rows(found), table_one(found)
    own = [
        {"term": row["term"], "site": site, "estimate": value, "std_error": error}
        for row in found["coefficients"]
        for site, (value, error) in row["sites"].items()
    ]
    texts = {
        "coefficients.csv": csv_text([*rows[0]], rows),
        "coefficients.tex": latex(coefficient_table(found)),
        "table1.csv": csv_text(
            first.columns, [dict(zip(first.columns, r, strict=True)) for r in first.rows]
        ),
        "table1.tex": latex(first),
        "sites.csv": csv_text(["term", "site", "estimate", "std_error"], own),
        "methods.txt": methods(found) + "\n",
    }
    columns = ["site", "time", "survival", "low", "high"]
    points = [
        dict(zip(columns, (n, *p), strict=True)) for n, c in _curves(found).items() for p in c
    ]
    return texts | ({"survival.csv": csv_text(columns, points)} if points else {})


def coefficient_table(found: Json) -> Table:
    rows = found["coefficients"]
    columns = {
        "term": [row["term"] for row in rows],
        found["ratio"] or "coefficient": [_shown(found, row, "estimate") for row in rows],
        "95% interval": [f"{_shown(found, r, 'low')} to {_shown(found, r, 'high')}" for r in rows],
        "p": [_p(row["p"]) for row in rows],
        "p that sites differ": [_p(row["p_sites_differ"]) for row in rows],
    }
    references = "; ".join(f"{level} for {name}" for name, level in found["references"].items())
    note = "Each term is adjusted for the others, and for the site."
    note += f" The references are {references}." * bool(references)
    return Table.of(f"{capitalised(found['model'])} of {_outcome(found)}", columns, note)


def table_one(found: Json) -> Table:
    sites = found["sites"]
    sizes = [found["rows"], *(site["rows"] for site in sites.values())]
    lost = [f"<{found['floor']}" if s["lost"] is None else str(s["lost"]) for s in sites.values()]
    rows = [["rows", *map(str, sizes)], ["rows lost to gaps", UNDEFINED, *lost]]
    if found["patients"] < found["rows"]:
        rows.insert(0, ["patients", *(str(each["patients"]) for each in (found, *sites.values()))])
    for row in found["table"]:
        name = (
            f"{row['variable']}: {row['level']}, n (%)"
            if row["level"]
            else f"{row['variable']}, mean (SD)"
        )
        cells = [row["study"], *(row["sites"].get(site) for site in sites)]
        rows.append([name, *map(_cell, cells, sizes)])
    note = (
        f"It describes the rows in the model. A count of fewer than {found['floor']} patients is "
        "hidden, and so are enough others that it cannot be worked out."
    )
    return Table("Table 1", ["variable", ALL, *sites], rows, note)


def methods(found: Json) -> str:
    is_cox, sites = found["family"] == "cox", [s for s in found["sites"].values() if s["rows"]]
    rows = f"{found['rows']:,} observations of " * (found["patients"] < found["rows"])
    sentences = [
        f"We fitted a {found['model']} of {_outcome(found)} to {rows}"
        f"{counted(found['patients'], 'patient')} at {counted(len(sites), 'site')}, with the "
        f"formula {found['formula']}.",
        f"Each site had its own {'baseline hazard' if is_cox else 'intercept'}.",
        "Tied event times were handled by Efron's method." * is_cox,
        *(
            f"{name} had inner knots at {', '.join(map('{:g}'.format, knots))}."
            for name, knots in found["knots"].items()
            if knots
        ),
        *(
            f"{name} had boundary knots at {a:g} and {b:g}."
            for name, (a, b) in found["boundaries"].items()
        ),
        "Rows with a missing value in any variable were left out."
        * any(site["lost"] != 0 for site in found["sites"].values()),
        "Standard errors were robust and clustered by patient." * found["is_robust"],
        *(
            f"The variances were multiplied by the dispersion, {each:.2f} (quasi-Poisson)."
            for each in filter(None, [found["dispersion"]])
        ),
        "Confidence intervals are Wald intervals at 95%.",
        "They use Student's t on the number of patients less one." * found["has_few_clusters"],
        "Differences between the sites' own estimates were tested by Cochran's Q."
        * (len(sites) > 1),
        "Survival was estimated from the numbers of events and at risk in fixed intervals."
        * is_cox,
        "No patient's record left its site: the sites sent only sums, from which Newton's method "
        f"found the estimates of a pooled analysis{nearness(found)}."
        * found.get("is_study", False),
        f"We used unskew {version('unskew')}.",
    ]
    return " ".join(filter(None, sentences))


def page(title: str, found: Json) -> Page:
    rows, what = found["coefficients"], found["ratio"] or "coefficient"
    ends = {row["term"]: (row["estimate"], row["low"], row["high"]) for row in rows}
    clear = [row["term"] for row in rows if row["p"] < 0.05]
    differing = [row["term"] for row in rows if (row["p_sites_differ"] or 1) < 0.05 / len(rows)]
    answer = [
        f"The 95% interval excludes {1 if found['ratio'] else 0} for {len(clear)} of the "
        f"{counted(len(rows), 'term')}.",
        f"The sites differ beyond chance in {', '.join(differing)}." * bool(differing),
        f"After {found['exchanges']} exchanges, the estimates are those of the pooled rows"
        f"{nearness(found)}." * found.get("is_study", False),
    ]
    tested = sorted(
        (row for row in rows if len(row["sites"]) > 1), key=lambda row: row["p_sites_differ"]
    )
    forests = [_forest(found, row) for row in tested[:MOST_FORESTS]]
    text = (
        "Each site's estimate comes from the same model on its rows alone. A site is missing where "
        f"fewer than {found['floor']} patients would stand behind that. The terms in which sites "
        "differ most come first, and sites.csv has them all."
    )
    whole = Figure(f"Adjusted {what}s", _drawing(found, ends), _height(ends))
    sections = {
        "Model": [Topic("Estimates", figures=[whole], tables=[coefficient_table(found)])],
        "Patients": [Topic("Who is in the model", tables=[table_one(found)]), *_survival(found)],
        "Sites": [Topic("Each site on its own", text, forests)] * bool(forests),
        "Methods": [Topic("For a paper", methods(found))],
    }
    facts = [
        counted(sum(site["rows"] > 0 for site in found["sites"].values()), "site"),
        counted(found["patients"], "patient"),
        found["formula"],
    ]
    headline = f"Adjusted {what}s for {_outcome(found)}"
    shown = {name: topics for name, topics in sections.items() if topics}
    return Page(title, facts, headline, [*filter(None, answer)], found["warnings"], shown)


def _forest(found: Json, row: Json) -> Figure:
    ends = {site: (v, v - 1.96 * e, v + 1.96 * e) for site, (v, e) in row["sites"].items()}
    ends[ALL] = row["estimate"], row["low"], row["high"]
    test = f"p {_p(row['p_sites_differ'], '= ')}, I² = {100 * row['i_squared']:.0f}%"
    return Figure(
        f"{row['term']} (that sites differ: {test})", _drawing(found, ends), _height(ends)
    )


def _drawing(found: Json, ends: Json) -> Any:
    return charts.effects(ends, found["ratio"] or "coefficient", bool(found["ratio"]))


def _height(rows: Json) -> float:
    return 0.7 + 0.22 * len(rows)


def _curves(found: Json) -> dict[str, list[list[float]]]:
    curves = found["curves"]
    return {name: each for name, each in ({ALL: curves["study"]} | curves["sites"]).items() if each}


def _survival(found: Json) -> list[Topic]:
    if not (curves := _curves(found)):
        return []
    lines = []
    for place, (name, points) in enumerate(curves.items()):
        times, alive, low, high = zip((0, 1, 1, 1), *points, strict=True)
        colour, band = (
            (charts.INK, (low, high)) if name == ALL else (charts.nth_colour(place - 1), None)
        )
        lines.append(charts.Line(name, colour, times, alive, band))
    text = (
        f"The curves are rounded to the share that {found['floor']} patients make. A site's is "
        "smoothed over intervals with fewer events, and it ends before its last few."
    )
    figure = Figure("Share without an event", charts.lines(lines, found["time"], "survival"), 3.2)
    return [Topic("Survival", text, [figure])]


def _outcome(found: Json) -> str:
    if found["time"]:
        return f"{found['time']} until {found['outcome']}"
    return str(found["outcome"]) + f" = {found['event']}" * bool(found["event"])


def nearness(found: Json) -> str:
    distance: float = found["distance"]
    return f" to within about {max(distance, 0.001):.1g} standard errors" * (distance > 1e-6)


def _cell(value: Any, rows: int) -> str:
    if not rows or value is None:
        return HIDDEN if rows else UNDEFINED
    if isinstance(value, int):
        return f"{value} ({100 * value / rows:.1f})"
    decimals = max(0, 2 - math.floor(math.log10(value[1] or abs(value[0]) or 1)))
    return f"{value[0]:z.{decimals}f} ({value[1]:.{decimals}f})"


def _exp(value: float) -> float:
    return math.exp(min(value, 700))


def _shown(found: Json, row: Json, key: str) -> str:
    """A ratio in a narrow interval, as for one year of age, needs more decimals."""
    if not found["ratio"]:
        return f"{row[key]:z.3g}"
    width = max(_exp(row["high"]) - _exp(row["low"]), 1e-9)
    decimals = min(6, max(2, 1 - math.floor(math.log10(width))))
    return f"{ratio:.{decimals}f}" if 0.01 <= (ratio := _exp(row[key])) < 1000 else f"{ratio:.3g}"


def _p(value: float | None, equals: str = "") -> str:
    return UNDEFINED if value is None else "<0.001" if value < 0.001 else f"{equals}{value:.3f}"
