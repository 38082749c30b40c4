"""From stored runs to every number of a report, as plain values. docs/report.md lists the keys."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from pathlib import Path
from statistics import fmean
from typing import Any

from unskew.analysis.effects import column_effects
from unskew.analysis.pairing import Pairing
from unskew.analysis.summary import (
    Draw,
    draws_with,
    explain_partial,
    over_seeds,
    summarise,
    with_test_noise,
)
from unskew.analysis.training_warnings import training_warnings
from unskew.errors import InputError
from unskew.inputs import INPUTS
from unskew.metrics import mean_of_defined
from unskew.reporting.disclosure import class_shares, pooled_confusion, shown_counts
from unskew.reporting.sites import describe_sites
from unskew.reporting.stored import Json, Methods, ReportedRun, StoredComparison, site_scores
from unskew.runs.folder import RunFolder
from unskew.runs.migrate import FORMAT
from unskew.runs.score_warnings import score_warnings
from unskew.runs.trained import StoredRun

ALONE = ("local", "local-linear")
COSTS = ("steps", "seconds", "megabytes")
FEWEST_SEEDS = 3
"""Two seeds often agree by luck, and then their interval has no width."""
THEOREM = ("gradient_norm", "running_mean", "separation_moment", "alignment_moment", "drift")


def gather_numbers(root: Path, methods: Methods) -> Json:
    runs = [run for each in methods.values() for run in each]
    first = runs[0]
    comparison, metric = StoredComparison(root), first.config["metric"]
    draws = {*comparison.planned, *(run.draw for run in runs)}
    rows = [run.row(metric) for run in runs if run.results]
    # A single run's intervals are given site by site.
    pairing = Pairing(metric, {m: _folders(each) for m, each in methods.items() if comparison.runs})
    labels = [*comparison.summary["methods"], *methods]
    scores = summarise(rows, (), draws, labels, pairing.error)["methods"]
    alone = _alone(methods)
    described = {
        label: {
            "scores": scores[label] if scores[label]["seeds"] else None,
            "clients": _clients(each, [] if each[0].config["method"] in ALONE else alone, draws),
            **_describe(each, len(draws)),
        }
        for label, each in methods.items()
    }
    diverged = comparison.summary["diverged"]
    warnings = [f"{name} diverged and is left out. Try a lower --lr." for name in diverged]
    if len(scores) > 1 or len(draws) > 1:
        warnings += explain_partial(scores)
    sites, unmet = describe_sites(first) if RunFolder(root).finished else ({}, [])
    deployment = first.manifest["data"].get("deployment")
    references = {label for label, each in methods.items() if each[0].config["method"] == "pooled"}
    rivals = {label for label in scores if scores[label]["ranked"]} - references
    # The closed form of a table has no network, whatever the settings name.
    kind = first.manifest["input"]["kind"]
    is_used = not (kind in INPUTS and INPUTS[kind].is_features) or any(run.history for run in runs)
    is_one_split = len({tuple(run.config["hold_out"]) for run in runs}) == 1
    return {
        "format": FORMAT,
        "metric": metric,
        "task": first.config["task"],
        **sites,
        **(_columns(first) if sites else {}),
        "coordinator": bool(deployment) and not deployment["terms"]["site"],
        "federated": first.config["method"] not in (*ALONE, "pooled"),
        "benchmark": first.manifest["data"].get("benchmark"),
        "backbone": first.config["backbone"] if is_used else None,
        "classes": first.manifest["classes"],
        "clients": sorted({client for run in runs for client in run.manifest["clients"]}),
        "verdict": _verdict([row for row in rows if row["method"] in rivals], methods),
        "test_counts": _test_counts(first) if len(runs) > 1 and is_one_split else {},
        "warnings": warnings + _warnings(methods) + unmet,
        "data": next((_data(run) for run in runs if "data" in run.diagnostics), None),
        "methods": described,
    }


def _columns(run: ReportedRun) -> Json:
    """A run's own code is never imported for a report, and some methods make no shared model."""
    if not run.manifest["input"]["table"] or run.config["method"] in ALONE:
        return {}
    try:
        return {"columns": column_effects(StoredRun(run.folder.path))}
    except InputError:
        return {}


def _alone(methods: Methods) -> list[ReportedRun]:
    """Of the ways to train alone, the one that validates best."""

    def validation(runs: list[ReportedRun]) -> float:
        return mean_of_defined(run.results.get("validation") for run in runs) or 0.0

    ways = (runs for runs in methods.values() if runs[0].config["method"] in ALONE)
    return max(ways, key=validation, default=[])


def _folders(runs: list[ReportedRun]) -> dict[Draw, RunFolder]:
    return {run.draw: run.folder for run in runs if run.results}


def _test_counts(run: ReportedRun) -> dict[str, list[int | None]]:
    counts = {}
    for client, cells in run.confusions().items():
        sizes = [0] * len(run.manifest["classes"])
        for true, _, count in cells:
            sizes[true] += count
        counts[client] = shown_counts(sizes)
    return counts


def _warnings(methods: Methods) -> list[str]:
    """A sentence for each method and kind of trouble, or a single one if all runs have it."""

    def of(run: ReportedRun) -> dict[str, str]:
        classes = len(run.manifest["classes"])
        found = training_warnings(run.history, run.diagnostics, run.task.loss_name)
        return found | score_warnings(run.results, run.history, classes) if run.results else found

    found = {label: [of(run) for run in runs] for label, runs in methods.items()}
    every = [each for runs in found.values() for each in runs]
    if len(every) == 1:
        return list(every[0].values())
    of_data = ("left out", "rare classes", "withheld classes", "one class")
    common = {
        kind: text
        for kind, text in every[0].items()
        if kind.startswith(of_data) and all(each.get(kind) == text for each in every)
    }
    sentences = list(common.values())
    for label, runs in found.items():
        for kind in dict.fromkeys(kind for run in runs for kind in run if kind not in common):
            messages = [run[kind] for run in runs if kind in run]
            where = f" ({len(messages)} of {len(runs)} runs)" if len(runs) > 1 else ""
            sentences.append(f"{label}{where}: {messages[0]}")
    return sentences


def _data(run: ReportedRun) -> Json:
    shares = {client: class_shares(counts) for client, counts in run.class_counts().items()}
    return {k: run.diagnostics["data"][k] for k in ("attribute", "skew")} | {"class_shares": shares}


def _verdict(rows: Sequence[Json], methods: Methods) -> Json | None:
    """The best method's lead is paired by seed, and supported if its interval stays above 0."""
    own = {label: m["own"] for label, m in summarise(rows, ())["methods"].items() if m["own"]}
    if not own:
        return None
    best, runner_up, *_ = [*sorted(own, key=lambda label: -own[label]["mean"]), ""]
    metric = methods[best][0].config["metric"]
    pairing = Pairing(metric, {label: _folders(runs) for label, runs in methods.items()})
    lead = summarise(rows, {runner_up}, test_error=pairing.error)["methods"][best]["difference"]
    seeds = len({row["seed"] for row in rows}) if lead else 0
    return {
        "best": best,
        "runner_up": runner_up or None,
        "lead": lead,
        "seeds": seeds,
        "supported": lead["mean"] > (lead["interval"] or 0)
        if lead and seeds >= FEWEST_SEEDS
        else None,
    }


def _clients(runs: list[ReportedRun], alone: list[ReportedRun], draws: set[Draw]) -> Json:
    """Each site's score, and its gain on training alone if both have all their runs."""
    metric = runs[0].config["metric"]
    scores, baseline = site_scores(runs, metric), site_scores(alone, metric)
    pairing = Pairing(metric, {"joined": _folders(runs), "alone": _folders(alone)})
    errors = pairing.by_client("own", "joined", "alone")
    described = {}
    for client, own in sorted(scores.items()):
        other, partial = baseline[client], len(own) < len(draws_with(client, draws))
        paired = not partial and own.keys() == other.keys()
        gain = over_seeds({draw: own[draw] - other[draw] for draw in own}) if paired else None
        gain = with_test_noise(gain, errors.get(client))
        described[client] = {"score": over_seeds(own), "partial": partial, "gain": gain}
    return described


def _describe(runs: list[ReportedRun], planned: int) -> Json:
    finished = [run.results for run in runs if run.results]
    histories = [_with_totals(run.history) for run in runs]
    terms = dict.fromkeys(term for history in histories for r in history for term in r["losses"])
    probed = [run.diagnostics for run in runs if "sample" in run.diagnostics]
    same_sample = [each for each in probed if each["sample"] == probed[0]["sample"]]

    def curves(keys: Iterable[str], part: Callable[[Json], Json]) -> Json:
        return {key: curve for key in keys if (curve := _curve(histories, part, key, planned))}

    return {
        "planned": planned,
        "runs": len(runs),
        "finished": len(finished),
        "rounds": {"done": min(map(len, histories)), "planned": runs[0].config["rounds"]},
        **{key: runs[0].config[key] for key in ("reestimate", "restyle")},
        "cost": {key: mean_of_defined(results[key] for results in finished) for key in COSTS},
        "curves": curves(("validation", "validation_loss"), lambda record: record),
        "losses": curves(terms, lambda record: record["losses"]),
        "convergence": curves(THEOREM, lambda record: record.get("convergence", {})),
        "confusion": pooled_confusion(runs),
        "sample": probed[0]["sample"] if probed else None,
        "cross_accuracy": _mean([each["cross_accuracy"] for each in same_sample]),
        "branches": _mean([each["branches"] for each in probed]),
        "pair": _mean([each.get("pair") for each in probed]),
        "not_probed": next(filter(None, (run.why_not_probed() for run in runs)), None),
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


def _curve(
    histories: list[list[Json]], part: Callable[[Json], Json], key: str, planned: int
) -> Json | None:
    """Per round, the mean, lowest and highest value of the runs that have one."""
    rounds = defaultdict(list)
    for record in sorted(chain(*histories), key=lambda record: record["round"]):
        if part(record).get(key) is not None:
            rounds[record["round"]].append(record)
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
        "partial": min(map(len, values)) < planned,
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
