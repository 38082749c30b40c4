"""`evaluate` sets later data beside the training data."""

import numpy as np
import pytest
from patients import solve, table

import unskew
from unskew.cli.printing.runs import print_evaluation


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return solve(table(count=600, sites="ab"), tmp_path_factory.mktemp("run"))


def later(seed, count=500):
    return table(count=count, sites="a", seed=seed)


@pytest.mark.parametrize("client", ["a", None])
def test_more_of_the_same_is_seldom_called_a_change_or_a_drift(run, client):
    found = [unskew.evaluate(run, later(s), client=client)["clients"]["a"] for s in range(1, 21)]
    intervals = np.array([each["since_training"]["interval"] for each in found])
    assert np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) >= 0.9
    assert sum(each["drift"]["drifted"] for each in found) <= 1


def test_labels_that_have_changed_lower_the_score_without_any_drift(run, capsys):
    frame = later(1)
    frame.loc[:249, "label"] = frame.label[250:].to_numpy()
    scores = unskew.evaluate(run, frame, client="a")
    found = scores["clients"]["a"]
    then = run.results["clients"]["a"]["estimate"]["score"]
    assert found["since_training"]["change"] == pytest.approx(found["balanced_accuracy"] - then)
    print_evaluation(scores, "the model of a")
    assert "a fall. The inputs show no drift." in capsys.readouterr().out


def test_a_column_that_has_moved_is_named(run):
    frame = later(1).assign(age=lambda rows: rows.age + 5)
    found = unskew.evaluate(run, frame, client="a")["clients"]["a"]["drift"]
    assert found["drifted"] and found["moved"] == {"age": pytest.approx(0.5, abs=0.15)}


def test_a_site_that_never_trained_has_nothing_to_compare_with(run):
    found = unskew.evaluate(run, later(1).assign(client="z"))["clients"]["z"]
    assert found["since_training"] is found["drift"] is None


def test_a_score_over_other_classes_is_not_compared(tmp_path):
    frame = table(sites="ab")
    frame.loc[:19, "label"] = "rare"
    found = unskew.evaluate(solve(frame, tmp_path), later(1), client="a")["clients"]["a"]
    assert found["since_training"]["change"] is None and not found["since_training"]["same_classes"]
