"""What `--per group` and the columns beside the images add on HAM10000.

    python benchmarks/lesions.py HAM10000_FOLDER [--splits 3]

The folder holds images/ and the data set's metadata.csv. The score is the headline of `train`:
balanced accuracy by cross-validation, as a mean over the four clinics and the splits.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import unskew

ROLES = {"dataset": "client", "dx": "label", "lesion_id": "group"}
COLUMNS = ["age", "sex", "localization"]


def scores(rows: pd.DataFrame, per: str, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        run = unskew.train(rows, out=f"{folder}/run", per=per, split_seed=seed, diagnostics=False)
    own = [each["estimate"]["score"] for each in run.results["clients"].values()]
    return [np.mean(own), run.results["balanced_accuracy"]["shared"], *own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = pd.read_csv(given.root / "metadata.csv").rename(columns=ROLES)
    rows["path"] = [f"{given.root.resolve()}/images/{name}.jpg" for name in rows["image_id"]]
    print("per, columns: own, shared on the test split,", *sorted(set(rows["client"])))
    for per in ("example", "group"):
        for columns in ([], COLUMNS):
            chosen = rows[["path", *ROLES.values(), *columns]]
            found = np.mean([scores(chosen, per, seed) for seed in range(given.splits)], 0)
            print(f"{per}, {bool(columns)}:", *(100 * found).round(1), flush=True)


if __name__ == "__main__":
    main()
