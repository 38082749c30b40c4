"""A site's answers in its private folder: its rule, and how that did on its test examples."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.evaluation.out_of_distribution import TrainingDistribution
from unskew.evaluation.performance import COUNTS, RATES
from unskew.evaluation.rule import Rule
from unskew.evaluation.thresholds import Cases
from unskew.runs.storage import (
    damaged,
    read_json,
    read_tensors,
    write_csv,
    write_json,
    write_tensors,
)

RULE, ANSWERS, FAMILIARITY = "calibration.json", "answers.json", "familiarity.safetensors"
CASES, OVERLAYS = "cases.safetensors", "overlays.safetensors"
CAUTIOUS = "so it has its most cautious threshold, which may refer everyone"
_COLUMNS = ("class", *COUNTS, *(rate + end for rate in RATES for end in ("", "_low", "_high")))


def write_answers(
    folder: Path,
    classes: Sequence[str],
    rule: Rule,
    performance: dict[str, Any],
) -> None:
    write_json(folder / RULE, asdict(rule))
    write_json(folder / ANSWERS, {"operating_points": named_points(rule, classes), **performance})
    if rates := best_known(performance)["classes"]:
        write_csv(folder / "answers.csv", _COLUMNS, _rows(rates))


def named_points(rule: Rule, classes: Sequence[str]) -> list[dict[str, Any]]:
    return [point | {"class": classes[point["class"]]} for point in rule.operating_points]


def write_cases(folder: Path, cases: Cases) -> None:
    write_tensors(folder / CASES, {name: torch.tensor(v) for name, v in vars(cases).items()})


def read_cases(folder: Path) -> Cases | None:
    """None for a run of format 1 or 2, and for a site that had no labels."""
    if not (folder / CASES).exists():
        return None
    return Cases(**{name: v.numpy() for name, v in read_tensors(folder / CASES).items()})


def write_overlays(folder: Path, pictures: dict[str, Any]) -> None:
    write_tensors(folder / OVERLAYS, {kind: torch.tensor(each) for kind, each in pictures.items()})


def read_overlays(folder: Path) -> dict[str, Any]:
    """Empty unless the run had `show_images`."""
    stored = read_tensors(folder / OVERLAYS) if (folder / OVERLAYS).exists() else {}
    return {kind: each.numpy() for kind, each in stored.items()}


def write_familiarity(folder: Path, familiarity: TrainingDistribution) -> None:
    tensors = {name: torch.tensor(value).float() for name, value in vars(familiarity).items()}
    write_tensors(folder / FAMILIARITY, tensors)


def read_rule(folder: Path) -> Rule | None:
    """None for a run that is older than calibration, or a site that had no labels."""
    if not ((folder / RULE).exists() or (folder / ANSWERS).exists()):
        return None
    try:
        return Rule(**read_json(folder / RULE))
    except TypeError as error:
        raise damaged(folder / RULE, error) from None


def read_answers(folder: Path) -> dict[str, Any] | None:
    return dict(read_json(folder / ANSWERS)) if (folder / ANSWERS).exists() else None


def best_known(answers: dict[str, Any]) -> dict[str, Any]:
    """How the site's answers did on all its examples if that is known, and else on its tests."""
    return dict(answers.get("cross_validated", answers))


def read_familiarity(folder: Path) -> TrainingDistribution | None:
    if not (folder / FAMILIARITY).exists():
        return None
    tensors = read_tensors(folder / FAMILIARITY)
    return TrainingDistribution(
        **{name: np.asarray(value, float) for name, value in tensors.items()}
    )


def copy_familiarity(source: Path, folder: Path) -> None:
    (folder / FAMILIARITY).unlink(missing_ok=True)
    if familiarity := read_familiarity(source):
        write_familiarity(folder, familiarity)


def unmet_sensitivities(client: str, answers: dict[str, Any], fewest_shown: int = 0) -> list[str]:
    def held(count: int) -> str:
        return str(count) if count >= fewest_shown else f"fewer than {fewest_shown}"

    return [
        f"{client} cannot promise a sensitivity of {point['sensitivity']:g} for {point['class']}, "
        + ("and keeps its ordinary labels" if point["threshold"] is None else CAUTIOUS)
        + f". That takes {point['needed']} held-out patients or examples of the class, and it has "
        f"{held(point['examples'])}."
        for point in answers.get("operating_points", ())
        if point["examples"] < point["needed"]
    ]


def _rows(classes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, found in classes.items():
        row = {"class": name} | {count: found[count] for count in COUNTS}
        for rate in filter(found.get, RATES):
            values = np.round([found[rate]["value"], *found[rate]["interval"]], 4).tolist()
            row |= dict(zip((rate, f"{rate}_low", f"{rate}_high"), values, strict=True))
        yield row
