import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.errors import InputError, UnskewWarning


def split(labels, **options):
    """The splits of one site whose example i is the number i."""
    source = {"a": (np.arange(len(labels)), np.array(labels))}
    return load_federation(source, DataSettings(**options)).clients["a"].splits()


def places(splits):
    return {name: split for split, part in splits.items() for name in part.names}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(0, 99))
def test_each_class_is_near_its_share_of_every_split(sizes, seed):
    splits = split(np.repeat(range(len(sizes)), sizes), split_seed=seed)
    assert sorted(row for part in splits.values() for row in part.rows) == list(range(sum(sizes)))
    for label, size in enumerate(sizes):
        train, validation, test = (sum(part.labels == label) for part in splits.values())
        assert (train > 0, test > 0, validation > 0) == (True, size > 1, size > 2)
        assert size * 0.1 - 1 < test < size * 0.3 + 1
        assert size * 0.075 - 1 < validation < size * 0.225 + 1


@pytest.mark.parametrize("seed", range(3))
def test_added_data_moves_nothing(seed):
    before = places(split([0, 1] * 200, split_seed=seed))
    after = places(split([0, 1] * 200 + [1, 2] * 150, split_seed=seed))
    assert before.items() <= after.items()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(0, 99))
def test_in_a_small_class_one_more_example_moves_at_most_two(size, seed):
    before, after = (places(split([0] * count, split_seed=seed)) for count in (size, size + 1))
    assert len(before.items() - after.items()) <= 2


def test_equal_vectors_are_separate_observations():
    source = {"a": (np.arange(40) % 2, np.arange(40) % 2)}
    assert set(load_federation(source, DataSettings()).clients["a"].test.labels) == {0, 1}


def test_the_cap_is_stratified_nested_and_leaves_test_alone():
    labels = [0] * 900 + [1] * 100
    whole, large, small = (split(labels, examples_per_client=cap) for cap in (None, 200, 50))
    assert len(small["train"]) + len(small["validation"]) == 50
    assert small["train"].labels.mean() == pytest.approx(0.1, abs=0.03)
    assert places(small).items() <= places(large).items() <= places(whole).items()
    assert small["test"].rows.tolist() == whole["test"].rows.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_groups_and_copies_never_straddle_splits(root, write, seed):
    write(".", 48)
    rows = [f"{i}.png,{i % 2},{'ab'[i // 24]},patient {i // 3}" for i in range(48)]
    copies = {f"copy{i}.png": f"{i}.png" for i in (0, 9, 21)}
    for (copy, original), group in zip(copies.items(), ["patient 15", "", ""], strict=True):
        shutil.copy(root / original, root / copy)
        rows.append(f"{copy},{int(original[:-4]) % 2},b,{group}")
    (root / "list.csv").write_text("\n".join(["path,label,client,group", *rows]))
    clients = load_federation(root / "list.csv", DataSettings(split_seed=seed)).clients
    place = places(clients["a"].splits()) | places(clients["b"].splits())
    assert set(place.values()) == {"train", "validation", "test"}
    assert all(place[f"{i}.png"] == place[f"{i - i % 3}.png"] for i in range(48))
    assert all(place[copy] == place[original] for copy, original in copies.items())
    assert place["45.png"] == place["0.png"]  # two patients, joined by a copy


def test_shares_must_leave_something_to_train_on():
    with pytest.raises(InputError, match="nothing to train on"):
        split([0, 1], validation_share=0.5, test_share=0.5)


@pytest.mark.parametrize("kind", ["measured", "coded"])
def test_a_table_at_two_sites_is_split_alike(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 2)) if kind == "measured" else random.integers(3, size=(60, 2))
    table = (x, np.arange(60) % 2)
    a, b = load_federation({"a": table, "b": table}, DataSettings()).clients.values()
    assert a.test.rows.tolist() == b.test.rows.tolist() != []


def test_oversampled_rows_share_a_split():
    x = np.random.default_rng(0).normal(size=(40, 3)).repeat(2, axis=0)
    test = load_federation({"a": (x, [0] * 80)}, DataSettings()).clients["a"].test
    assert {row ^ 1 for row in test.rows} == set(test.rows) != set()


def test_a_site_never_trains_on_copies_of_anothers_test_images():
    x, y = np.random.default_rng(0).integers(256, size=(30, 8, 8), dtype=np.uint8), np.zeros(30)
    rows = load_federation({"a": (x, y)}, DataSettings()).clients["a"].test.rows
    with pytest.warns(UnskewWarning, match=f"{len(rows)} test examples of a.* go to train"):
        both = load_federation({"a": (x, y), "b": (x[rows], y[rows])}, DataSettings())
    assert set(rows) <= set(both.clients["a"].train.rows)
