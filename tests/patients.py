"""Generated tables of patients, in raw units."""

import numpy as np
import pandas as pd

import unskew

FEATURES = ["age", "platelets", "pain"]


def patients(count=150, sites="abc", seed=0):
    """`label` follows age and pain, `stay` is a number, and `findings` holds several labels."""
    rng = np.random.default_rng(seed)
    rows = count * len(sites)
    client, z = np.repeat(list(sites), count), rng.normal(size=(3, rows))
    pain = rng.choice(["none", "mild", "severe"], rows)
    risk = 2 * z[0] + 2 * (pain == "severe") - 1
    is_old, is_thick = z[0] + 0.3 * z[2] > 0.3, z[1] - 0.3 * z[2] > 0.5
    return pd.DataFrame(
        {
            "client": client,
            "age": (60 + 10 * z[0]).round(1),
            "platelets": np.where(rng.random(rows) < 0.1, np.nan, (250e3 + 5e4 * z[1]).round()),
            "pain": pain,
            "label": np.where(risk + rng.logistic(size=rows) > 0, "ill", "well"),
            "stay": (100 + 10 * risk + 3 * z[2]).round(2),
            "findings": np.array(["", "old", "thick", "old|thick"])[is_old + 2 * is_thick],
        }
    )


def table(label="label", **given):
    frame = patients(**given)
    return frame[["client", *FEATURES]].assign(label=frame[label])


def solve(source, out, **settings):
    quick = {"preset": "quick", "workers": 1, "device": "cpu", "diagnostics": False}
    return unskew.train(source, out=out, **quick | settings)


def predicted(run, inputs, client="a", **given):
    return pd.DataFrame(unskew.predict(run, inputs, client=client, **given))
