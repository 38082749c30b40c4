"""How often the intervals that `train` prints hold the truth, on the federations of intervals.py.

    python benchmarks/headline.py [--federations 200] [--first 0]

The truth is what the run's models, and those of `local-linear`, score on 4,000 new examples.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from intervals import federation

import unskew
from unskew.data import group_numbers

QUIET = {"diagnostics": False, "workers": 1}


def measure(seed: int, work: Path) -> list[dict]:
    data, fresh = federation(seed)
    frames = {
        site: pd.DataFrame(client.train.inputs())
        .add_prefix("x")
        .assign(
            label=client.train.labels, group=[f"{site}{g}" for g in group_numbers(client.train)]
        )
        for site, client in data.clients.items()
    }
    joined = unskew.train(frames, out=work / "joined", **QUIET)
    alone = unskew.train(frames, out=work / "alone", preset="quick", method="local-linear", **QUIET)

    def truth(run: unskew.Run, site: str) -> float:
        x, y = fresh[site]
        right = run.predict(pd.DataFrame(x).add_prefix("x"), site) == y
        return right.groupby(y).mean().mean()

    return [
        {"seed": seed, "site": site, "truth": truth(joined, site), "true_alone": truth(alone, site)}
        | scores["estimate"]
        for site, scores in joined.results["clients"].items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--federations", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first federation's seed")
    parser.add_argument("--out", help="a JSON file with a record per site")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    found = []
    for seed in range(arguments.first, arguments.first + arguments.federations):
        with tempfile.TemporaryDirectory() as work:
            found += measure(seed, Path(work))
    if arguments.out:
        pd.DataFrame(found).to_json(arguments.out)
    rows = pd.DataFrame(found).dropna(subset=["interval", "gain_interval"])
    gain, is_small = rows.truth - rows.true_alone, rows.site == "small"
    (low, high), (least, most) = (np.stack(rows[key]).T for key in ("interval", "gain_interval"))
    holds = (low <= rows.truth) & (rows.truth <= high)
    for what, cases in {
        "The interval holds the true score": holds,
        "The same, at the small sites": holds[is_small],
        "The gain's interval holds the true gain": (least <= gain) & (gain <= most),
        "It lies above 0 where the true gain is 0 or less": (least > 0)[gain <= 0],
    }.items():
        print(f"{what}: {cases.sum()} of {len(cases)} sites, {cases.mean():.1%}")
    print(f"The score's mean error: {100 * (rows.score - rows.truth).mean():+.1f} points")


if __name__ == "__main__":
    main()
