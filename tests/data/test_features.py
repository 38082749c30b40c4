"""Columns that would make a score too high, and columns that must change nothing."""

import numpy as np
import pandas as pd
import pytest
from patients import predicted, solve, table

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

ROWS = np.arange(450)


def load(source, **settings):
    return load_federation(source, DataSettings(**settings))


def outcome(source, **settings):
    federation = load(source, **settings)
    return federation.fingerprint, federation.spec.columns


@pytest.mark.parametrize(
    "cells",
    [
        ROWS,
        ROWS + 1.0,
        ROWS[::-1],
        ROWS % 150,
        ROWS % 225,
        10 * ROWS + 20_240_000_000,
        np.random.default_rng(0).permutation(450),
        np.random.default_rng(0).permutation(900)[:450],
        [f"seen on day {row} by the registrar" for row in ROWS],
        ["called back" if row == 7 else None for row in ROWS],
        pd.date_range("2020-01-01", periods=450),
        "ward 3",
        2024,
        np.nan,
    ],
)
def test_a_column_that_is_no_feature_changes_nothing(cells):
    assert outcome(table().assign(extra=cells)) == outcome(table())


def test_the_order_of_sorted_labels_is_not_learnt(tmp_path):
    frame = table().assign(label=["case"] * 225 + ["control"] * 225, client=["a", "b"] * 225)
    numbers = frame[["age", "client"]].reset_index().groupby("client")
    pairs = {name: (rows.drop(columns="client"), frame.label[rows.index]) for name, rows in numbers}
    for source in (frame.reset_index(), pairs):
        with pytest.warns(unskew.UnskewWarning, match="running numbers: index"):
            run = solve(source, tmp_path, overwrite=True)
        assert run.results["balanced_accuracy"]["own"] < 0.65


def test_frames_of_plain_numbers_are_still_taken_like_arrays():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(450, 3)), columns=list("uvw"))
    np.testing.assert_array_equal(
        *(load({"a": (each, ROWS % 2)}).clients["a"].test.inputs() for each in (x, x.to_numpy()))
    )


def test_under_privacy_only_the_user_leaves_a_running_number_out():
    with pytest.raises(unskew.InputError, match="--ignore-column index"):
        load(table().reset_index(), epsilon=3)


def test_counts_and_measurements_stay_features():
    random = np.random.default_rng(0)
    cells = {"hour": ROWS % 24, "income": np.sort(random.choice(10**6, 450, replace=False))}
    assert set(cells) <= set(load(table().assign(**cells)).spec.columns)


def test_a_column_that_is_said_to_be_a_feature_is_one(tmp_path):
    frame = table().assign(day=ROWS, ward_id=ROWS % 3)
    run = solve(frame, tmp_path, column={"feature": "day,ward_id"})
    before, after = (predicted(run, frame.assign(ward_id=ward)[:5]) for ward in (0, 2))
    assert {"day", "ward_id"} <= set(load(frame, column="feature=day,ward_id").spec.columns)
    assert not before.equals(after)


def test_an_added_column_does_not_hide_a_copy(tmp_path):
    run = solve(frame := table(), tmp_path)
    trained = 150 - run.results["clients"]["a"]["test"]
    noted = frame.assign(weight=np.random.default_rng(0).normal(70, 9, 450))
    counts = [unskew.evaluate(run, f, client="a")["clients"]["a"] for f in (frame, noted)]
    assert [each["trained_on"] for each in counts] == [trained, trained]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda ill, _: np.where(ill, "I25", "Z00"),
        lambda ill, _: ill,
        lambda ill, _: ill ^ (ROWS % 100 == 0),
        lambda ill, random: random.integers(3, size=450) + np.where(ill, 410, 420),
        lambda ill, random: np.where(ill, random.normal(20, 5, 450), np.nan),
        lambda ill, random: np.where(ill, random.integers(1, 40, 450), 0),
        lambda ill, random: np.where(ill, random.choice(["stent", "bypass"], 450), None),
        lambda ill, random: ill + random.normal(0, 0.01, 450),
        lambda ill, random: np.where(ROWS < 150, ill, random.random(450) < 0.5),
    ],
)
def test_a_label_in_disguise_is_refused_with_both_ways_out(disguise):
    frame = table()
    source = frame.assign(code=disguise(frame.label == "ill", np.random.default_rng(0)))
    with pytest.raises(unskew.InputError, match=r"--ignore-column code.*--column feature=code"):
        load(source)
    assert "'code' gives the label away" in unskew.inspect(source)["doubts"][0]
    assert outcome(source, ignore_column="code") == outcome(frame)
    assert any("code" in name for name in load(source, column="feature=code").spec.columns)


def test_the_labels_of_every_task_can_be_disguised():
    stay, findings = table("stay"), table("findings")
    marked = findings.assign(code=findings.label.str.contains("old"))
    for source, task in [
        (stay.assign(code=np.log(stay.label * 24)), "regression"),
        (marked, "multi-label"),
        (
            marked.assign(label=findings.label.replace({"": "-+", "old|thick": "old"})),
            "classification",
        ),
    ]:
        with pytest.raises(unskew.InputError, match="'code' gives the label away"):
            load(source, task=task)


def test_a_strong_measurement_and_a_rare_class_give_nothing_away():
    random = np.random.default_rng(0)
    frame = table(count=700).assign(town=random.integers(300, size=2100).astype(str) + "ton")
    for label in (frame.age > 60, frame.index % 210 == 0):
        assert unskew.inspect(frame.assign(label=label))["doubts"] == []


@pytest.mark.parametrize("epsilon", [None, 8])
def test_copies_of_training_examples_are_not_scored(epsilon):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(160, 20)), random.integers(2, size=160)
    source = {
        "a": {"train": (x[:60], y[:60]), "test": (x[:80], y[:80])},
        "b": {"train": (x[80:140], y[80:140]), "test": (x[np.r_[:9, 140:160]], y[-29:])},
    }
    with pytest.warns(unskew.UnskewWarning, match="9 of the 29 test examples of b are left out"):
        a, b = load(source, epsilon=epsilon).clients.values()
    np.testing.assert_allclose(np.r_[a.test.inputs(), b.test.inputs()], x[np.r_[60:80, 140:160]])


def test_copies_of_training_examples_do_not_choose_the_model():
    x, y = np.random.default_rng(0).normal(size=(80, 20)), np.arange(80) % 2
    client = load({"a": {"train": (x[:60], y[:60]), "val": (x[50:], y[50:])}}).clients["a"]
    assert (len(client.train), len(client.validation)) == (60, 20)
