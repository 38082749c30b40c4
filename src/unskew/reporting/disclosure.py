"""What a report may say of the sites' records. It lies outside clients/, and it gets mailed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from unskew.evaluation.performance import CURVES, RATES
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.reporting.blocks import Table
from unskew.reporting.stored import Json, ReportedRun

FEWEST_SHOWN = FEWEST_PATIENTS
MOST_COLUMNS = 20


def class_shares(counts: Sequence[int]) -> list[float]:
    """Rough enough not to give the counts back. A small class looks like an absent one."""
    rough = [count - count % FEWEST_SHOWN for count in counts]
    total = sum(rough)
    return [float(f"{count / total:.2g}") if count else 0.0 for count in rough]


def shown_counts(counts: Sequence[int]) -> list[int | None]:
    return [count if count >= FEWEST_SHOWN else None for count in counts]


def shown_performance(performance: Json) -> Json | None:
    """A site's `performance` without its counts, and without what rests on few examples."""
    if (performance.get("patients") or performance.get("examples", 0)) < FEWEST_SHOWN:
        return None

    def of_class(found: Json) -> Json:
        rates = {
            r: found[r] if found.get(r) and _is_of_many(found[r]) else None
            for r in (*RATES, "referred")
        }
        has_curves = rates["sensitivity"] and rates["specificity"]
        return rates | {
            key: found[key] for key in (*CURVES, "auroc") if key in found and has_curves
        }

    classes = {name: of_class(found) for name, found in performance["classes"].items()}
    return {key: performance[key] for key in ("examples", "scores", "always")} | {
        "classes": {name: found for name, found in classes.items() if found["sensitivity"]},
        "structures": {
            name: {metric: each for metric, each in found.items() if _is_of_many(each)}
            for name, found in performance.get("structures", {}).items()
        },
        "reliability": [each for each in performance["reliability"] if _is_of_many(each)],
        "outcomes": {
            name: _rough(found) for name, found in performance.get("outcomes", {}).items()
        },
        "subgroups": [_rough_subgroup(each) for each in performance.get("subgroups", ())],
    }


def _rough(outcome: Json) -> Json:
    """An exact decision curve would count the patients between two thresholds."""
    curves = dict(outcome.get("decisions", {}))
    for name in curves.keys() - {"thresholds"}:
        # A false alarm counts by the odds of the threshold.
        steps = (
            FEWEST_SHOWN * max(1, t / (1 - t)) / outcome["patients"] for t in curves["thresholds"]
        )
        curves[name] = [
            round(round(v / s) * s, 4) + 0.0 for v, s in zip(curves[name], steps, strict=True)
        ]
    return outcome | {"decisions": curves}


def _rough_subgroup(found: Json) -> Json:
    """Or the site's whole score, less these, would give that of a subgroup which is left out."""
    patients, interval = found["patients"], found["interval"]
    rounded = {
        "score": round(found["score"], 2),
        "interval": interval and [round(v, 2) for v in interval],
    }
    return found | rounded | {"patients": patients - patients % FEWEST_SHOWN}


def _is_of_many(share: Json) -> bool:
    """Earlier releases counted only the examples."""
    return bool((share.get("patients") or share["of"]) >= FEWEST_SHOWN)


def counts_table(counts: Mapping[str, Sequence[int | None]], classes: Sequence[str]) -> list[Table]:
    """With many classes, it says only how many of them are scarce."""
    note = (
        "A class with few test examples moves a mean over classes far, which widens the interval."
    )
    if len(classes) > MOST_COLUMNS:
        columns = [f"classes with {FEWEST_SHOWN} or more", "with fewer"]
        cells = {n: [len(each) - each.count(None), each.count(None)] for n, each in counts.items()}
        rows = [[name, *map(str, each)] for name, each in cells.items()]
    else:
        columns = list(classes)
        rows = [[n, *(str(c or f"<{FEWEST_SHOWN}") for c in each)] for n, each in counts.items()]
    return [Table("Test examples by class", ["site", *columns], rows, note)] if rows else []


def pooled_confusion(runs: Iterable[ReportedRun]) -> Json | None:
    """Shares of each true class, over two or more sites. `cells` has the large ones alone.

    It takes every site's matrix or none, since the whole ones may be just those without errors.
    """
    totals: Counter[tuple[int, int]] = Counter()
    pooled = 0
    for run in (run for run in runs if run.results):
        tested = [name for name, scores in run.results["clients"].items() if scores["test"]]
        matrices = run.confusions()
        if len(tested) < 2 or set(tested) - set(matrices):
            return None
        pooled += 1
        patients = run.tested_patients()
        scarce = {label for label, count in patients.items() if count < FEWEST_SHOWN}
        for true, taken, count in (cell for name in tested for cell in matrices[name]):
            totals[true, taken] += count * (true not in scarce)
    sizes: Counter[int] = Counter()
    for (true, _), count in totals.items():
        sizes[true] += count

    def share(count: int, size: int) -> float:
        return 1.0 if count == size else min(round(count / size, 2), 0.99)

    cells = [
        {"true": true, "predicted": taken, "share": share(count, sizes[true])}
        for (true, taken), count in sorted(totals.items())
        if count >= FEWEST_SHOWN * pooled  # each run scores the same examples again
    ]
    return {"cells": cells} if cells else None
