"""What the sites hold, and how far they differ."""

import numpy as np

from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.stored import Json, Methods


def topics(numbers: Json, methods: Methods) -> list[Topic]:
    if (data := numbers["data"]) is None:
        return []
    figures = [*_samples(methods), *_balance(data["class_shares"], numbers["classes"])]
    skews = {kind: skew for kind, skew in data["skew"].items() if skew}
    rows = [[kind, f"{skew['score']:.2f}", skew["level"]] for kind, skew in skews.items()]
    note = "From 0, where sites are alike, to 1, where they have nothing in common."
    if appearance := skews.get("appearance"):
        note += (
            f" A linear probe tells the site from an input {appearance['probe_accuracy']:.1%} "
            f"of the time; chance is {appearance['chance']:.1%}."
        )
    table = Table("Strength of skew", ["differing in", "score", "level"], rows, note)
    text = f"The skewed attribute is {data['attribute']}." if data["attribute"] else ""
    return [Topic("What the sites hold", text, figures, [table] if rows else [])]


def _samples(methods: Methods) -> list[Figure]:
    for run in (run for runs in methods.values() for run in runs):
        if rows := {site: list(e["images"]) for site, e in run.examples.items() if "images" in e}:
            return [Figure("Sample images", charts.pictures(rows), 0.2 + 0.38 * len(rows))]
    return []


def _balance(class_shares: dict[str, list[float]], classes: list[str]) -> list[Figure]:
    if not class_shares:
        return []
    shares = 100 * np.array(list(class_shares.values()))
    highest = min(100, max(shares.max(), 300 / len(classes)))
    draw = charts.matrix(shares, list(class_shares), classes, "Class", "", highest)
    return [Figure("Classes, in rough % of training data", draw, min(4, 1 + len(shares) / 3))]
