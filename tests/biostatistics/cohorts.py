"""Made-up patients at three sites, and statsmodels' fit on their pooled rows."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from statsmodels.duration.hazard_regression import PHReg

import unskew

OUTCOMES = {"linear": "level", "logistic": "ill", "poisson": "visits", "cox": "Surv(time, died)"}


def patients(count=600, seed=0, sites="abc"):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"client": np.resize([*sites], count)})
    shift = rows["client"].map(ord) % 3 - 1
    rows["age"] = (60 + 4 * shift + 10 * rng.normal(size=count)).round(1)
    rows["sex"] = rng.choice(["female", "male"], count)
    rows["stage"] = rng.choice(["I", "II", "III"], count)
    risk = 0.04 * (rows["age"] - 60) + 0.5 * (rows["sex"] == "male") + 0.4 * shift
    risk += 0.7 * (rows["stage"] == "III") - 0.5
    rows["level"] = 100 + 5 * risk + 3 * rng.normal(size=count)
    rows["ill"] = (rng.random(count) < 1 / (1 + np.exp(-risk))).astype(int)
    rows["visits"] = rng.poisson(np.exp(risk))
    ends, seen = rng.exponential(20 / np.exp(risk)), rng.uniform(0, 40, count)
    rows["time"], rows["died"] = np.ceil(np.minimum(ends, seen)), (ends < seen).astype(int)
    return rows


def regress(out, rows, formula, **options):
    return unskew.regress(rows, formula=formula, out=out, overwrite=True, **options)


def pooled(rows, family, terms, **fitting):
    """The estimates and their standard errors, by unskew's names."""
    if family == "cox":
        codes = pd.factorize(rows["client"])[0]
        model = PHReg.from_formula(
            f"time ~ {terms}", rows, rows["died"], strata=codes, ties="efron"
        )
    else:
        make = {"linear": smf.ols, "logistic": smf.logit, "poisson": smf.poisson}[family]
        model = make(f"{OUTCOMES[family]} ~ {terms} + client", rows)
    fit = model.fit(**fitting, **({} if family == "linear" else {"disp": 0, "tol": 1e-12}))
    names = [name.replace("[T.", "[") for name in model.exog_names]
    found = pd.DataFrame({"estimate": np.array(fit.params), "std_error": np.array(fit.bse)}, names)
    return found[~found.index.str.startswith(("Intercept", "client"))]


def assert_equal(found, expected, tolerance=1e-7):
    assert sorted(found.coefficients.index) == sorted(expected.index)
    ours = found.coefficients.loc[expected.index, expected.columns]
    np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance / 100)
