"""Whether each site's calibration, sets and operating point hold on test data, over split seeds.

python benchmarks/promises.py SOURCE CLASS [--sensitivity 0.9] [--coverage 0.9] [--splits 10]
"""

import argparse
import csv
import json
import tempfile
import warnings
from collections import Counter, defaultdict

import numpy as np

import unskew
from unskew.evaluation.conformal import reach_for
from unskew.metrics import calibration_error
from unskew.runs.answers_file import ANSWERS, read_rule
from unskew.runs.folder import RunFolder


def chance_error(rows: list[dict[str, str]], classes: tuple[str, ...]) -> float:
    """What a perfectly calibrated model would score on this few examples."""
    rng = np.random.default_rng(0)
    sure = np.array([max(float(row[f"p_{c}"]) for c in classes) for row in rows])
    return np.mean([calibration_error(sure, rng.random(len(sure)) < sure) for _ in range(100)])


def measure(run: unskew.Run, site: str, sought: str, coverage: float) -> dict[str, float]:
    folder = RunFolder(run).client(site)
    reach = reach_for(coverage, np.array(read_rule(folder).strangeness))
    with (folder / "predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    sets = [{c for c in run.classes if 1 - float(row[f"p_{c}"]) <= reach} for row in rows]
    covered = [row["true"] in each for row, each in zip(rows, sets, strict=True)]
    # The split gives every class a test example, so a small site's test data is rich in rare ones.
    with (folder / "splits.csv").open(newline="") as file:
        held = Counter(row["label"] for row in csv.DictReader(file))
    tested = Counter(row["true"] for row in rows)
    weights = [held[row["true"]] / tested[row["true"]] for row in rows]
    found = {
        "calibration error": run.results["clients"][site]["calibration_error"],
        "calibration error by chance": chance_error(rows, run.classes),
        "coverage": np.mean(covered),
        "coverage at the site's mix of classes": np.average(covered, weights=weights),
        "set size": np.mean(list(map(len, sets))),
    }
    answers = json.loads((folder / ANSWERS).read_text())
    if answers["operating_points"][0]["threshold"] is not None:
        found |= {r: answers["classes"][sought][r]["value"] for r in ("sensitivity", "specificity")}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("sought", metavar="class")
    parser.add_argument("--sensitivity", type=float, default=0.9)
    parser.add_argument("--coverage", type=float, default=0.9)
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    settings = {"preset": "quick", "sensitivity": {arguments.sought: arguments.sensitivity}}
    found = defaultdict(list)
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as out:
            run = unskew.train(
                arguments.source, out=out, split_seed=seed, diagnostics=False, **settings
            )
            for site in run.clients:
                for key, value in measure(run, site, arguments.sought, arguments.coverage).items():
                    found[key, site].append(value)
    for (key, site), values in sorted(found.items()):
        spread = f"{min(values):.3f} to {max(values):.3f}, {len(values)} splits"
        print(f"{key}, {site}: {np.mean(values):.3f} ({spread})")


if __name__ == "__main__":
    main()
