"""How a table's columns differ between sites."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from unskew.data.scaling import Spread
from unskew.data.sources.raw import RawDataset
from unskew.names import key_of
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.text import some

Summary = dict[str, Any]

MOST_SHOWN = 20
FEWEST_TO_JUDGE = 20
LARGE_GAP = 0.4
"""Between the shares of a column's cells that are empty at one site and at the others."""
MANY_ZEROS = 0.05
FAR_FROM_ZERO = 3.0
"""In deviations. Where the other values lie this far off, a 0 is hardly a measurement."""
FAR_APART = 2.0


def describe_columns(datasets: Mapping[str, RawDataset]) -> dict[str, dict[str, Summary]]:
    """By column and site, the share of `gaps`, and the numbers' spread or the `categories`."""
    names = {key_of(f.column): f.column for each in datasets.values() for f in each.fields or ()}
    described: dict[str, dict[str, Summary]] = {
        name: {client: {"rows": len(each.inputs), "gaps": 1.0} for client, each in datasets.items()}
        for name in names.values()
    }
    for client, dataset in datasets.items():
        for field, cells in zip(dataset.fields or (), dataset.inputs.T, strict=False):
            summary = described[names[key_of(field.column)]][client]
            values = cells[~np.isnan(cells)]
            summary["gaps"] = round(summary["gaps"] - len(values) / len(cells), 9)
            if field.levels is None:
                summary["mean"] = float(values.mean(dtype=float))
                summary["zeros"] = float(np.mean(values == 0))
                summary["deviation"] = float(values.std(dtype=float))
                summary["not_zero"] = list(Spread.of(values[values != 0]))
            else:
                counts = np.bincount(values.astype(int))
                common = [c for c in np.argsort(-counts, kind="stable")[:MOST_SHOWN] if counts[c]]
                summary["categories"] = {field.levels[c]: int(counts[c]) for c in common}
    return described


def differences(columns: Mapping[str, Mapping[str, Summary]]) -> Iterator[str]:
    """A sentence for each thing that may be a fault in how a site records a column."""
    for column, clients in columns.items():
        for client, own in clients.items():
            others = [summary for name, summary in clients.items() if name != client]
            for finding in _findings(own, others) if others else ():
                yield f"{column} at {client}: {finding}"


def _findings(own: Summary, others: list[Summary]) -> Iterator[str]:
    fewest = min(each["gaps"] for each in others)
    if own["gaps"] == 1:
        yield "it has no values."
    elif own["gaps"] - fewest >= LARGE_GAP:
        yield f"{own['gaps']:.0%} of it is empty, against {fewest:.0%} at the best of the others."
    theirs = Spread.pooled([Spread(*each["not_zero"]) for each in others if "not_zero" in each])
    if "mean" in own and theirs.deviation and theirs.examples >= FEWEST_TO_JUDGE:
        ours = Spread(*own["not_zero"])
        if own["zeros"] >= MANY_ZEROS and abs(theirs.mean) > FAR_FROM_ZERO * theirs.deviation:
            yield (
                f"it is 0 in {own['zeros']:.0%} of cells, while other values are about "
                f"{theirs.mean:.4g}. If 0 stands for unknown, empty those cells."
            )
        means = [each["not_zero"][1] for each in others if each.get("zeros", 1) < 1]
        # With its own mean counted, one odd site among three does not make the others look odd.
        usual = float(np.median([*means, ours.mean] if len(means) > 1 else means))
        within = min(Spread(*e["not_zero"]).deviation or np.inf for e in others if "not_zero" in e)
        is_far = abs(ours.mean - usual) > FAR_APART * max(within, ours.deviation)
        if ours.examples >= FEWEST_PATIENTS and is_far:
            yield f"its mean is {ours.mean:.4g}, against {usual:.4g} elsewhere. Check the units."
    known = {level for each in others for level in each.get("categories", ())}
    alone = [c for c, count in own.get("categories", {}).items() if c not in known and count > 1]
    if alone and any(each["gaps"] < 1 for each in others):
        yield f"no other site has {some(alone, 5)}. Check the spelling."
