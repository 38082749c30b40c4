"""A run predicts as an estimator does."""

import numpy as np
import pandas as pd
import pytest
from patients import predicted, solve, table
from using.sites import vectors

import unskew


def test_an_array_gives_arrays_and_integer_labels_stay_integers(vector_run):
    x, y = vectors(300, 7)
    labels, shares = vector_run.predict(x, "a"), vector_run.predict_proba(x, "a")
    rows = predicted(vector_run, x)
    assert type(labels) is type(shares) is np.ndarray
    assert vector_run.classes_.tolist() == [0, 1]
    assert labels.tolist() == rows.label.astype(int).tolist()
    assert shares == pytest.approx(rows[["p_0", "p_1"]].to_numpy(), abs=1e-6)
    assert (labels == y).mean() > 0.8


def test_boolean_labels_stay_booleans(tmp_path):
    x, y = vectors(200, 0)
    assert (solve({"a": (x, y == 1)}, tmp_path).predict(x, "a") == (y == 1)).mean() > 0.8


def test_files_give_a_series_by_path(run, sites):
    rows = predicted(run, sites / "leeds", "leeds")
    assert run.predict(sites / "leeds", "leeds").to_dict() == dict(rows[["path", "label"]].values)


def test_a_frame_keeps_its_index_in_any_order(tmp_path):
    run, new = solve(table(), tmp_path), table(seed=1)
    shuffled = new.sample(frac=1, random_state=0)
    assert run.predict(shuffled, "a").equals(run.predict(new, "a")[shuffled.index])
    shares = run.predict_proba(shuffled, "a")
    assert list(shares) == ["ill", "well"]
    pd.testing.assert_frame_equal(shares.sort_index(), run.predict_proba(new, "a"), atol=1e-6)


def test_several_labels_give_a_column_each(tmp_path):
    run = solve(table("findings"), tmp_path, task="multi-label")
    new = table("findings", seed=1)
    said = run.predict(new, "a").apply(lambda row: "|".join(row.index[row == 1]), axis=1)
    assert said.tolist() == predicted(run, new).label.tolist()


def test_a_regression_gives_values_and_no_probabilities(tmp_path):
    run, new = solve(table("stay"), tmp_path, task="regression"), table("stay", seed=1)
    assert run.predict(new, "a").tolist() == pytest.approx(predicted(run, new).value.tolist())
    with pytest.raises(unskew.InputError, match="no probabilities"):
        run.predict_proba(new, "a")
