"""`unskew train` on tables, beside boosted trees on the pooled rows, over split seeds.

    python benchmarks/tables.py xor u-shape log-normal digits [--splits 3]
    python benchmarks/tables.py TABLE.csv --label NAME --site NAME

The first three are made up. digits is scikit-learn's table of ten classes. A table without sites is
dealt to three. The trees are scikit-learn's with its defaults.
They get our training and validation rows, and the site as a column. Scores are means over sites.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import unskew
from unskew.metrics import mean_of_defined, score
from unskew.runs.folder import RunFolder

METRICS = ("auroc", "balanced_accuracy")


def made_up(name: str, rng: np.random.Generator) -> pd.DataFrame:
    x = pd.DataFrame(rng.normal(size=(3000, 6)).round(3), columns=[*"abcdef"])
    if name == "xor":
        return x.assign(label=(x.a > 0) ^ (x.b > 0))
    risk = 2.5 * (x.a**2 - 0.7) if name == "u-shape" else 3 * x.a
    x["a"] = np.exp(2 * x.a).round(4) if name == "log-normal" else x.a
    return x.assign(label=risk + rng.logistic(size=len(x)) > 0)


def table_of(name: str, label: str, site: str) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    if name == "digits":
        from sklearn.datasets import load_digits

        table = load_digits(as_frame=True).frame.rename(columns={"target": "label"})
    elif name in ("xor", "u-shape", "log-normal"):
        table = made_up(name, rng)
    else:
        table = pd.read_csv(name).rename(columns={label: "label", site: "client"})
        table = table.dropna(subset="label").reset_index(drop=True)
    return table if "client" in table else table.assign(client=rng.choice([*"abc"], len(table)))


def trees(table: pd.DataFrame, run: unskew.Run) -> dict[str, float]:
    splits = pd.concat(
        pd.read_csv(RunFolder(run).client(name) / "splits.csv") for name in run.clients
    )
    rows = splits.path.str.strip("[]").astype(int)
    x, y = table.drop(columns="label"), table.label.factorize(sort=True)[0]
    texts = x.select_dtypes(exclude="number").columns
    x = x.drop(columns=[c for c in texts if x[c].nunique() > 255])
    x = x.astype({c: "category" for c in texts if c in x})
    model = HistGradientBoostingClassifier(class_weight="balanced", random_state=0)
    model.fit(x.iloc[train := rows[splits.split != "test"]], y[train])
    tests = [each.index for _, each in table.iloc[rows[splits.split == "test"]].groupby("client")]
    logits = [np.log(model.predict_proba(x.iloc[each]) + 1e-12) for each in tests]
    return {
        metric: mean_of_defined(
            score(metric, z, y[each]) for z, each in zip(logits, tests, strict=True)
        )
        for metric in METRICS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--label", default="label")
    parser.add_argument("--site", default="client")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="the first split seed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    rows = []
    for name in arguments.tables:
        table = table_of(name, arguments.label, arguments.site)
        for seed in range(arguments.first, arguments.first + arguments.splits):
            for model, curves in {"straight": False, "unskew": True}.items():
                with tempfile.TemporaryDirectory() as out:
                    given = {"preset": "quick", "methods": {"dfl-linear": {"curves": curves}}}
                    given["column"] = {"group": "none"}  # as for the trees
                    began = time.process_time()
                    run = unskew.train(
                        table, out=out, split_seed=seed, diagnostics=False, workers=1, **given
                    )
                    seconds = {"seconds": (time.process_time() - began) / 100}
                    for kind in ("own", "shared"):
                        scores = {metric: run.results[metric][kind] for metric in METRICS}
                        rows.append(
                            {"table": Path(name).stem, "model": f"{model}, {kind}"}
                            | scores
                            | seconds
                        )
                    if curves:
                        rows.append(
                            {"table": Path(name).stem, "model": "trees"} | trees(table, run)
                        )
    print(
        (100 * pd.DataFrame(rows).groupby(["table", "model"], sort=False).mean()).round(2).to_csv()
    )


if __name__ == "__main__":
    main()
