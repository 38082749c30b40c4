import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from unskew.metrics import all_scores, confusion, mean_of_defined


def test_scores_by_hand():
    predicted = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.4, 0.6]])
    labels = np.array([0, 0, 0, 1])
    assert confusion(predicted, labels) == [[2, 1], [0, 1]]
    assert all_scores(predicted, labels) == pytest.approx(
        {
            "accuracy": 3 / 4,
            "balanced_accuracy": (2 / 3 + 1) / 2,
            "macro_f1": (4 / 5 + 2 / 3) / 2,
            "auroc": 2 / 3,
            "calibration_error": (0.2 + 0.7 + 0.4) / 4,
        }
    )


@pytest.mark.filterwarnings("ignore:y_pred contains")
@given(st.integers(0, 1000), st.integers(2, 6), st.integers(2, 40))
def test_scores_agree_with_scikit_learn_under_ties_and_missing_classes(seed, classes, count):
    rng = np.random.default_rng(seed)
    predicted = rng.integers(1, 4, (count, classes)) / 4
    labels = np.r_[0, 1, rng.integers(classes, size=count - 2)]
    present, chosen = np.unique(labels), predicted.argmax(1)
    scores = all_scores(predicted, labels)
    area = reference.roc_auc_score(labels[:, None] == present, predicted[:, present])
    assert scores["auroc"] == pytest.approx(area)
    assert scores["macro_f1"] == pytest.approx(reference.f1_score(labels, chosen, average="macro"))
    balanced = reference.balanced_accuracy_score(labels, chosen)
    assert scores["balanced_accuracy"] == pytest.approx(balanced)


def test_undefined_scores_are_none_and_leave_the_mean_alone():
    assert set(all_scores(np.empty((0, 2)), np.empty(0, int)).values()) == {None}
    assert all_scores(np.array([[0.8, 0.2]]), np.array([0]))["auroc"] is None
    assert mean_of_defined([0.5, None, 1.0]) == 0.75
    assert mean_of_defined([None]) is None
