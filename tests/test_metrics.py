import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

import unskew
from unskew.evaluation.rule import Rule
from unskew.metrics import cells_of, confusion, matrix_of, mean_of_defined
from unskew.runs.records import prediction_rows
from unskew.tasks import TASKS


def all_scores(predicted, labels):
    return TASKS["classification"].scores(predicted, predicted.argmax(1), labels)


def test_scores_by_hand():
    predicted = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.4, 0.6]])
    labels = np.array([0, 0, 0, 1])
    assert confusion(predicted.argmax(1), labels, 2) == [[2, 1], [0, 1]]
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


@given(st.integers(0, 1000), st.sampled_from([2, 7, 150]), st.integers(1, 40))
def test_confusion_agrees_with_scikit_learn_and_survives_being_stored(seed, classes, count):
    rng = np.random.default_rng(seed)
    predicted, labels = rng.random((count, classes)), rng.integers(classes, size=count)
    expected = reference.confusion_matrix(labels, predicted.argmax(1), labels=range(classes))
    matrix = confusion(predicted.argmax(1), labels, classes)
    assert matrix == expected.tolist() == matrix_of(cells_of(matrix), classes)


def test_classes_without_examples_take_no_memory_and_cannot_be_changed_by_mistake():
    matrix = matrix_of([(3, 4, 9)], 1000)
    assert len({id(row) for row in matrix}) == 2
    with pytest.raises(TypeError, match="shared"):
        matrix[0][0] += 1


def test_outputs_that_are_not_finite_never_become_a_label():
    rule = Rule("classification")
    answer = rule.answer(np.array([[np.nan, np.nan], [0.2, 0.8], [0.0, np.inf]]))
    assert confusion(answer.decided, np.array([0, 1, 1]), 2) == [[0, 0], [0, 1]]
    with pytest.warns(unskew.UnskewWarning, match="not finite"):
        rows = list(prediction_rows("xyz", ("cat", "dog"), rule, answer))
    assert [row["label"] for row in rows] == ["", "dog", ""]


def test_undefined_scores_are_none_and_leave_the_mean_alone():
    assert set(all_scores(np.empty((0, 2)), np.empty(0, int)).values()) == {None}
    assert all_scores(np.array([[0.8, 0.2]]), np.array([0]))["auroc"] is None
    assert mean_of_defined([0.5, None, 1.0]) == 0.75
    assert mean_of_defined([None]) is None
