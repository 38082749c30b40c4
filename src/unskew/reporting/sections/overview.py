"""A run's sites side by side, in the tables that the terminal prints."""

from dataclasses import replace

from unskew.metrics import METRICS, PARTIAL, mean_of_defined, metric_key
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.sections.opening import scored_sites
from unskew.reporting.sections.operating_points import (
    MOST_DESCRIBED,
    THRESHOLD_RATES,
    UNSHOWN,
    lacks_classes,
    weakest_first,
)
from unskew.reporting.stored import Json
from unskew.reporting.wording import (
    UNDEFINED,
    capitalised,
    in_range,
    metric_name,
    percent,
    rate_in_range,
)
from unskew.tasks import TASKS, Task


def topics(numbers: Json) -> list[Topic]:
    if not (scored := scored_sites(numbers)):
        return []
    metric = metric_name(numbers["metric"])
    draw = charts.forest(scored, f"{capitalised(metric)} (%)")
    figure = Figure("Scores and intervals", draw, max(1.7, 0.95 + 0.33 * len(scored)))
    figures = [figure] * (len(scored) <= MOST_DESCRIBED)
    thresholds = [_threshold(name, numbers) for name in numbers["sensitivity"]]
    return [Topic("Each site's model", "", figures, [_scores(numbers)]), *thresholds]


def held_out(numbers: Json) -> Topic:
    sites = numbers["held_out"]
    text = "These sites took no part, so they show what a newcomer gets from the shared model."
    columns = _columns(sites, TASKS[numbers["task"]])
    tables = [Table.of("The shared model at held-out sites", columns)] if sites else []
    return Topic("Held-out sites", text, tables=tables)


def test_split(numbers: Json) -> Topic:
    tested = {name: s["test"] for name, s in numbers["sites"].items() if s["test"]["examples"]}
    columns = _columns(tested, TASKS[numbers["task"]])
    shared = f"shared model's {metric_name(numbers['metric'])} (%)"
    columns[shared] = columns.pop("shared (%)", [])
    text = (
        "These scores are on the examples that were set aside. At a small site, one split is "
        "mostly noise. The shared model is the one that a newcomer gets."
    )
    tables = [Table.of("Scores by site", columns)] if tested else []
    return Topic("The stored models", text, tables=tables)


def _scores(numbers: Json) -> Table:
    sites, metric = numbers["sites"].values(), metric_name(numbers["metric"])
    weakest = [_weakest(numbers["answers"].get(name), numbers) for name in numbers["sites"]]
    columns = {
        "site": list(numbers["sites"]),
        "scored": [f"{site['examples']:,}" if site["examples"] else UNDEFINED for site in sites],
        metric: [in_range(site["score"], site["interval"]) for site in sites],
        "alone": [percent(site["alone"]) for site in sites],
        "gain": [in_range(_gain(site), site["gain_interval"], "+") for site in sites],
        "constant": [percent(site["constant"]) for site in sites],
        "worst class": weakest,
    }
    meanings = {
        "alone": "Alone is the same method on the site's data alone.",
        "constant": "Constant is the score of giving everybody the same answer.",
    }
    table = Table.of(f"{capitalised(metric)} by site (%)", columns)
    notes = [text for column, text in meanings.items() if column in table.columns]
    notes += [f"{PARTIAL} {UNSHOWN}"] * any(cell.endswith(PARTIAL) for cell in weakest)
    means = {"site": "mean"} | {
        column: percent(mean_of_defined(site[key] for site in sites))
        for column, key in {metric: "score", "alone": "alone", "constant": "constant"}.items()
    }
    last = [[means.get(column, "") for column in table.columns]] * (len(sites) > 1)
    return replace(table, rows=[*table.rows, *last], note=" ".join(notes), rule_before=len(sites))


def _gain(site: Json) -> float | None:
    return None if None in (site["score"], site["alone"]) else site["score"] - site["alone"]


def _weakest(performance: Json | None, numbers: Json) -> str:
    if not (performance and performance["classes"]):
        return UNDEFINED
    name = weakest_first(performance)[0]
    found = percent(performance["classes"][name]["sensitivity"]["value"])
    return f"{name} {found}" + PARTIAL * lacks_classes(performance, numbers)


def _threshold(name: str, numbers: Json) -> Topic:
    sites = numbers["answers"]
    joined = [site["classes"].get(name, {}) for site in sites.values()]
    alone = [(site["alone"] or {}).get("classes", {}).get(name, {}) for site in sites.values()]
    columns = {"site": list(sites)}
    for rates, end in ((joined, ""), (alone, " alone")):
        for rate in THRESHOLD_RATES:
            columns[rate + end] = [rate_in_range(each.get(rate)) for each in rates]
    note = (
        f"Referred is the share of all examples that are called {name}. A rate out of fewer than "
        f"{FEWEST_SHOWN} examples is left out."
    )
    text = f"The sensitivity that was asked for is {100 * numbers['sensitivity'][name]:g}%."
    tables = [Table.of(f"At the threshold for {name} (%)", columns, note)] * any(joined)
    return Topic(f"Finding {name}", text, tables=tables)


def _columns(sites: Json, task: Task) -> dict[str, list[str]]:
    """Only what is known to be at most 1 is given in %. Other metrics may have a unit."""
    in_percent = {"shared", *METRICS, *map(metric_key, task.choices)}
    columns = {"site": list(sites)}
    for key in next(iter(sites.values()), ()):
        name, values = metric_name(key), [site[key] for site in sites.values()]
        if key in in_percent:
            columns[f"{name} (%)"] = list(map(percent, values))
        else:
            form = "," if key == "examples" else ".4g"
            columns[name] = [UNDEFINED if v is None else format(v, form) for v in values]
    return columns
