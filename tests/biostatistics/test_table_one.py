"""Table 1 and the survival curves, and what they must not tell."""

import numpy as np
import pandas as pd
import pytest
from biostatistics.cohorts import patients, regress
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from statsmodels.duration.survfunc import SurvfuncRight

from unskew.biostatistics.messages import Description, Outline
from unskew.biostatistics.table_one import STUDY, hidden_cells

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def test_it_has_the_counts_and_means_of_the_rows_in_the_model(tmp_path):
    rows = patients()
    regress(tmp_path, rows, "ill ~ age + sex")
    table = pd.read_csv(tmp_path / "table1.csv", index_col=0)
    for column, part in (("all sites", rows), ("b", rows.query("client == 'b'"))):
        age, men = part["age"], part["sex"] == "male"
        assert table[column]["age, mean (SD)"].startswith(f"{age.mean():.1f}"[:3])
        assert table[column]["sex: male, n (%)"] == f"{men.sum()} ({100 * men.mean():.1f})"
    study = regress(tmp_path, rows, "ill ~ age").results["table"][0]["study"]
    np.testing.assert_allclose(study, [rows["age"].mean(), rows["age"].std()], 2e-4)


def test_a_small_cell_is_hidden_with_those_that_would_give_it_away(tmp_path):
    rows = patients()
    rare = rows.index[(rows["client"] == "a") & (rows["stage"] == "I")]
    found = regress(tmp_path, rows.drop(rare[3:]), "ill ~ stage").results
    cells = {(r["level"], s): n for r in found["table"][:3] for s, n in r["sites"].items()}
    assert {cell for cell, n in cells.items() if n is None} == {
        (v, s) for v in ("I", "III") for s in "ac"
    }
    assert all("a" not in row["sites"] for row in found["coefficients"] if "[I]" in row["term"])


@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(1, 4), st.booleans())
def test_no_hidden_cell_follows_from_the_cells_and_margins_that_are_shown(
    seed, levels, sites, total
):
    counts = np.random.default_rng(seed).choice([0, 1, 4, 5, 6, 30], (levels, sites))
    counts[0, counts.sum(0) < 5] += 5
    names, places = [*"wxyz"[:levels]], [*"abcd"[:sites]]

    def described(column):
        sizes = {name: min(int(n), 5) for name, n in zip(names, column, strict=True) if n}
        outline = {"v": Outline(is_text=True, levels=sizes)}
        return Description(floor=5, rows=9, patients=9, lost=0, variables=outline, varied={})

    hidden = hidden_cells(
        "v", names, dict(zip(places, map(described, counts.T), strict=True)), total
    )
    cells, known = np.eye(counts.size).reshape(levels, sites, -1), []
    for row, name in enumerate(names):
        known += [
            cells[row, k] for k, site in enumerate(places) if name not in hidden.get(site, ())
        ]
        known += [cells[row].sum(0)] * (name not in hidden.get(STUDY, ()))
    known = np.array([*known, *cells.sum(0)])
    for cell in cells[(counts > 0) & (counts < 5)]:
        low, high = (
            s * linprog(s * cell, A_eq=known, b_eq=known @ counts.ravel()).fun for s in (1, -1)
        )
        assert high - low >= 5 - 1e-6


def test_curves_follow_kaplan_and_meier_and_a_site_with_few_events_has_none(tmp_path):
    rows = pd.concat([patients(3000), patients(40, 1, "d").assign(died=[1] * 3 + [0] * 37)])
    curves = regress(tmp_path, rows, "Surv(time, died) ~ age").results["curves"]
    assert [*curves["sites"]] == ["a", "b", "c"]
    for curve, part in (
        (curves["study"], rows),
        (curves["sites"]["b"], rows.query("client == 'b'")),
    ):
        exact = SurvfuncRight(part["time"], part["died"])
        times, alive, low, high = np.array(curve).T
        places = exact.surv_times.searchsorted(times, "right") - 1
        assert len(times) >= 5
        np.testing.assert_allclose(alive, exact.surv_prob[places], atol=0.006)
        np.testing.assert_allclose(high - low, 3.92 * exact.surv_prob_se[places], atol=0.012)


@pytest.mark.parametrize("alone", ["I", "III"])
def test_no_estimate_nor_difference_of_estimates_is_one_patients(tmp_path, alone):
    rows = patients()
    rows.loc[rows.query("client == 'a' and stage == @alone").index[1:], "stage"] = "II"
    found = regress(tmp_path, rows, "level ~ age + stage").results["coefficients"]
    assert [[*row["sites"]] for row in found] == [[*"abc"], ["c"], ["c"]]


@pytest.mark.parametrize("values", [[0] * 196 + [7, 12, 30, 41], [0, 1] * 99 + [1, 2]])
def test_a_mean_that_would_tell_of_a_few_is_hidden_and_not_altered(tmp_path, values):
    rows = patients().assign(score=np.arange(600) % 7)
    rows.loc[rows["client"] == "a", "score"] = values
    row = regress(tmp_path, rows, "ill ~ score").results["table"][0]
    assert row["study"] is row["sites"]["a"] is None and row["sites"]["b"]
