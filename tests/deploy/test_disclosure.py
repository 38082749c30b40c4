"""Under default settings, no patient can be read from what leaves a site."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from deploy.post import Study, quiet
from hypothesis import given
from hypothesis import strategies as st
from patients import solve, table
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import unskew
from unskew.config.data import DataSettings
from unskew.data import group_numbers, load_federation
from unskew.data.floors import floored
from unskew.data.quantiles import blocks_of
from unskew.heads.moments import symmetric
from unskew.inputs import InputSpec
from unskew.inputs.tables.ranks import knots_of
from unskew.privacy.floor import Floor
from unskew.tasks import TASKS

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("unskew.deploy.launch.leave_report", lambda _: None)


def of_two(root, data, classes=(), **settings):
    """With two sites, b learns just what a has sent."""
    if isinstance(data, pd.DataFrame):
        root.mkdir(exist_ok=True)
        data.to_csv(root / "table.csv", index=False)
        data = root / "table.csv"
    return Study(root, data, classes, "ab", validation_share=0, **settings).run(min_count=5)


def held_by_b(study):
    return load_file(study.kits["b"] / "run/clients/b/others.safetensors")


def sent_by_a(study):
    return (study.kits["a"] / "sent.jsonl").read_text()


def cohort(count=400):
    return table(count=count, sites="ab").assign(split="train").drop(columns="platelets")


@pytest.mark.parametrize("finding", [1, "yes"])
@pytest.mark.parametrize("rows", [1, 12])
def test_nothing_that_leaves_changes_with_a_lone_patients_finding(tmp_path, finding, rows):
    frame = cohort().assign(patient_id=lambda t: np.maximum(t.index, rows - 1))
    frame.loc[: rows - 1, "label"] = "ill"
    frame["hiv"] = [
        finding if 400 <= row < 460 else {1: 0, "yes": "no"}[finding] for row in range(800)
    ]
    without = of_two(tmp_path / "without", frame)
    frame.loc[: rows - 1, "hiv"] = finding
    within = of_two(tmp_path / "within", frame)
    torch.testing.assert_close(held_by_b(within), held_by_b(without))


def test_the_one_patient_with_two_common_findings_is_not_counted(tmp_path):
    def product(frame, root):
        study = of_two(root, frame)
        held, spec = (
            held_by_b(study),
            json.loads((study.folder / "run/run.json").read_text())["input"],
        )
        u, v = (spec["columns"].index(name) for name in "uv")
        table = InputSpec.in_manifest({"input": spec}).table
        ends = {i: np.interp([0, 1], *knots_of(table[i])) for i in (u, v)}
        deviation = {i: 1 / (one - zero) for i, (zero, one) in ends.items()}
        centre = {i: -ends[i][0] * deviation[i] for i in ends}

        squares, sums = symmetric(held["within"] + held["between"]), held["sums"].sum(0)
        raw = squares[u, v] * deviation[u] * deviation[v] + centre[u] * centre[v] * 400
        return float(raw + sums[u] * deviation[u] * centre[v] + sums[v] * deviation[v] * centre[u])

    def frame(both):
        place = np.arange(800) % 400
        return cohort().assign(u=(place < 100) * 1, v=((place >= 100 - both) & (place < 200)) * 1)

    assert product(frame(20), tmp_path / "many") == pytest.approx(20, abs=0.01)
    assert product(frame(1), tmp_path / "one") != pytest.approx(1, abs=0.05)


def test_the_summaries_less_the_class_sums_leave_nobody(tmp_path):
    frame = cohort()
    frame.loc[0, ["label", "age"]] = "leprosy", 117
    study = of_two(tmp_path, frame, ["ill", "well", "leprosy"])
    sent = {
        entry["kind"]: entry["body"] for entry in map(json.loads, sent_by_a(study).splitlines())
    }
    hello, join = sent["hello"], sent["join"]
    count, mean, _ = hello["sums"][1]["age"]
    assert count == join["examples"] == held_by_b(study)["counts"].sum() == 399
    assert mean == pytest.approx(np.mean(blocks_of(frame.age[1:400].to_numpy(), np.arange(399), 5)))


def test_a_class_of_one_patient_is_not_named(tmp_path):
    frame = cohort().assign(patient_id=lambda t: np.maximum(t.index, 9))
    frame.loc[:9, "label"] = "leprosy"
    with pytest.raises(unskew.InputError, match="names every class with --class"):
        of_two(tmp_path, frame)
    assert "leprosy" not in (tmp_path / "a/sent.jsonl").read_text()


@pytest.mark.parametrize("column", ["Surname", "x7"])
def test_names_stay_at_the_site_and_out_of_a_simulations_model(tmp_path, column):
    frame = cohort(600).assign(patient_id=lambda t: t.index // 6)
    frame[column] = ["Quimby" if p % 10 == 0 else f"Quimby{p}x" for p in frame.patient_id]
    assert "uimby" not in sent_by_a(of_two(tmp_path, frame))
    assert "uimby" not in (solve(frame, tmp_path / "run").path / "run.json").read_text()


def test_scores_on_many_rows_of_few_patients_stay(tmp_path):
    frame = cohort().assign(patient_id=lambda t: t.index)
    frame.loc[:59, ["patient_id", "split"]] = [(1000 + row % 4, "test") for row in range(60)]
    frame.loc[400:459, "split"] = "test"
    sent = unskew.load(of_two(tmp_path, frame).folder / "run").results["clients"]
    assert (sent["a"]["test"], sent["a"]["accuracy"], sent["a"]["shared"]) == (0, None, None)
    assert sent["b"]["test"] == 60 and sent["b"]["accuracy"] > 0.6


@given(st.integers(0, 999), st.integers(12, 80))
def test_every_cell_of_every_class_has_enough_patients_or_none(seed, count):
    rng = np.random.default_rng(seed)
    frame = table(count=count, sites="a", seed=seed).assign(group=rng.integers(count, size=count))
    frame = frame.assign(flag=(rng.random(count) < 0.2) * 1, split="train")
    train = load_federation(frame, DataSettings()).clients["a"].train
    train = floored(train, TASKS["classification"], 2, Floor(5), True)
    cells, patients = train.store.cells, group_numbers(train)
    for field, values in zip(cells.fields, cells.values.T, strict=True):
        kinds = (
            np.nan_to_num(values, nan=-1) if field.column in ("pain", "flag") else np.isnan(values)
        )
        for rows in (train.labels == label for label in np.unique(train.labels)):
            sizes = [len({*patients[rows & (kinds == kind)]}) for kind in np.unique(kinds[rows])]
            assert len(sizes) == 1 or min(sizes) >= 5


def wide(count, seed):
    """A few strong directions and many weak ones, as a backbone's features have."""
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    mixing = np.random.default_rng(0).normal(size=(5, 200))
    x = rng.normal(size=(count, 5)) @ mixing + rng.normal(size=(count, 200)) + 0.3 * y[:, None]
    return x.astype(np.float32), y


def save(root, **sites):
    for name, (x, y) in sites.items():
        (root / "data").mkdir(parents=True, exist_ok=True)
        np.savez(root / f"data/{name}.npz", x=x, y=y, split=["train"] * len(y))
    return root / "data"


@pytest.mark.parametrize(("min_count", "is_exposed"), [(1, True), (5, False)])
def test_second_moments_do_not_tell_who_took_part(tmp_path, min_count, is_exposed):
    members, known, strangers = (wide(300, seed) for seed in (1, 2, 3))
    study = Study(tmp_path, save(tmp_path, a=members, b=known), names="ab").run(min_count=min_count)
    held, tried = held_by_b(study), np.concatenate([members[0], strangers[0]])

    def leverages(squares, ridge):
        return (tried @ np.linalg.inv(squares + ridge * np.eye(200)) * tried).sum(1)

    squares = symmetric(held["within"] + held["between"]).numpy()
    guesses = (leverages(known[0].T @ known[0], r) / leverages(squares, r) for r in (1, 30, 1000))
    best = max(roc_auc_score(np.arange(600) < 300, guess) for guess in guesses)
    assert best > 0.95 if is_exposed else best < 0.62


def test_the_noise_follows_from_the_data_whatever_its_order(tmp_path):
    (x, y), order = wide(200, 1), np.random.default_rng(0).permutation(200)
    first, again = (
        held_by_b(
            of_two(tmp_path / name, save(tmp_path / name, a=(x[rows], y[rows]), b=wide(200, 2)))
        )
        for name, rows in {"first": slice(None), "again": order}.items()
    )
    torch.testing.assert_close(first, again, rtol=1e-3, atol=1e-2)


def test_a_table_with_many_patients_for_each_column_leaves_exactly(tmp_path):
    study = of_two(tmp_path, table(count=900, sites="ab").dropna())
    again = Study(tmp_path / "exact", study.source, (), "ab", validation_share=0).run(min_count=1)
    held, exact = (
        {name: value for name, value in held_by_b(each).items() if "curved" not in name}
        for each in (study, again)
    )
    torch.testing.assert_close(held, exact)
    torch.testing.assert_close(study.weights()["shared"], study.simulated()["shared"])


def test_random_labels_score_chance_in_a_study(tmp_path):
    rng = np.random.default_rng(0)
    patients = pd.DataFrame(rng.normal(size=(450, 20))).add_prefix("x")
    patients = patients.assign(label=rng.choice(["ill", "well"], 450), client=[*"abc"] * 150)
    frame = patients.assign(patient_id=patients.index).loc[patients.index.repeat(3)]
    frame.iloc[:, :20] += rng.normal(0, 0.1, (len(frame), 20))
    frame.to_csv(tmp_path / "table.csv", index=False)
    results = unskew.load(
        Study(tmp_path, tmp_path / "table.csv").run(min_count=5).folder / "run"
    ).results
    scores = [site["estimate"]["score"] for site in results["clients"].values()]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.06)


def test_one_odd_row_barely_moves_a_studys_other_answers(tmp_path):
    def answers(name, odd):
        x, y = wide(400, 1)
        x[0] *= odd
        study = of_two(tmp_path / name, save(tmp_path / name, a=(x, y), b=wide(400, 2)))
        return unskew.load(study.kits["b"] / "run").predict(wide(500, 3)[0], client="b")

    assert np.mean(answers("plain", 1) == answers("odd", 5)) > 0.95


def test_a_strangers_copy_of_a_simulation_holds_no_patient(tmp_path):
    def copy_for(row, name):
        x, y = (each.copy() for each in wide(120, 1))
        x[0], y[0] = row, 2
        sites = {"a": {"train": (x, y)}, "b": {"train": wide(120, 2)}}
        shutil.rmtree((run := solve(sites, tmp_path / name).path) / "clients")
        return {file: load_file(run / f"{file}.safetensors") for file in ("shared", "pooled")}

    first = copy_for(1.0, "first")
    torch.testing.assert_close(first, copy_for(-2.0, "second"), rtol=0, atol=0)
    assert torch.linalg.matrix_rank(symmetric(first["pooled"]["pooled/totals/within"])) == 200
    adapted = unskew.adapt(tmp_path / "first", wide(12, 3), client="c", out=tmp_path / "c")
    assert unskew.evaluate(adapted, wide(300, 4), client="c")["mean"]["accuracy"] > 0.7


@pytest.mark.parametrize(
    "header",
    ["Name of patient", "pt_name", "surname_1", "consultant", "address_line_1", "Nachname"],
)
def test_even_a_common_name_is_no_feature(header):
    frame = table().assign(**{header: ["Kim", "Lee"] * 225, "drug name": ["x", "y", "z"] * 150})
    columns = load_federation(frame, DataSettings()).spec.table_columns
    assert header not in columns and "drug name" in columns


def test_small_cells_are_right_on_average():
    rates = []
    for seed in range(60):
        frame = table(count=120, sites="a", seed=seed).assign(split="train")
        frame = frame.assign(label=["ill"] * 20 + ["well"] * 100, smokes=0)
        frame.loc[[0, 1, 2, *range(20, 28)], "smokes"] = 1
        train = load_federation(frame, DataSettings(validation_share=0)).clients["a"].train
        train = floored(train, TASKS["classification"], 2, Floor(5), True)
        cells = train.store.cells
        rates.append(
            cells.values[train.labels == 0, [f.column for f in cells.fields].index("smokes")].sum()
        )
    assert set(rates) == {0, 5} and np.mean(rates) == pytest.approx(3, abs=0.8)


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("regression", [12.5] + [0] * 59),
        ("regression", [200, *range(59)]),
        ("multi-label", ["diabetes"] + ["diabetes|type2"] * 29 + [""] * 30),
    ],
)
def test_a_patient_whom_the_labels_single_out_is_in_no_sum(tmp_path, task, labels):
    def held(name, age):
        frame = cohort(60).assign(label=labels * 2)
        frame.loc[0, "age"] = age
        return held_by_b(of_two(tmp_path / name, frame, task=task))

    first = held("first", 54)
    assert first["counts"] == 59
    torch.testing.assert_close(first, held("second", 91))


def test_blurring_keeps_a_table_of_correlated_columns_useful(tmp_path):
    rng = np.random.default_rng(0)
    x = 2 * rng.normal(size=(900, 1)) + rng.normal(size=(900, 15))
    frame = pd.DataFrame(x).add_prefix("x").assign(client=[*"ab"] * 450)
    frame["label"] = x @ np.resize([1.0, -1.0, 0.0], 15) + rng.normal(size=900)
    study = of_two(tmp_path, frame[:360], task="regression")
    scores = unskew.evaluate(study.folder / "run", frame[360:])["mean"]
    assert 0.75 < scores["r2"] < 0.92


def test_a_simulations_scale_less_its_sums_is_no_patient(tmp_path):
    frame = cohort()
    frame.loc[0, ["label", "age"]] = "leprosy", 117
    run = solve(frame, tmp_path, validation_share=0).path
    totals = load_file(run / "pooled.safetensors")
    assert 800 - totals["pooled/totals/counts"].sum() > 20


def test_no_score_tells_how_a_classs_only_test_patient_fared(tmp_path):
    def sent(name, age):
        frame = cohort().assign(split=lambda t: np.where(t.index % 400 < 80, "test", "train"))
        frame.loc[[0, *range(100, 120)], ["label", "age"]] = "leprosy", 30.0
        frame.loc[100:119, "age"] += np.arange(20) / 2
        frame.loc[0, "age"] = age
        study = of_two(tmp_path / name, frame, ["ill", "well", "leprosy"])
        return [
            unskew.load(f / "run").results["clients"]["a"] for f in (study.folder, study.kits["a"])
        ]

    (told, own), (told_again, own_again) = sent("found", 28), sent("missed", 70)
    assert told == told_again and own["accuracy"] > own_again["accuracy"]


@given(st.integers(1, 12), st.integers(20, 300), st.integers(0, 99))
def test_no_band_of_a_column_gives_one_patients_value(few, zeros, seed):
    loads = np.random.default_rng(seed).uniform(100, 9000, few)
    values = np.r_[np.zeros(zeros), loads]
    means = np.array(blocks_of(values, np.arange(len(values)), 5))
    sums = means[:, None] * np.arange(1, 12)
    assert not np.isclose(sums[..., None], loads, 1e-9).any()


def test_withheld_scores_are_not_taken_for_a_broken_model(tmp_path):
    frame = cohort(100)
    frame.loc[[*range(12), *range(100, 140)], "split"] = "test"
    frame.loc[:11, "label"] = ["ill"] * 2 + ["well"] * 10
    run = of_two(tmp_path, frame).folder / "run"
    assert unskew.load(run).results["clients"]["a"]["accuracy"] is None
    assert "finite" not in str(unskew.report(run).numbers["warnings"])
