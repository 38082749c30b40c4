"""Equal rows of a table are copies where chance cannot explain them."""

import warnings

import numpy as np
import pandas as pd
import pytest

import unskew
from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation
from unskew.data.identities import group_numbers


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


def coarse(form, count, random):
    if form == "symptoms":
        return pd.DataFrame(random.integers(2, size=(count, 8))).add_prefix("symptom")
    return pd.DataFrame(
        {"age": random.integers(20, 90, count), "sex": random.choice([*"fm"], count)}
    )


def patients(table):
    with warnings.catch_warnings(record=True, action="always") as said:
        clients = load_federation(table, DataSettings()).clients.values()
    is_told = any("count as one patient" in str(each.message) for each in said)
    parts = (part for client in clients for part in client.splits().values())
    return sum(len(set(group_numbers(part))) for part in parts), is_told


@pytest.mark.parametrize("form", ["age and sex", "symptoms"])
def test_random_labels_of_repeated_coarse_rows_score_chance(form, tmp_path):
    random = np.random.default_rng(0)
    table = coarse(form, 240, random).assign(
        client=np.repeat([*"abcdefgh"], 30), label=random.choice([*"xy"], 240)
    )
    visits = table.loc[table.index.repeat(random.integers(2, 7, 240))].sample(
        frac=1, random_state=0
    )

    def score(table, out):
        run = unskew.train(table.reset_index(drop=True), out=tmp_path / out, diagnostics=False)
        return np.mean([each["estimate"]["score"] for each in run.results["clients"].values()])

    with pytest.warns(unskew.UnskewWarning, match="count as one patient"):
        found = score(visits, "without")
    assert found == pytest.approx(score(visits.assign(group=visits.index), "with"), abs=0.04)
    assert found == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("form", ["age and sex", "symptoms"])
@pytest.mark.parametrize("count", [40, 200, 1000])
def test_different_patients_with_coarse_rows_stay_apart_though_the_label_follows(form, count):
    table = coarse(form, count, np.random.default_rng(0))
    risk = table.sum(axis=1) if form == "symptoms" else table["age"] + 20 * (table["sex"] == "m")
    assert patients(table.assign(client="a", label=risk > risk.mean())) == (count, False)


def test_long_records_are_copies_though_their_labels_sometimes_change():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(2, size=(40, 12))).add_prefix("symptom")
    visits = table.assign(label=random.random(40) < 0.5).loc[table.index.repeat(8)]
    visits = visits.assign(client="a", label=visits["label"] ^ (random.random(320) < 0.1))
    assert patients(visits.reset_index(drop=True)) == (40, True)


def test_an_id_says_that_repeated_rows_are_different_patients():
    random = np.random.default_rng(0)
    table = coarse("symptoms", 30, random).drop_duplicates().head(25)
    table = pd.concat([table.assign(client="a", label=random.choice([*"xy"], 25))] * 4)
    assert patients(table.reset_index(drop=True)) == (25, True)
    assert patients(table.reset_index(drop=True).assign(group=range(100))) == (100, False)


@pytest.mark.parametrize("share", [0.2, 1])
def test_oversampled_rows_are_copies_though_one_patient_has_an_id(share):
    random = np.random.default_rng(0)
    table = coarse("symptoms", 40, random).drop_duplicates().head(30).reset_index(drop=True)
    table = table.assign(client="a", label=np.arange(30) % 5 == 0, group=["p1"] + [""] * 29)
    more = table[table["label"] | (share == 1)]
    assert patients(pd.concat([table, more, more], ignore_index=True)) == (30, True)


def test_visits_in_runs_are_refused_where_every_possible_row_occurs():
    random = np.random.default_rng(0)
    table = coarse("age and sex", 60, random).assign(client="a", label=random.choice([*"xy"], 60))
    table["age"] //= 20
    visits = table.loc[table.index.repeat(3)].reset_index(drop=True)
    with pytest.raises(unskew.InputError, match="equal rows come in runs"):
        patients(visits)
    with pytest.raises(unskew.InputError, match="equal rows come in runs"):
        patients(visits.assign(group=["p1"] * 3 + [""] * 177))
    assert load_federation(visits, DataSettings(column={"group": "none"})).clients.keys() == {"a"}
    for order in (["age", "sex"], ["label", "age", "sex"], ["label"], ["sex"]):
        assert patients(table.sort_values(order, ignore_index=True)) == (60, False)
