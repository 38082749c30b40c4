"""What differential privacy costs: test balanced accuracy at each epsilon, over split seeds.

    python benchmarks/privacy.py SOURCE [--epsilons 1 3 8] [--splits 5]

Every row has the features of the preset quick. A site trusts only itself, or all sites but one. The
noise has no seed, so the figures vary a little from call to call.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from presets import QUIET, features_of

import unskew
from unskew.runs import run_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 3, 8])
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    known, measure = [], run_config.usual_correlations  # they are the same in every run

    def once(*arguments):
        known[:] = known or [measure(*arguments)]
        return known[0]

    run_config.usual_correlations = once
    found, settings = defaultdict(list), {"preset": "quick", **QUIET}
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            out = Path(work, "features")
            # With an epsilon, so that all rows have the splits of a private run.
            data = features_of(
                unskew.train(arguments.source, out=out, split_seed=seed, epsilon=1, **settings)
            )
            rows = [("local-linear", None, None), ("dfl-linear", None, None)]
            rows += product(
                ("dfl-linear", "fedavg"), arguments.epsilons, (1, len(data.clients) - 1)
            )
            for method, epsilon, trusted in rows:
                own = {"method": method, "epsilon": epsilon, "trusted_sites": trusted}
                own |= {"rounds": 10} if trusted == 1 else {}  # as on a frozen backbone
                own |= {"split_seed": seed, "workers": 1}
                # From features alone, the closed form would lack the backbone's correlations.
                source = arguments.source if epsilon and method == "dfl-linear" else data
                run = unskew.train(source, out=Path(work, "run"), **own, **settings)
                found[method, epsilon, trusted].append(run.results["balanced_accuracy"])
    print("method,epsilon,trusted_sites,own,shared")
    for row, scores in found.items():
        means = (np.mean([each[kind] or np.nan for each in scores]) for kind in ("own", "shared"))
        print(*(cell or "" for cell in row), *(f"{100 * mean:.2f}" for mean in means), sep=",")


if __name__ == "__main__":
    main()
