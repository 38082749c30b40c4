"""Own models on a column of text, against logistic regression on the pooled embeddings.

    python benchmarks/sentences.py SENTENCES.csv [--splits 10]

The table has the columns site, text and label. The rival tunes its penalty by cross-validation.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score

import unskew
from unskew.data.sources.raw import TEXT_MODEL
from unskew.inputs.texts.encoder import sentence_encoder


def scores(table: str, rows: pd.DataFrame, vectors: np.ndarray, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        given = {"column": {"site": "site"}, "split_seed": seed, "diagnostics": False}
        run = unskew.train(table, out=out, **given)
        splits = pd.concat(map(pd.read_csv, Path(out).glob("clients/*/splits.csv")))
    places = splits.iloc[:, 0].str.rpartition(":")[2].astype(int) - 2  # the file's lines
    test, train = (places[(splits["split"] == "test") == side].to_numpy() for side in (1, 0))
    rival = LogisticRegressionCV(Cs=np.logspace(-1, 3, 9), max_iter=1000)
    said = rival.fit(vectors[train], rows["label"][train]).predict(vectors[test])
    sites = rows.iloc[test].assign(said=said).groupby("site")
    theirs = np.mean([balanced_accuracy_score(each["label"], each["said"]) for _, each in sites])
    return [*(run.results["balanced_accuracy"][kind] for kind in ("own", "shared")), theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = pd.read_csv(arguments.table)
    vectors = sentence_encoder(TEXT_MODEL).embed([*rows["text"]])
    found = [scores(arguments.table, rows, vectors, seed) for seed in range(arguments.splits)]
    means = 100 * np.mean(found, 0)
    print("own {:.1f}, shared {:.1f}, pooled logistic regression {:.1f}".format(*means))


if __name__ == "__main__":
    main()
