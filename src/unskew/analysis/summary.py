"""From the scores of runs to means, intervals and paired differences.

A mean that lacks a planned run or a site is marked. It ranks only if it lacks nothing that the
other methods have, since a missing run or site is often the one that would have scored worst.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, TypedDict

from unskew.metrics import metric_key
from unskew.metrics.uncertainty import NORMAL_95
from unskew.text import some

KINDS = ("own", "worst", "shared", "unseen")
Row = Mapping[str, Any]
"""A run's `method`, `seed`, `hold_out` and KINDS, and by kind any sites that are `left_out`."""
Draw = tuple[int, str]
"""A seed and the held-out sites. Runs of different methods are paired by it."""
TestError = Callable[[str, str, str], float | None]
"""From a kind of score, a method and any rival to the standard error that the test examples leave
in that score, or in the lead on the rival."""


class Estimate(TypedDict):
    """A mean over seeds. One seed has no deviation."""

    mean: float
    deviation: float | None
    interval: float | None
    """The half-width of the 95% interval, which is printed after ±. It is Student's over the
    seeds. Where the runs' records allow, it also counts the test examples, and then one seed has
    it too."""


class MethodScores(TypedDict):
    """One method's test scores over the seeds of a comparison."""

    seeds: int
    """The number of seeds that have a finished run."""
    own: Estimate | None
    worst: Estimate | None
    shared: Estimate | None
    unseen: Estimate | None
    partial: dict[str, str]
    """For each of those four that lacks runs or sites, what it covers: "2 of 3 seeds"."""
    ranked: bool
    """Whether `own` has every planned run, and every site that any other run has."""
    difference: Estimate | None
    """The lead in `own` on the best baseline, paired by seed. None unless it is ranked."""


class Summary(TypedDict):
    best_baseline: str | None
    methods: dict[str, MethodScores]


def estimate(values: Sequence[float]) -> Estimate | None:
    from scipy.special import stdtrit

    if len(values) < 2:
        return {"mean": values[0], "deviation": None, "interval": None} if values else None
    deviation = stdev(values)
    interval = float(stdtrit(len(values) - 1, 0.975)) * deviation / len(values) ** 0.5
    return {"mean": fmean(values), "deviation": deviation, "interval": interval}


def over_seeds(values: Mapping[Draw, float]) -> Estimate | None:
    """A seed's hold-outs are averaged first: they are not independent draws."""
    by_seed = defaultdict(list)
    for (seed, _), value in values.items():
        by_seed[seed].append(value)
    return estimate([fmean(each) for each in by_seed.values()])


def with_test_noise(found: Estimate | None, error: float | None) -> Estimate | None:
    """Seeds share their test examples, so their spread says nothing of how few those are."""
    if found is None or error is None:
        return found
    return found | {"interval": math.hypot(found["interval"] or 0, NORMAL_95 * error)}


def draws_with(client: str, draws: Iterable[Draw]) -> list[Draw]:
    """Those in which the site trains."""
    return [draw for draw in draws if f";{client};" not in f";{draw[1]};"]


def figures_of(results: Mapping[str, Any], metric: str) -> dict[str, Any]:
    """The part of a `Row` that a run's results give."""
    key = metric_key(metric)
    return dict(results[key]) | {"left_out": results["left_out"].get(key, {})}


def summarise(
    rows: Sequence[Row],
    baselines: Collection[str],
    draws: Iterable[Draw] = (),
    methods: Iterable[str] = (),
    test_error: TestError = lambda *_: None,
) -> Summary:
    """`draws` and `methods` are what was planned, where that is more than the rows show."""
    planned = {*draws, *map(_draw, rows)}
    grouped: dict[str, list[Row]] = {method: [] for method in methods}
    for row in rows:
        grouped.setdefault(row["method"], []).append(row)
    own = {method: _values(mine, "own") for method, mine in grouped.items()}
    ranked = {method for method in grouped if own[method] and own[method].keys() == planned}
    ranked -= _short_of_clients(rows)
    rivals = [method for method in grouped if method in ranked and method in baselines]
    best = max(rivals, key=lambda method: fmean(own[method].values()), default=None)

    def scores(method: str, mine: list[Row]) -> MethodScores:
        rival = own[best] if best and best != method and method in ranked else {}
        partial = {kind: _coverage(mine, kind, planned) for kind in KINDS}
        lead = over_seeds({draw: own[method][draw] - rival[draw] for draw in rival})
        error = test_error("own", method, best) if lead and best else None

        def mean(kind: str) -> Estimate | None:
            return with_test_noise(over_seeds(_values(mine, kind)), test_error(kind, method, ""))

        return {
            "seeds": len({row["seed"] for row in mine}),
            "own": mean("own"),
            "worst": mean("worst"),
            "shared": mean("shared"),
            "unseen": mean("unseen"),
            "partial": {kind: covered for kind, covered in partial.items() if covered},
            "ranked": method in ranked,
            "difference": with_test_noise(lead, error),
        }

    return {"best_baseline": best, "methods": {m: scores(m, mine) for m, mine in grouped.items()}}


def explain_partial(
    methods: Mapping[str, Mapping[str, Any]], shown: Collection[str] = KINDS
) -> list[str]:
    """A sentence for each method that has a marked mean among the kinds that are `shown`."""
    sentences = []
    for method, scores in methods.items():
        kinds = defaultdict(list)
        for kind, covered in scores["partial"].items():
            if kind in shown:
                kinds[covered].append(kind)
        parts = [f"{covered} ({', '.join(each)})" for covered, each in kinds.items()]
        if parts:
            fate = "" if scores["ranked"] else " It is not ranked."
            sentences.append(f"{method} has {'; '.join(parts)}.{fate}")
    return sentences


def _draw(row: Row) -> Draw:
    return row["seed"], row["hold_out"]


def _values(rows: Iterable[Row], kind: str) -> dict[Draw, float]:
    return {_draw(row): row[kind] for row in rows if row[kind] is not None}


def _left_out(row: Row, kind: str) -> set[str]:
    return set(row.get("left_out", {}).get(kind, ()))


def _short_of_clients(rows: Sequence[Row]) -> set[str]:
    """The methods that lack a site which another run scored on the same data."""
    scored = [row for row in rows if row["own"] is not None]
    never: dict[str, set[str]] = {}
    for row in scored:
        lacking = _left_out(row, "own")
        never[row["hold_out"]] = never.get(row["hold_out"], lacking) & lacking
    return {row["method"] for row in scored if _left_out(row, "own") - never[row["hold_out"]]}


def _coverage(rows: Sequence[Row], kind: str, planned: set[Draw]) -> str:
    """Empty if nothing is lacking, or if the method has no such figure at all."""
    done, parts = len(_values(rows, kind)), []
    if done < len(planned) and (done or kind == "own"):
        unit = "seeds" if len({hold_out for _, hold_out in planned}) == 1 else "runs"
        parts.append(f"{done} of {len(planned)} {unit}")
    if clients := sorted({client for row in rows for client in _left_out(row, kind)}):
        parts.append(f"no score from {some(clients)}")
    return " and ".join(parts)
