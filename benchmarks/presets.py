"""A preset's test balanced accuracy over split seeds, beside training alone and pooling.

    python benchmarks/presets.py SOURCE [--preset accurate] [--splits 10] [--out FILE.csv]

All on the same features, as a mean over sites:

    dfl-linear, shared   the run's own models, and its shared one
    local-linear         the same closed form from each site's data alone
    lda-alone            plain discriminant analysis per site, tuned on validation data
    lda-pooled           the same on all the sites' data, tuned for each site
    new-site             each site in turn joins the others' run with 10 labels a class
    new-site-alone       local-linear on those labels
    stranger             the others' shared model at that site

The last three take most of the time, and are measured on the first --newcomers splits alone.
"""

import argparse
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import unskew
from unskew.data import Client, Examples, Federation, concatenate
from unskew.inputs import InputSpec
from unskew.metrics import score
from unskew.runs.features_file import read_features
from unskew.runs.folder import RunFolder

PER_CLASS = 10
SHRINKAGES = (0.03, 0.1, 0.3, 1, 3, 10)
QUIET = {"diagnostics": False, "overwrite": True}


def features_of(run: unskew.Run) -> Federation:
    count = run.model()[1].head.in_features
    clients = {name: read_features(RunFolder(run).client(name), count) for name in run.clients}
    return Federation(clients, run.classes, InputSpec((count,)), "features")


def balanced(logits: np.ndarray, examples: Examples) -> float:
    return score("balanced_accuracy", logits, examples.labels)


def tuned_lda(train: Examples, sites: list[Client], classes: int) -> list[float]:
    """Each site's test score, under the shrinkage that its validation data prefers."""
    x, y = train.inputs().astype(float), train.labels
    counts = np.bincount(y, minlength=classes)
    means = np.eye(classes)[y].T @ x / counts.clip(1)[:, None]
    values, vectors = np.linalg.eigh(np.cov(x - means[y], rowvar=False))

    def scored(shrinkage: float, examples: Examples) -> float:
        weights = means @ vectors / (values + shrinkage * values.mean()) @ vectors.T
        biases = np.where(counts > 0, -(weights * means).sum(1) / 2, -1e9)
        return balanced(examples.inputs() @ weights.T + biases, examples)

    return [scored(max(SHRINKAGES, key=lambda s: scored(s, c.validation)), c.test) for c in sites]


def newcomer(data: Federation, name: str, seed: int, work: Path) -> dict[str, float]:
    train, test = data.clients[name].train, data.clients[name].test
    order = np.random.default_rng(seed).permutation(len(train))
    by_class = [order[train.labels[order] == label] for label in np.unique(train.labels)]
    few, nothing = (
        train.take(np.concatenate([r[:PER_CLASS] for r in by_class])),
        test.take(slice(0)),
    )
    site = replace(data, clients={name: Client(few, nothing, nothing)})
    others = replace(data, clients={n: c for n, c in data.clients.items() if n != name})
    base = unskew.train(others, out=work / "base", preset="quick", **QUIET)
    joined = unskew.adapt(base, site, client=name, out=work / "joined", **QUIET)
    alone = unskew.train(site, out=work / "alone", preset="quick", method="local-linear", **QUIET)
    models = {
        "new-site": joined.model(name),
        "new-site-alone": alone.model(name),
        "stranger": base.model(),
    }
    with torch.no_grad():
        x = torch.from_numpy(test.inputs())
        return {key: balanced(model(x).numpy(), test) for key, model in models.items()}


def measure(source: str, preset: str, seed: int, joins: bool, work: Path) -> dict[str, float]:
    run = unskew.train(source, out=work / "run", preset=preset, split_seed=seed, **QUIET)
    data = features_of(run)
    alone = unskew.train(data, out=work / "alone", preset="quick", method="local-linear", **QUIET)
    sites, classes = list(data.clients.values()), len(data.classes)
    newcomers = [newcomer(data, name, seed, work) for name in data.clients if joins]
    return {
        "dfl-linear": run.results["balanced_accuracy"]["own"],
        "shared": run.results["balanced_accuracy"]["shared"],
        "local-linear": alone.results["balanced_accuracy"]["own"],
        "lda-alone": np.mean([tuned_lda(site.train, [site], classes) for site in sites]),
        "lda-pooled": np.mean(tuned_lda(concatenate([s.train for s in sites]), sites, classes)),
        "calibration-error": run.results["calibration_error"]["own"],
        "headline": np.mean([s["estimate"]["score"] for s in run.results["clients"].values()]),
        **pd.DataFrame(newcomers).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--newcomers", type=int, default=3)
    parser.add_argument("--out", type=argparse.FileType("w"), default=sys.stdout)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = []
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            joins = seed < arguments.newcomers
            rows.append(measure(arguments.source, arguments.preset, seed, joins, Path(work)))
        table = 100 * pd.DataFrame(rows).rename_axis("split_seed")
        table[-1:].to_csv(arguments.out, float_format="%.2f", header=not seed)
        arguments.out.flush()
    table.mean().to_frame("mean").T.to_csv(arguments.out, float_format="%.2f", header=False)


if __name__ == "__main__":
    main()
