"""From the rows of results.csv to means, intervals and paired differences."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

KINDS = ("own", "worst", "shared", "unseen")
Row = Mapping[str, Any]


def estimate(values: Sequence[float]) -> dict[str, Any] | None:
    """The mean, the deviation, and the half-width of Student's 95% interval for the mean."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return {"mean": values[0], "deviation": None, "interval": None} if values else None
    deviation = stdev(values)
    interval = float(stdtrit(len(values) - 1, 0.975)) * deviation / len(values) ** 0.5
    return {"mean": fmean(values), "deviation": deviation, "interval": interval}


def summarise(rows: Sequence[Row], baselines: Collection[str]) -> dict[str, Any]:
    """Per method, an estimate over seeds of each accuracy, and of its lead on the best baseline."""
    own: dict[str, dict[tuple[int, str], float]] = defaultdict(dict)
    for row in rows:
        if row["own"] is not None:
            own[row["method"]][row["seed"], row["hold_out"]] = row["own"]
    rivals = [method for method in own if method in baselines]
    best = max(rivals, key=lambda method: fmean(own[method].values()), default=None)

    methods = {}
    for method in dict.fromkeys(row["method"] for row in rows):
        mine = [row for row in rows if row["method"] == method]
        rival = own[best] if best not in (None, method) and best else {}
        gaps = [(run[0], value - rival[run]) for run, value in own[method].items() if run in rival]
        methods[method] = {
            "seeds": len({row["seed"] for row in mine}),
            **{kind: _over_seeds((row["seed"], row[kind]) for row in mine) for kind in KINDS},
            "difference": _over_seeds(gaps),
        }
    return {"best_baseline": best, "methods": methods}


def _over_seeds(values: Iterable[tuple[int, float | None]]) -> dict[str, Any] | None:
    """A seed's hold-outs are averaged first: they are not independent draws."""
    by_seed = defaultdict(list)
    for seed, value in values:
        if value is not None:
            by_seed[seed].append(value)
    return estimate([fmean(each) for each in by_seed.values()])
