"""Equal rows of a table are copies where chance cannot explain them."""

import numpy as np
import pytest

from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation


def clinical(count, seed=0):
    """Six rounded measurements."""
    means, spreads = [55, 130, 270, 130, 250, 100], [15, 20, 40, 20, 60, 30]
    return np.random.default_rng(seed).normal(means, spreads, (count, 6)).round()


def client(x):
    source = {"a": (x, np.zeros(len(x)))}
    return load_federation(source, DataSettings()).clients["a"]


def keys(x):
    return [key for *_, key in concatenate(list(client(x).splits().values())).identities]


@pytest.mark.parametrize("columns", [4, 6])
@pytest.mark.parametrize("copies", [1, 20])
def test_no_oversampled_row_is_in_two_splits(columns, copies):
    origin = np.r_[np.arange(200), np.tile(np.arange(30), copies)]
    parts = client(clinical(200)[origin, :columns]).splits().values()
    assert sum(len(set(origin[part.rows])) for part in parts) == 200


@pytest.mark.parametrize("size", [1, 2, 19, 21, 22, 100])
@pytest.mark.parametrize("measured", [False, True])
def test_any_part_of_a_table_with_repeats_is_recognised(size, measured):
    x = np.random.default_rng(0).normal(size=(300, 2)) if measured else clinical(300)
    assert len(set(keys(x[:size])) & set(keys(np.r_[x, x[:10]]))) == size


@pytest.mark.parametrize("size", [12, 300])
@pytest.mark.parametrize(("columns", "levels"), [(1, 2), (1, 10), (3, 2), (4, 3), (6, 2)])
@pytest.mark.parametrize("one_hot", [False, True])
def test_equal_rows_of_a_few_categories_are_separate(size, columns, levels, one_hot):
    x = np.random.default_rng(0).integers(levels, size=(size, columns))
    x[-1] = x[0]
    x = np.eye(levels)[x].reshape(size, -1) if one_hot else x
    assert len(set(keys(x))) == size


def test_each_row_is_judged_by_its_own_values():
    random = np.random.default_rng(0)
    doses = random.random((200, 8)) * (random.random((200, 8)) < 0.3)
    untreated, rare = np.zeros((5, 8)), random.random((1, 8)).repeat(5, axis=0)
    assert len(set(keys(np.r_[doses, untreated, rare]))) == 200 + 5 + 1
