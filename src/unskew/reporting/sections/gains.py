"""The page of an assessment: for each site, whether joining helps."""

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Page, Table, Topic, with_content
from unskew.reporting.disclosure import counts_table
from unskew.reporting.stored import Json
from unskew.reporting.wording import assessment_rows, counted, metric_name, verdict_sentence

MOST_SHOWN = 12
"""Beyond this many sites, only the table names them all."""


def page(title: str, stored: Json) -> Page:
    sites, metric = stored["clients"], metric_name(stored["metric"])
    shown = dict(list(sites.items())[:MOST_SHOWN])
    columns, *rows = assessment_rows(sites)
    note = (
        "stranger: the site's score under the shared model of the other sites; value: what the "
        "other sites would lose without it, on average. A gain is in points."
    )
    table = Table(f"Test {metric} by site (%)", columns, rows, note)
    counts = {name: site["test_counts"] for name, site in sites.items()}
    sections = {
        "Results": [
            Topic("Alone and joined", "", _gains(shown), [table]),
            Topic("Test examples", tables=counts_table(counts, stored["classes"])),
        ],
        "Learning curves": [
            Topic(
                "With fewer labels",
                "The site trains on a part of its examples, and the others on all of theirs. "
                "Where a curve still rises, more labels will help.",
                [figure for name, site in shown.items() for figure in _curve(name, site, metric)],
            )
        ],
    }
    facts = [
        counted(len(sites), "site"),
        counted(len(stored["classes"]), "class", "classes")
        if len(stored["classes"]) > 1
        else stored.get("task", "one output"),
        *([f"{stored['backbone']} backbone"] if stored["backbone"] else []),
        counted(stored["splits"], "split"),
    ]
    answer = [verdict_sentence(name, site) for name, site in shown.items()]
    return Page(title, facts, _headline(sites), answer, (), with_content(sections))


def _headline(sites: Json) -> str:
    verdicts = [site["verdict"] for site in sites.values()]
    helped, hurt = verdicts.count("helps"), verdicts.count("hurts")
    if not helped + hurt:
        return "The data does not show whether joining helps any site"
    harm = f", and hurts {hurt}" * bool(hurt)
    return f"Joining helps {helped} of {counted(len(sites), 'site')}{harm}"


def _gains(sites: Json) -> list[Figure]:
    palette = {"helps": charts.PALETTE[2], "hurts": charts.PALETTE[8], "unclear": charts.MUTED}
    gains = {
        name: {"mean": site["gain"], "interval": (site["interval"][1] - site["interval"][0]) / 2}
        for name, site in sites.items()
        if site["interval"]
    }
    colours = {name: palette[sites[name]["verdict"]] for name in gains}
    draw = charts.intervals(gains, colours, "Points")
    title = "Gain from joining, with its 95% interval"
    return [Figure(title, draw, 0.8 + 0.4 * len(gains))] if gains else []


def _curve(name: str, site: Json, metric: str) -> list[Figure]:
    points = [point for point in site["curve"] if None not in point.values()]
    sizes = [point["examples"] for point in points]
    series = [
        charts.Line(kind, colour, sizes, [100 * point[kind] for point in points])
        for kind, colour in {"joined": charts.PALETTE[0], "alone": charts.PALETTE[-1]}.items()
    ]
    draw = charts.lines(series, "The site's training examples", f"Test {metric} (%)")
    return [Figure(name, draw)] if points else []
