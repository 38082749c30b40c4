"""`regress` by files against the pooled fit, and its speed against statsmodels.

    python benchmarks/regression.py files TABLE --formula FORMULA --site COLUMN
    python benchmarks/regression.py speed [--rows 1000000]

`speed` reads a CSV file of four sites and 30 terms, in a process for each fit. Run it on an
otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import unskew

STATSMODELS = """
import sys, pandas as pd, statsmodels.formula.api as smf
rows, (family, terms) = pd.read_csv("rows.csv"), sys.argv[1:]
if family == "cox":
    strata = pd.factorize(rows["client"])[0]
    model = smf.phreg("time ~" + terms, rows, status=rows["ill"], strata=strata, ties="efron")
else:
    outcome = "ill" if family == "logit" else "time"
    model = getattr(smf, family)(f"{outcome} ~ client + {terms}", rows)
model.fit().bse
"""
OUTCOMES = {"ols": "time", "logit": "ill", "cox": "Surv(time, ill)"}
PATIENCE = 300
"""Seconds, after which a fit is given up."""


def by_files(table: str, formula: str, site: str, root: Path) -> None:
    given = {"formula": formula, "column": {"site": site}}
    exact = unskew.regress(table, out=root / "pooled", **given)
    kits = unskew.deploy.init(
        root / "study", sites=[*exact.results["sites"]], transport="files", **given
    )
    found = None
    while not found:
        for name, kit in kits.items():
            unskew.deploy.take_part(
                kit, table, share=["statistics"], mailbox=root, ledger=root / name
            )
        found = unskew.deploy.coordinate(root / "study", mailbox=root).regression
    ours, theirs = found.coefficients, exact.coefficients
    off = ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max()
    errors = (ours["std_error"] / theirs["std_error"] - 1).abs().max()
    print(
        f"{len(ours)} terms, {found.results['exchanges']} exchanges. The estimates are off by "
        f"{off:.4f} standard errors at most, where the report says {found.results['distance']:.4f}"
        f", and the errors by {errors:.1%}."
    )


def timed(root: Path, *words: str) -> str:
    began = time.monotonic()
    process = subprocess.Popen(
        ["timeout", str(PATIENCE), sys.executable, *words], cwd=root, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    return f"{'failed after ' * bool(status)}{seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def speed(count: int, root: Path, families: list[str]) -> None:
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(count, 27)).round(3)).add_prefix("x")
    risk = rows.to_numpy() @ rng.normal(0, 0.1, 27)
    rows["stage"] = rng.choice(["I", "II", "III", "IV"], count)
    terms = " + ".join(rows)
    rows["client"] = rng.choice([*"abcd"], count)
    rows["ill"] = (rng.logistic(size=count) < risk - 1).astype(int)
    rows["time"] = np.ceil(rng.exponential(500 / np.exp(risk)))
    rows.to_csv(root / "rows.csv", index=False)
    for family in families:
        formula = f"--formula={OUTCOMES[family]} ~ {terms}"
        ours = timed(root, "-m", "unskew", "regress", "rows.csv", formula, f"--out={family}")
        print(
            f"{family}: unskew {ours}; statsmodels {timed(root, '-c', STATSMODELS, family, terms)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["files", "speed"])
    parser.add_argument("table", nargs="?")
    parser.add_argument("--formula")
    parser.add_argument("--site")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--families", nargs="+", default=[*OUTCOMES], choices=OUTCOMES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "files":
            by_files(arguments.table, arguments.formula, arguments.site, Path(folder))
        else:
            speed(arguments.rows, Path(folder), arguments.families)


if __name__ == "__main__":
    main()
