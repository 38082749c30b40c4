from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import images, train, vectors

import unskew
from unskew.config.data import Corruption, DataSettings
from unskew.data import load_federation
from unskew.data.corruptions import CORRUPTIONS

POOL = vectors((1200,))["a"]


def dealt(source=POOL, **settings):
    return load_federation(source, DataSettings(**settings))


def names(federation, split):
    return [name for c in federation.clients.values() for name in getattr(c, split).names]


def class_counts(federation, split="train"):
    parts = [getattr(client, split) for client in federation.clients.values()]
    return np.array([np.bincount(part.labels, minlength=3) for part in parts])


@given(st.integers(2, 8), st.sampled_from([None, 0.3, 5]), st.sampled_from([None, 1]))
def test_every_example_goes_to_one_client_and_keeps_its_split(count, label_skew, quantity_skew):
    whole, federation = (
        dealt(deal=1),
        dealt(deal=count, label_skew=label_skew, quantity_skew=quantity_skew),
    )
    assert len(federation.clients) == count
    for split in ("train", "validation", "test"):
        assert sorted(names(federation, split)) == sorted(names(whole, split))


def test_without_a_skew_the_clients_are_alike():
    assert np.ptp(class_counts(dealt(deal=4)), axis=0).max() <= 1


def test_label_skew_gives_a_clients_test_data_the_classes_of_its_training_data():
    federation = dealt(deal=4, label_skew=0.2)
    train, test = (c / c.sum(0) for c in map(class_counts, [federation] * 2, ["train", "test"]))
    assert np.ptp(train, axis=0).min() > 0.3
    assert train == pytest.approx(test, abs=0.02)


def test_quantity_skew_changes_the_sizes_alone():
    counts = class_counts(dealt(deal=4, quantity_skew=0.5))
    assert counts.sum(1).max() > 3 * counts.sum(1).min()
    assert np.ptp(counts / counts.sum(0), axis=1).max() < 0.01


def test_the_cap_is_on_each_dealt_client():
    for client in dealt(deal=4, examples_per_client=50).clients.values():
        assert len(client.train) + len(client.validation) == 50


def test_a_table_of_several_sites_is_pooled_and_its_patients_stay_together(tmp_path):
    x, y = POOL
    frame = pd.DataFrame(x, columns=list("uvwxyz"))
    frame = frame.assign(
        label=y, group=[f"p{k // 4}" for k in range(1200)], client=["a", "b"] * 600
    )
    federation = dealt(frame, deal=3, label_skew=1)
    owners = [
        {keys[-1] for part in client.splits().values() for keys in part.identities}
        for client in federation.clients.values()
    ]
    assert sum(map(len, owners)) == len(set.union(*owners)) == 300
    run = train(tmp_path, frame, deal=3, diagnostics=True)
    assert list(run.results["clients"]) == ["client-0", "client-1", "client-2"]
    assert len(list(unskew.predict(run, frame[:5], client="client-1"))) == 5


def test_each_client_gets_its_corruption_and_always_the_same_pixels():
    assert set(CORRUPTIONS) == set(get_args(Corruption))
    source, count = images((300,), side=32)["a"], len(CORRUPTIONS)
    clean, changed = (
        dealt(source, deal=count),
        dealt(source, deal=count, corruptions=list(CORRUPTIONS)),
    )
    assert clean.fingerprint != changed.fingerprint
    for kind, before, after in zip(
        CORRUPTIONS, clean.clients.values(), changed.clients.values(), strict=True
    ):
        assert np.array_equal(after.test.inputs(), before.test.inputs()) == (kind == "none")
        assert np.array_equal(after.test.inputs()[2:3], after.test.inputs(slice(2, 3)))
        if kind == "dark":
            assert np.array_equal(after.test.inputs(), (before.test.inputs() * 0.4).round())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deal": 1000}, "leave one with fewer than 2"),
        ({"deal": 50, "quantity_skew": 0.01}, "raise label_skew and quantity_skew"),
        ({"deal": 2, "corruptions": "blur"}, "Corruptions are for images"),
        ({"deal": 2, "corruptions": "blurr"}, "corruptions = 'blurr'"),
        ({"quantity_skew": 1}, "Add --deal N"),
        ({"deal": 2, "task": "regression", "label_skew": 1}, "needs classes"),
    ],
)
def test_what_cannot_be_dealt_is_refused(tmp_path, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, POOL, **settings)


def test_a_deal_can_be_inspected():
    found = unskew.inspect(images((90,))["a"], deal=3, corruptions="none,blur")
    assert list(found["clients"]) == ["client-0", "client-1", "client-2"]
