"""Standard errors of differences in score, by hand and against resampling."""

import numpy as np
import pytest

from unskew.metrics import metric_key, score
from unskew.metrics.uncertainty import standard_error
from unskew.tasks import TASKS


def scored(metric, predicted, labels, groups=None):
    groups = np.arange(len(labels)) if groups is None else np.array(groups)
    return TASKS["classification"].tested(
        metric, np.eye(2)[predicted], np.array(predicted), np.array(labels), groups
    )


def test_accuracy_by_hand():
    """The models differ on two examples of four, and one more example might have."""
    pair = scored("accuracy", [0, 0, 1, 1], [0, 0, 1, 1]), scored("accuracy", [0] * 4, [0, 0, 1, 1])
    assert standard_error("accuracy", [pair]) ** 2 == pytest.approx(0.25 / 4 + 0.5 / 20)


def test_a_class_with_one_test_example_leaves_a_wide_interval():
    """That example alone moves balanced accuracy by 50 points."""
    labels = [0] * 99 + [1]
    pair = [scored("balanced-accuracy", predicted, labels) for predicted in (labels, [0] * 100)]
    assert standard_error("balanced-accuracy", [pair]) ** 2 == pytest.approx((1 / 2 + 1 / 9900) / 8)


def test_neither_copies_nor_further_seeds_narrow_it():
    labels, ours, theirs = np.random.default_rng(0).integers(2, size=(3, 40))

    def pair(copies):
        groups = np.arange(40).repeat(copies)
        return [scored("accuracy", p[groups], labels[groups], groups) for p in (ours, theirs)]

    once = standard_error("accuracy", [pair(1)])
    assert standard_error("accuracy", [pair(3)]) == pytest.approx(once)
    assert standard_error("accuracy", [pair(1)] * 5) == pytest.approx(once)


@pytest.mark.parametrize("metric", ["accuracy", "balanced-accuracy", "auroc"])
def test_it_is_the_spread_over_new_test_sets(metric):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 100, 40])
    differences, errors = [], []
    for _ in range(300):
        common = rng.normal(size=(len(labels), 3)) + np.eye(3)[labels]
        models = [np.exp(common + rng.normal(0, noise, common.shape)) for noise in (0.3, 1)]
        models = [each / each.sum(1, keepdims=True) for each in models]
        differences.append(np.subtract(*(score(metric_key(metric), m, labels) for m in models)))
        pair = [
            TASKS["classification"].tested(metric, m, m.argmax(1), labels, np.arange(len(labels)))
            for m in models
        ]
        errors.append(standard_error(metric, [pair]))
    assert 0.92 < np.mean(errors) / np.std(differences) < 1.25
