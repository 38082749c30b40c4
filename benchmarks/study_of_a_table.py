"""What a real site's floor and blurring cost on a table: test AUROC of studies, beside `train`.

    python benchmarks/study_of_a_table.py TABLE.csv LABEL_COLUMN SITE_COLUMN [--splits 10]

Each site's test rows are scored at the site, under its own model and under the shared one.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from presets import QUIET

import unskew


def study(
    source: str, column: dict[str, str], simulated: unskew.Run, seed: int, work: Path
) -> list:
    about = {"sites": simulated.clients, "classes": simulated.classes, "transport": "files"}
    kits = unskew.deploy.init(work / "study", **about, split_seed=seed)
    given = {"share": ["moments", "statistics"], "column": column, "mailbox": work / "box"}
    for _ in range(3):
        sites = [
            unskew.deploy.take_part(kit, source, ledger=work / name, **given)
            for name, kit in kits.items()
        ]
        if any(site.remaining for site in sites):
            unskew.deploy.coordinate(work / "study", mailbox=work / "box")
    return [site.runs[0].results["auroc"] for site in sites]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("source", "label", "site"):
        parser.add_argument(name)
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    column, found = {"label": arguments.label, "site": arguments.site}, {"train": [], "study": []}
    for seed in range(arguments.splits):
        with tempfile.TemporaryDirectory() as work:
            run = unskew.train(
                arguments.source, out=Path(work, "run"), column=column, split_seed=seed, **QUIET
            )
            found["train"].append([run.results["auroc"]])
            found["study"].append(study(arguments.source, column, run, seed, Path(work)))
    print("way,own,shared")
    for way, splits in found.items():
        scores = [
            [[site[k] or np.nan for k in ("own", "shared")] for site in each] for each in splits
        ]
        print(way, *(f"{100 * mean:.2f}" for mean in np.nanmean(scores, 1).mean(0)), sep=",")


if __name__ == "__main__":
    main()
