"""What differential privacy costs: test balanced accuracy at each epsilon, over split seeds.

    python benchmarks/privacy.py SOURCE [--epsilons 1 3 8] [--splits 5]

Every row has the features of the preset quick and a delta of 1e-5. The noise has no seed, so the
figures vary a little from call to call.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from presets import QUIET, features_of

import unskew


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 3, 8])
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = [("local-linear", None), ("dfl-linear", None)]
    rows += [(method, e) for method in ("dfl-linear", "fedavg") for e in arguments.epsilons]
    found, settings = defaultdict(list), {"preset": "quick", **QUIET}
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            out = Path(work, "features")
            # With an epsilon, so that all rows have the splits of a private run.
            data = features_of(
                unskew.train(arguments.source, out=out, split_seed=seed, epsilon=1, **settings)
            )
            for method, epsilon in rows:
                own = {"method": method, "epsilon": epsilon, "rounds": 10}
                run = unskew.train(data, out=Path(work, "run"), **own, **settings)
                found[method, epsilon].append(run.results["balanced_accuracy"])
    print("method,epsilon,own,shared")
    for (method, epsilon), scores in found.items():
        means = (np.mean([each[kind] or np.nan for each in scores]) for kind in ("own", "shared"))
        print(method, epsilon or "", *(f"{100 * mean:.2f}" for mean in means), sep=",")


if __name__ == "__main__":
    main()
