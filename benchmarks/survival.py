"""The C-index on FLamby's pooled test set of TCGA-BRCA, with no flags but the columns' roles.

    python benchmarks/survival.py TCGA.csv

The table has the columns site, pid, fold, T and E, and the 39 covariates.
"""

import sys
import tempfile

import numpy as np
import pandas as pd

import unskew
from unskew.evaluation.estimate import estimate
from unskew.evaluation.rule import Answer
from unskew.tasks import TASKS

ROLES = {"site": "site", "group": "pid", "split": "fold", "time": "T", "event": "E"}


def main(table: str) -> None:
    test = pd.read_csv(table).query("fold == 'test'")
    with tempfile.TemporaryDirectory() as out:
        run = unskew.train(table, out=out, task="survival", column=ROLES, diagnostics=False)
        own = [run.predict(rows, site) for site, rows in test.groupby("site")]
        risks = {"shared model": run.predict(test), "own models": pd.concat(own)[test.index]}
    for name, risk in risks.items():
        answer, truth = Answer(*[risk.to_numpy()[:, None]] * 2), test[["T", "E"]].to_numpy()
        found = estimate(
            "test", TASKS["survival"], "c-index", (answer, None), truth, np.arange(len(test)), None
        )
        print("{}: {:.3f} ({:.3f} to {:.3f})".format(name, found["score"], *found["interval"]))


if __name__ == "__main__":
    main(sys.argv[1])
