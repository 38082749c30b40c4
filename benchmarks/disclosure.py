"""What a default study tells of who took part, and what hiding that costs.

    python benchmarks/disclosure.py SOURCE [--splits 5] [--attacks 2]

The cost is the test balanced accuracy with exact moments, less that with a real site's.

For an attack, each site's patients are dealt to the study (two fifths), to the attacker (as many)
and to strangers. The attacker holds what the coordinator or any one site receives, and scores
members and strangers. The figure is the AUROC of the party and the ridge that do best.

    leverage     a candidate's leverage in the attacker's own second moments, over the study's
    alike        the same, after the attacker has blurred theirs as a site does
    class means  how far the study's mean of the candidate's class lies their way, once whitened
"""

import argparse
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from presets import QUIET, balanced, features_of
from sklearn.metrics import roc_auc_score

import unskew
from unskew.data import Client, Examples, Federation, concatenate, group_numbers
from unskew.engine.client.folds import local_data
from unskew.heads.moments import Totals, symmetric
from unskew.heads.stacking import applied, deal
from unskew.privacy.floor import Floor
from unskew.tensors import Tensors, section
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.disclosure import USUAL_FLOOR, sent_moments

FLOORS = {"exact": Floor(), "study": USUAL_FLOOR}
RIDGES = (0.01, 0.1, 1, 10)


def model_for(data: Federation):
    model = choose_settings({}, data.spec).build(data.spec, len(data.classes))
    settings = model.method.task.settings.model_copy(update={"freeze": True})  # as for images
    model.method.task = replace(model.method.task, settings=settings)
    return model


def sent(data: Federation, parts: dict[str, Examples], floor: Floor) -> dict[str, Tensors]:
    clients = {name: Client(each, each, each) for name, each in parts.items()}
    ((_, replies),) = sent_moments(model_for(data), replace(data, clients=clients), floor)
    return {reply.client: section(reply.tensors, "moments/") for reply in replies}


def total(parts: list[Tensors]) -> Tensors:
    return {name: sum(part[name].double() for part in parts) for name in parts[0]}


def scores(data: Federation, floor: Floor) -> dict[str, float]:
    parts = sent(data, {name: c.train for name, c in data.clients.items()}, floor)
    head, everyone = model_for(data).method.final_head, total([*parts.values()])
    shared, found = head.shared(Totals(everyone)), []
    for name, client in data.clients.items():
        groups, x = torch.tensor(group_numbers(client.train)), torch.tensor(client.test.inputs())
        fit = head.personalise(local_data(client.train, groups, torch.ones(len(data.classes))))
        own = fit.head(Totals.of_others(everyone, parts[name]))
        found.append([balanced(applied(each, x).numpy(), client.test) for each in (own, shared)])
    return dict(zip(("own", "shared"), 100 * np.mean(found, 0), strict=True))


def dealt(data: Federation, most: int | None, seed: int) -> list[dict[str, Examples]]:
    """The study's examples, the attacker's and the strangers'."""
    parts, rng = [{}, {}, {}], np.random.default_rng(seed)
    for name, client in data.clients.items():
        every = concatenate(list(client.splits().values()))
        fifths = deal(torch.tensor(every.labels), torch.tensor(group_numbers(every)), 5, seed)
        for place, part in enumerate(parts):
            part[name] = every.take(rng.permutation(np.flatnonzero(fifths // 2 == place))[:most])
    return parts


def attacks(data: Federation, most: int | None, seed: int) -> dict[tuple[str, str], float]:
    members, own, strangers = dealt(data, most, seed)
    theirs = {kind: sent(data, own, floor) for kind, floor in FLOORS.items()}
    study, found = {kind: sent(data, members, floor) for kind, floor in FLOORS.items()}, {}
    for party in (None, *data.clients):
        others = [name for name in data.clients if name != party]
        x = torch.tensor(np.concatenate([own[name].inputs() for name in others])).double()
        tried = [part[name] for part in (members, strangers) for name in others]
        is_member = np.repeat([1] * len(others) + [0] * len(others), [*map(len, tried)])
        centre, scale = x.mean(0), 1 / x.std(0).clamp(min=1e-6)
        z = (torch.tensor(np.concatenate([each.inputs() for each in tried])) - centre) * scale
        labels = np.concatenate([each.labels for each in tried])
        known, seen = (
            {
                kind: View(total([each[kind][n] for n in others]), centre, scale, z)
                for kind in FLOORS
            }
            for each in (theirs, study)
        )
        for kind, view in seen.items():
            guesses = {
                "leverage": known["exact"].leverages / view.leverages,
                "alike": known[kind].leverages / view.leverages,
                "class means": known["exact"].toward(view, labels),
            }
            for attack, by_ridge in guesses.items():
                best = max(roc_auc_score(is_member, each) for each in by_ridge)
                found[kind, attack] = max(found.get((kind, attack), 0), best)
    return found


class View:
    """Some candidates `z`, in the light of one total."""

    def __init__(self, sums: Tensors, centre: torch.Tensor, scale: torch.Tensor, z: torch.Tensor):
        size, mean = sums["counts"].sum(), sums["sums"].sum(0) / sums["counts"].sum()
        squares = symmetric(sums["within"] + sums["between"]) / size
        squares += centre.outer(centre) - mean.outer(centre) - centre.outer(mean)
        values, self.vectors = torch.linalg.eigh((squares * scale.outer(scale)).float())
        self.weights = 1 / (values.clamp(min=0) + torch.tensor(RIDGES)[:, None])
        self.z, self.means = z.float(), ((Totals(sums).means - centre) * scale).float()
        self.known = sums["counts"] > 0
        self.leverages = self.weights @ (self.z @ self.vectors).square().T

    def toward(self, study: "View", labels: np.ndarray) -> torch.Tensor:
        gaps = (study.means - self.means) * (study.known & self.known)[:, None] @ self.vectors
        along = (self.z - (self.means + study.means)[labels] / 2) @ self.vectors
        lengths = (self.weights @ gaps.square().T).sqrt().clamp(min=1e-9)
        return self.weights @ (along * gaps[labels]).T / lengths[:, labels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--attacks", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = []
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            data = features_of(
                unskew.train(arguments.source, out=Path(work), split_seed=seed, **QUIET)
            )
            for kind, floor in FLOORS.items():
                rows += [("whole", name, kind, v) for name, v in scores(data, floor).items()]
            for size, most in (("whole", None), ("100 a site", 100)) * (seed < arguments.attacks):
                rows += [(size, a, kind, v) for (kind, a), v in attacks(data, most, seed).items()]
    table = pd.DataFrame(rows, columns=["data", "measure", "moments", "value"])
    print(table.pivot_table("value", ["data", "measure"], "moments", sort=False).round(3).to_csv())


if __name__ == "__main__":
    main()
