"""From stored runs to every number of a report, as plain values. docs/report.md lists the keys."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from unskew.analysis.summary import KINDS, estimate, summarise
from unskew.analysis.symptoms import symptoms
from unskew.metrics import mean_of_defined, metric_key
from unskew.reporting.stored import Json, Methods, ReportedRun
from unskew.runs.folder import FORMAT

COSTS = ("steps", "seconds", "megabytes")
FEWEST_SEEDS = 3
"""Two seeds often agree by luck, and then their interval has no width."""
THEOREM = ("gradient_norm", "running_mean", "separation_moment", "alignment_moment", "drift")


def gather_numbers(methods: Methods, diverged: list[str]) -> Json:
    runs = [run for each in methods.values() for run in each]
    first = runs[0]
    rows = [_row(run) for run in runs if run.results]
    scores = summarise(rows, baselines=())["methods"]
    alone = next((each for each in methods.values() if each[0].config["method"] == "local"), [])
    described = {
        label: {
            "scores": scores.get(label),
            "clients": _clients(each, [] if each is alone else alone),
            **_describe(each),
        }
        for label, each in methods.items()
    }
    alarms = [f"{name} diverged and is left out. Try a lower --lr." for name in diverged]
    for label, each in methods.items():
        found = [symptoms(run.history, run.diagnostics) for run in each]
        for kind in dict.fromkeys(kind for run in found for kind in run):
            messages = [run[kind] for run in found if kind in run]
            where = f" ({len(messages)} of {len(each)} runs)" if len(each) > 1 else ""
            alarms.append(f"{label}{where}: {messages[0]}")
    references = {label for label, each in methods.items() if each[0].config["method"] == "pooled"}
    return {
        "format": FORMAT,
        "metric": first.config["metric"],
        "benchmark": first.manifest["data"].get("benchmark"),
        "backbone": first.config["backbone"],
        "classes": first.manifest["classes"],
        "clients": sorted({client for run in runs for client in run.manifest["clients"]}),
        "verdict": _verdict([row for row in rows if row["method"] not in references]),
        "warnings": alarms,
        "data": next((run.diagnostics["data"] for run in runs if "data" in run.diagnostics), None),
        "methods": described,
    }


def _row(run: ReportedRun) -> Json:
    scores = run.results[metric_key(run.results["metric"])]
    seed, hold_out = run.trial
    return {"method": run.label, "seed": seed, "hold_out": hold_out} | {k: scores[k] for k in KINDS}


def _verdict(rows: Sequence[Json]) -> Json | None:
    """The best method's lead is paired by seed, and supported if its interval stays above 0."""
    own = {label: m["own"] for label, m in summarise(rows, ())["methods"].items() if m["own"]}
    if not own:
        return None
    best, runner_up, *_ = [*sorted(own, key=lambda label: -own[label]["mean"]), ""]
    lead = summarise(rows, {runner_up})["methods"][best]["difference"]
    trials = [
        {(r["seed"], r["hold_out"]) for r in rows if r["method"] == m} for m in (best, runner_up)
    ]
    seeds = len({seed for seed, _ in trials[0] & trials[1]})
    return {
        "best": best,
        "runner_up": runner_up or None,
        "lead": lead,
        "seeds": seeds,
        "supported": lead["mean"] > lead["interval"] if lead and seeds >= FEWEST_SEEDS else None,
    }


def _clients(runs: list[ReportedRun], alone: list[ReportedRun]) -> Json:
    """Each client's score, and its gain on training alone under the same seed."""
    scores, baseline = _client_scores(runs), _client_scores(alone)

    def over_seeds(by_trial: dict[tuple[int, str], float]) -> Json | None:
        by_seed = _grouped((seed, value) for (seed, _), value in by_trial.items())
        return estimate([fmean(values) for values in by_seed.values()])

    described = {}
    for client, own in sorted(scores.items()):
        other = baseline.get(client, {})
        gains = {trial: value - other[trial] for trial, value in own.items() if trial in other}
        described[client] = {"score": over_seeds(own), "gain": over_seeds(gains)}
    return described


def _client_scores(runs: list[ReportedRun]) -> dict[str, dict[tuple[int, str], float]]:
    scores: dict[str, dict[tuple[int, str], float]] = defaultdict(dict)
    for run in runs:
        for client, own in run.results.get("clients", {}).items():
            if (value := own[metric_key(run.results["metric"])]) is not None:
                scores[client][run.trial] = value
    return scores


def _describe(runs: list[ReportedRun]) -> Json:
    finished = [run.results for run in runs if run.results]
    histories = [_with_totals(run.history) for run in runs]
    terms = dict.fromkeys(term for history in histories for r in history for term in r["losses"])
    matrices = [results["confusion"] for results in finished if "confusion" in results]
    probed = [run.diagnostics for run in runs if "sample" in run.diagnostics]
    same_sample = [each for each in probed if each["sample"] == probed[0]["sample"]]

    def curves(keys: Iterable[str], part: Callable[[Json], Json]) -> Json:
        return {key: curve for key in keys if (curve := _curve(histories, part, key))}

    return {
        "runs": len(runs),
        "finished": len(finished),
        "rounds": {"done": min(map(len, histories)), "planned": runs[0].config["rounds"]},
        **{key: runs[0].config[key] for key in ("reestimate", "restyle")},
        "cost": {key: mean_of_defined(results[key] for results in finished) for key in COSTS},
        "curves": curves(("validation", "validation_loss"), lambda record: record),
        "losses": curves(terms, lambda record: record["losses"]),
        "convergence": curves(THEOREM, lambda record: record.get("convergence", {})),
        "confusion": np.sum(matrices, axis=0).tolist() if matrices else None,
        "sample": probed[0]["sample"] if probed else None,
        "cross_accuracy": _mean([each["cross_accuracy"] for each in same_sample]),
        "branches": _mean([each["branches"] for each in probed]),
        "pair": _mean([each.get("pair") for each in probed]),
        "embedding": probed[0]["embedding"] if probed else None,
    }


def _with_totals(history: list[Json]) -> list[Json]:
    """Adds what was spent up to each round, and the running mean of the gradient norm."""
    seconds = accumulate(record["seconds"] for record in history)
    megabytes = accumulate((r["bytes_down"] + r["bytes_up"]) / 1e6 for r in history)
    records, norms = [], []
    for record, time, traffic in zip(history, seconds, megabytes, strict=True):
        measured = dict(record.get("convergence", {}))
        if "gradient_norm" in measured:
            norms.append(measured["gradient_norm"])
            measured["running_mean"] = fmean(norms)
        records.append(record | {"seconds": time, "megabytes": traffic, "convergence": measured})
    return records


def _curve(histories: list[list[Json]], part: Callable[[Json], Json], key: str) -> Json | None:
    """Per round, the mean, lowest and highest value of the runs that have one."""
    known = (r for history in histories for r in history if part(r).get(key) is not None)
    rounds = dict(sorted(_grouped((record["round"], record) for record in known).items()))
    if not rounds:
        return None
    values = [[part(record)[key] for record in records] for records in rounds.values()]
    return {
        "round": list(rounds),
        **{
            cost: [fmean(record[cost] for record in records) for records in rounds.values()]
            for cost in ("seconds", "megabytes")
        },
        "mean": [fmean(each) for each in values],
        "low": [min(each) for each in values],
        "high": [max(each) for each in values],
    }


def _mean(trees: list[Any]) -> Any:
    """The mean, leaf by leaf, of JSON values of one form."""
    trees = [tree for tree in trees if tree is not None]
    if not trees:
        return None
    if isinstance(trees[0], dict):
        return {key: _mean([tree.get(key) for tree in trees]) for key in trees[0]}
    if isinstance(trees[0], list):
        return [_mean(list(leaves)) for leaves in zip(*trees, strict=True)]
    return fmean(trees)


def _grouped(pairs: Iterable[tuple[int, Any]]) -> dict[int, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
