"""The four hospitals of the UCI heart disease data, beside scikit-learn's logistic regression.

    python benchmarks/heart.py HEART.csv [--splits 10]

The table has the columns `hospital` and `disease`, and the thirteen features under plain names.
The first part takes it as it is. Each rival gets our training and validation rows, and chooses its
penalty by cross-validation, or keeps scikit-learn's default. The second part follows FLamby
(du Terrail et al., 2022), which drops three columns and then every row with a gap.
"""

import argparse
import tempfile
import warnings

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import unskew
from unskew.runs.folder import RunFolder

OURS = {"column": {"label": "disease", "client": "hospital"}}
OURS |= {"diagnostics": False, "overwrite": True}
FLAMBY_DROPS = ["st_slope", "major_vessels", "thallium"]


def logistic(train: pd.DataFrame, tuned: bool):
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    columns = make_column_transformer(
        (make_pipeline(imputer, StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    model = LogisticRegression(max_iter=1000)
    if tuned:
        grid, folds = {"C": [0.01, 0.03, 0.1, 0.3, 1, 3]}, KFold(5, shuffle=True, random_state=0)
        model = GridSearchCV(model, grid, scoring="neg_brier_score", cv=folds)
    return make_pipeline(columns, model).fit(train.drop(columns="disease"), train.disease == "yes")


def aurocs(path: str, table: pd.DataFrame, seed: int, out: str) -> dict[str, float]:
    run = unskew.train(path, out=out, split_seed=seed, **OURS)
    splits = pd.concat(pd.read_csv(RunFolder(run).client(c) / "splits.csv") for c in run.clients)
    tested = splits.path[splits.split == "test"].str.rpartition(":")[2].astype(int) - 2
    train, test = table.drop(tested), table.loc[tested]
    found = {"dfl-linear": run.results["auroc"]["own"]}
    for tuned in (False, True):
        pooled = logistic(train, tuned)
        local = {site: logistic(rows, tuned) for site, rows in train.groupby("hospital")}
        for name, models in {"local": local, "pooled": dict.fromkeys(local, pooled)}.items():
            scores = [
                roc_auc_score(rows.disease, models[site].predict_proba(rows)[:, 1])
                for site, rows in test.groupby("hospital")
            ]
            found[name + ", tuned" * tuned] = np.mean(scores)
    return found


def flamby(table: pd.DataFrame, out: str) -> pd.DataFrame:
    table = table.drop(columns=FLAMBY_DROPS).dropna().assign(split="train")
    for _, rows in table.groupby("hospital"):
        strata = rows.disease if rows.disease.value_counts().min() > 2 else None
        _, test = train_test_split(
            rows.index, test_size=1 - 0.66, train_size=0.66, random_state=43, stratify=strata
        )
        table.loc[test, "split"] = "test"
    run = unskew.train(table, out=out, metric="accuracy", **OURS)
    found = {}
    for site, rows in table.groupby("hospital"):
        train, test = (rows.disease[rows.split == split] for split in ("train", "test"))
        found[site] = {"train": len(train), "test": len(test)}
        found[site]["dfl-linear"] = 100 * run.results["clients"][site]["accuracy"]
        found[site]["commonest class"] = 100 * (test == train.mode()[0]).mean()
    return pd.DataFrame(found).assign(mean=lambda scores: scores.mean(axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table = pd.read_csv(arguments.table)
    with tempfile.TemporaryDirectory() as out:
        rows = [aurocs(arguments.table, table, seed, out) for seed in range(arguments.splits)]
        print("Mean AUROC over sites:", (100 * pd.DataFrame(rows).mean()).round(2), sep="\n")
        print("Accuracy under FLamby's protocol:", flamby(table, out).round(1), sep="\n")


if __name__ == "__main__":
    main()
