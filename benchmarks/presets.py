"""A preset's test balanced accuracy over split seeds, beside training alone and pooling.

    python benchmarks/presets.py SOURCE --preset quick [--splits 10] [--out FILE.csv]

All on the same features, as a mean over sites:

    dfl-linear, shared   the run's own models, and its shared one
    local-linear         the same closed form from each site's data alone
    lda-alone            plain discriminant analysis per site, tuned on validation data
    lda-pooled           the same on all the sites' data, tuned for each site
    new-site             each site in turn joins the others' run with 10 labels a class
    new-site-alone       local-linear on those labels
    stranger             the others' shared model at that site
"""

import argparse
import csv
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import unskew
from unskew.data import Client, Examples, Federation, InputSpec, concatenate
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


def measure(source: str, preset: str, seed: int, work: Path) -> dict[str, float]:
    run = unskew.train(source, out=work / "run", preset=preset, split_seed=seed, **QUIET)
    data = features_of(run)
    alone = unskew.train(data, out=work / "alone", preset="quick", method="local-linear", **QUIET)
    sites, classes = list(data.clients.values()), len(data.classes)
    newcomers = [newcomer(data, name, seed, work) for name in data.clients]
    return {
        "dfl-linear": run.results["balanced_accuracy"]["own"],
        "shared": run.results["balanced_accuracy"]["shared"],
        "local-linear": alone.results["balanced_accuracy"]["own"],
        "lda-alone": np.mean([tuned_lda(site.train, [site], classes) for site in sites]),
        "lda-pooled": np.mean(tuned_lda(concatenate([s.train for s in sites]), sites, classes)),
        **{key: np.mean([each[key] for each in newcomers]) for key in newcomers[0]},
        "calibration-error": run.results["calibration_error"]["own"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--out", type=argparse.FileType("w"), default=sys.stdout)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows, writer = [], csv.writer(arguments.out, lineterminator="\n")
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            rows.append(measure(arguments.source, arguments.preset, seed, Path(work)))
        writer.writerows([["split_seed", *rows[0]]] * (seed == 0))
        writer.writerow([seed, *(f"{100 * value:.2f}" for value in rows[-1].values())])
        arguments.out.flush()
    writer.writerow(["mean", *(f"{100 * np.mean([r[key] for r in rows]):.2f}" for key in rows[0])])


if __name__ == "__main__":
    main()
