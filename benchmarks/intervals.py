"""How often the intervals and verdicts of `assess` are right, where the truth is known.

    python benchmarks/intervals.py [--federations 200] [--first 0]

Each federation has three sites of 20 to 400 examples, with skewed noise, rare classes and, in half
of them, groups of near copies. In a quarter the sites have nothing in common. Another quarter is
made for a large gain: the sites are alike, and the signal is strong but spread over 300 features.
A site's true gain is that of the models which `train` makes from all the data, on 4,000 new
examples.
"""

import argparse
import csv
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import unskew
from unskew.data import Client, Examples, Federation
from unskew.inputs import INPUTS, InputSpec
from unskew.metrics import score

FRESH = 4000
LARGE = 0.15
EVERYTHING = {"preset": "quick", "test_share": 0, "validation_share": 0, "diagnostics": False}
EVERYTHING |= {"overwrite": True, "workers": 1}


def federation(seed: int) -> tuple[Federation, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The sites, and new examples of the classes that are scored at each."""
    rng = np.random.default_rng(seed)
    classes, features = rng.choice([2, 3, 5]), rng.choice([10, 50, 150])
    signal, copies = rng.uniform(1, 2.5), rng.choice([1, 2])
    common, own = [(0, 1), (1, 0), (1, 0.4), (1, 0)][seed % 4]
    if seed % 4 == 3:
        classes, features, signal = rng.choice([3, 5]), 300, signal + 1.5

    def directions(count: int) -> np.ndarray:
        return rng.normal(size=(count, features)) / features**0.5

    def noise(count: int) -> np.ndarray:
        return (rng.gamma(4, size=(count, features)) - 4) / 2

    invariant, clients, fresh = directions(classes), {}, {}
    for site, (fewest, most) in {
        "small": (20, 60),
        "middle": (60, 150),
        "large": (150, 400),
    }.items():
        means = signal * (common * invariant + own * directions(classes)) + directions(1)
        shares = rng.dirichlet([rng.choice([1, 10])] * classes)
        groups = np.arange(rng.integers(fewest, most) // copies).repeat(copies)
        y = rng.choice(classes, groups.max() + 1, p=shares)[groups]
        x = means[y] + 0.95 * noise(groups.max() + 1)[groups] + 0.31 * noise(len(y))
        keys, rows = np.fromiter(((f"{site} {g}",) for g in groups), object), np.arange(len(y))
        train = Examples(INPUTS["vectors"], x.astype(np.float32), rows, y, rows, identities=keys)
        clients[site] = Client(train, train.take(slice(0)), train.take(slice(0)))
        # A class of one patient cannot be held out, so `train` and `assess` do not score it.
        y = rng.choice(np.flatnonzero(np.bincount(y) > copies), FRESH)
        fresh[site] = means[y] + 0.95 * noise(FRESH) + 0.31 * noise(FRESH), y
    names = tuple(map(str, range(classes)))
    return Federation(dict(sorted(clients.items())), names, InputSpec((int(features),)), ""), fresh


def measure(seed: int, work: Path) -> list[dict[str, float]]:
    data, fresh = federation(seed)
    assessment = unskew.assess(data, out=work / "assessment", diagnostics=False)
    joined = unskew.train(data, out=work / "joined", **EVERYTHING)
    alone = unskew.train(data, out=work / "alone", method="local-linear", **EVERYTHING)

    @torch.no_grad()
    def truth(run: unskew.Run, site: str) -> float:
        x, y = fresh[site]
        return score("balanced_accuracy", run.model(site)(torch.tensor(x).float()).numpy(), y)

    return [
        {"seed": seed, "site": site, "truth": truth(joined, site) - truth(alone, site)}
        | dict(zip(["low", "high"], found["interval"], strict=True))
        for site, found in assessment.clients.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--federations", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first federation's seed")
    parser.add_argument("--out", type=argparse.FileType("w"), help="a CSV with a row per site")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = []
    for seed in range(arguments.first, arguments.first + arguments.federations):
        with tempfile.TemporaryDirectory() as work:
            rows += measure(seed, Path(work))
    if arguments.out:
        writer = csv.DictWriter(arguments.out, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({k: v if k == "site" else round(v, 4) for k, v in r.items()} for r in rows)

    truth, low, high = (np.array([row[key] for row in rows]) for key in ("truth", "low", "high"))
    is_small, holds = (
        np.array([row["site"] == "small" for row in rows]),
        (low <= truth) & (truth <= high),
    )
    for what, cases in {
        "The interval holds the true gain": holds,
        "The same, at the small sites": holds[is_small],
        "`helps` where the true gain is 0 or less": (low > 0)[truth <= 0],
        f"`helps` where it is {100 * LARGE:.0f} points or more": (low > 0)[truth >= LARGE],
        "The same, at sites of 60 examples or more": (low > 0)[(truth >= LARGE) & ~is_small],
    }.items():
        print(f"{what}: {cases.sum()} of {len(cases)} sites, {cases.mean():.1%}")


if __name__ == "__main__":
    main()
