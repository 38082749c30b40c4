"""How numbers are worded, in a report and on the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from unskew.metrics import PARTIAL, metric_key

UNDEFINED = "\N{EN DASH}"
PLUS_MINUS = "± is the half-width of the 95% interval of the mean over seeds."
PAIRED = "Where the runs' records allow, ± also counts how few examples there are to test on."
MARKED = f"A {PARTIAL} marks a mean that lacks some of its runs or sites."


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:z.1f}"


def with_interval(
    estimate: Mapping[str, Any] | None, partial: bool, sign: str = "", decimals: int = 1
) -> str:
    """In %. Every number after a ± is written here, so that it has one meaning."""
    if estimate is None:
        return UNDEFINED
    text = f"{100 * estimate['mean']:{sign}.{decimals}f}"
    if estimate["interval"] is not None:
        text += f" ± {100 * estimate['interval']:.{decimals}f}"
    return text + PARTIAL * partial


def between(interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(f"{100 * end:{sign}.1f}" for end in interval or ())


def in_range(value: float | None, interval: Sequence[float] | None, sign: str = "") -> str:
    """In %, with the ends of an interval that need not be symmetric."""
    if value is None:
        return UNDEFINED
    return f"{100 * value:{sign}.1f}" + f" ({between(interval, sign)})" * bool(interval)


def rate_in_range(rate: Mapping[str, Any] | None) -> str:
    return in_range(rate["value"], rate["interval"]) if rate else UNDEFINED


def amount(value: float | None, decimals: int = 0) -> str:
    return UNDEFINED if value is None else f"{value:,.{decimals}f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def metric_name(metric: str) -> str:
    """From its key in results, or its value of `--metric`."""
    names = {"auroc": "AUROC", "r2": "R\N{SUPERSCRIPT TWO}", "rmse": "RMSE", "macro_f1": "macro F1"}
    names |= {"c_index": "C-index", "dice": "Dice", "hd95": "HD95"}
    return names.get(key := metric_key(metric), key.replace("_", " "))


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the capitals of AUROC."""
    return text[0].upper() + text[1:]


def points(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:+.1f}"


def assessment_rows(sites: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The headings, and a row for each site."""
    rows = [
        [
            name,
            percent(site["alone"]),
            percent(site["joined"]),
            points(site["gain"]),
            between(site["interval"], "+") or UNDEFINED,
            site["verdict"],
            percent(site["as_stranger"]),
            points(site["value_to_others"]),
        ]
        for name, site in sites.items()
    ]
    headings = ["site", "alone", "joined", "gain", "95% interval", "verdict", "stranger", "value"]
    return [headings, *rows]


def verdict_sentence(name: str, site: Mapping[str, Any]) -> str:
    if not site["interval"]:
        return f"{name} has too little data to test on, so nothing can be said of it."
    low, high = (f"{100 * abs(end):.1f}" for end in site["interval"])
    return {
        "helps": f"Joining helps {name}: it gains between {low} and {high} points.",
        "hurts": f"Joining hurts {name}: it loses between {high} and {low} points.",
        "unclear": f"For {name} it is unclear: it may lose {low} points, or gain {high}.",
    }[site["verdict"]]


def subgroup_rows(sites: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """The headings, and a row for each subgroup of each site."""
    rows = [
        [
            site,
            f"{each['column']}: {each['level']}",
            str(each["patients"]),
            in_range(each["score"], each["interval"]),
        ]
        for site, found in sites.items()
        for each in found.get("subgroups", ())
    ]
    return [["site", "subgroup", "patients", "score in % (95% interval)"], *rows]


def structure_rows(sites: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    def distance(found: Mapping[str, Any] | None) -> str:
        if not found:
            return UNDEFINED
        ends = " to ".join(f"{end:.1f}" for end in found["interval"] or ())
        return f"{found['value']:.1f}" + f" ({ends})" * bool(ends)

    rows = [
        [site, name, rate_in_range(each.get("dice")), distance(each.get("hd95"))]
        for site, found in sites.items()
        for name, each in found.get("structures", {}).items()
        if each
    ]
    return [["site", "class", "Dice in % (95% interval)", "HD95"], *rows]


def calibration_rows(sites: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    def cell(found: Mapping[str, Any] | None) -> str:
        if not found:
            return UNDEFINED
        return "{:z.2f} ({:z.2f} to {:z.2f})".format(found["value"], *found["interval"])

    rows = [
        [site, name, cell(each["slope"]), cell(each["intercept"])]
        for site, found in sites.items()
        for name, each in found.get("outcomes", {}).items()
        if each["slope"] or each["intercept"]
    ]
    return [["site", "outcome", "calibration slope", "intercept"], *rows]
