"""The command with no flags: what it runs, and whether its numbers are true."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from patients import solve, table
from sklearn.metrics import balanced_accuracy_score
from using.sites import stdout

import unskew
from unskew.config.plugins import BUILT_IN_BACKBONES
from unskew.encoders.backbones import BACKBONES
from unskew.workflows.choose_settings import choose_settings


def estimates(run):
    return pd.DataFrame({name: s["estimate"] for name, s in run.results["clients"].items()}).T


@pytest.mark.parametrize(
    ("given", "method", "backbone"),
    [
        ({}, "dfl-linear", "resnet18.tv_in1k"),
        ({"seed": 1, "metric": "auroc", "epsilon": 3}, "dfl-linear", "resnet18.tv_in1k"),
        ({"backbone": "resnet50"}, "dfl-linear", "resnet50"),
        ({"backbone": "tiny"}, "dfl", "tiny"),
        ({"backbone": "resnet50", "pretrained": False}, "dfl", "resnet50"),
        ({"rounds": 5}, "dfl", None),
        ({"lr": 0.1}, "dfl", None),
        ({"method": "fedavg"}, "fedavg", None),
        ({"preset": "quick", "rounds": 5}, "dfl-linear", "resnet18.tv_in1k"),
    ],
)
def test_it_solves_unless_asked_to_train(given, method, backbone):
    settings = choose_settings(given).settings
    assert (settings.method, settings.backbone) == (method, backbone)


def test_every_backbone_of_ours_is_known_to_be_untrained():
    assert set(BUILT_IN_BACKBONES) == set(BACKBONES)


def test_it_needs_only_the_data_and_prints_each_sites_headline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().to_csv("heart.csv", index=False)
    printed = stdout("train", "heart.csv")
    (folder,) = Path("runs").glob("heart-*")
    run = unskew.load(folder)
    assert (run.results["method"], run.results["metric"]) == ("dfl-linear", "balanced-accuracy")
    found = run.results["clients"]["a"]["estimate"]
    line = next(line for line in printed.splitlines() if line.strip().startswith("a "))
    assert (found["by"], found["examples"], found["constant"]) == ("cross-validation", 150, 0.5)
    for value in (found["score"], *found["interval"], found["alone"]):
        assert f"{100 * value:.1f}" in line
    assert "worst class" in printed
    assert "No better than a constant" not in printed
    assert unskew.train("heart.csv", diagnostics=False).path != folder


def test_a_rare_class_is_found(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(1000) % 33 == 0
    sites = {name: (rng.normal(size=(1000, 4)) + 0.75 * y[:, None], y * 1) for name in "ab"}
    run = unskew.train(sites, out=tmp_path, diagnostics=False)
    assert run.predict(rng.normal(size=(500, 4)) + 0.75, "a").mean() > 0.65


def test_the_headline_is_what_new_patients_get(tmp_path):
    run, new = solve(table(count=300), tmp_path), table(count=5000, sites="a", seed=1)
    for site, found in estimates(run).iterrows():
        low, high = found.interval
        assert low < balanced_accuracy_score(new.label, run.predict(new, site)) < high < low + 0.13


@pytest.mark.parametrize("visits", [1, 6])
@pytest.mark.parametrize("task", ["classification", "multi-label", "regression"])
def test_random_labels_score_chance(task, visits, tmp_path):
    rng, patients = np.random.default_rng(0), np.arange(360).repeat(visits)
    x = rng.normal(size=(360, 40))[patients] + rng.normal(0, 0.01, (len(patients), 40))
    labels = {
        "classification": rng.choice(["ill", "well"], 360),
        "multi-label": rng.choice(["", "old", "thick", "old|thick"], 360),
        "regression": rng.normal(size=360),
    }
    frame = pd.DataFrame(x).add_prefix("m").assign(label=labels[task][patients], group=patients)
    frame["client"] = np.array(list("abcdef"))[patients % 6]
    found = estimates(solve(frame, tmp_path, task=task))
    assert set(found.by) == {"cross-validation"}
    assert set(found.groups) == {60}
    assert found.score.mean() < (0.02 if task == "regression" else 0.55)
    assert sum(site.interval[0] > site.constant for _, site in found.iterrows()) <= 1


def test_a_useless_model_is_called_so(tmp_path):
    frame = table()
    frame["label"] = np.random.default_rng(0).permutation(frame.label)
    frame.to_csv(tmp_path / "noise.csv", index=False)
    printed = stdout("train", tmp_path / "noise.csv", "--out", tmp_path / "run")
    assert "No better than a constant answer" in printed


def test_the_order_of_the_rows_does_not_move_the_headline(tmp_path):
    frames = table(), table().sample(frac=1, random_state=0).reset_index(drop=True)
    first, second = (estimates(solve(f, tmp_path / str(n))) for n, f in enumerate(frames))
    assert first.score.tolist() == pytest.approx(second.score.tolist())


def test_one_misspelt_label_barely_moves_the_answers(tmp_path):
    clean, new = table(count=300), table(count=1000, sites="a", seed=1)
    odd = clean.assign(label=clean.label.mask(clean.index == 3, "sick"))
    before, after = solve(clean, tmp_path / "clean"), solve(odd, tmp_path / "odd")
    for site in ("a", "b", None):
        assert (before.predict(new, site) == after.predict(new, site)).mean() > 0.96
    assert abs(estimates(before).score - estimates(after).score).max() < 0.03


def test_splits_of_your_own_are_scored_on_their_test_part(tmp_path):
    run = solve(table().assign(split=["train", "train", "test"] * 150), tmp_path)
    scores = run.results["clients"]["a"]
    assert (scores["estimate"]["by"], scores["estimate"]["examples"]) == ("test", 50)
    assert scores["estimate"]["score"] == scores["balanced_accuracy"]
    assert "cross_validated" not in json.loads((run.path / "clients/a/answers.json").read_text())


def test_a_site_of_one_class_has_no_score_to_raise_the_mean(tmp_path):
    frame = table()
    run = solve(frame[(frame.client != "c") | (frame.label == "well")], tmp_path)
    assert estimates(run).score.isna().tolist() == [False, False, True]
    assert run.results["left_out"]["balanced_accuracy"]["own"] == ["c"]
    new = table(count=2000, sites="c", seed=1)
    own, shared = (balanced_accuracy_score(new.label, run.predict(new, at)) for at in ("c", None))
    assert own > shared - 0.04


def test_one_patient_with_a_stray_label_barely_moves_the_answers(tmp_path):
    rng, new = np.random.default_rng(0), table(count=1000, sites="a", seed=1)
    clean = table().rename_axis("group").reset_index().sample(frac=5, replace=True, random_state=0)
    clean = clean.assign(age=clean.age + rng.normal(size=len(clean))).reset_index(drop=True)
    before = solve(clean, tmp_path / "clean")
    for patient in (3, 4):
        odd = clean.assign(label=clean.label.mask(clean.group == patient, "unclear"))
        after = solve(odd, tmp_path / str(patient))
        for site in "ab":
            assert (before.predict(new, site) == after.predict(new, site)).mean() > 0.95


def test_a_class_that_a_site_lacks_does_not_make_its_model_depend_on_the_origin(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(200) % 20 == 0
    x, new = rng.normal(size=(200, 50)) + 0.3 * y[:, None], rng.normal(size=(100, 50))
    found, splits = [], {"validation_share": 0, "test_share": 0, "method": "local-linear"}
    for shift in (0, 3):
        groups = {"group": np.arange(200)}
        own = pd.DataFrame(x + shift).add_prefix("m").assign(label=y * 1, **groups)
        other = own[:20].assign(label=2, m0=own.m0[:20] + 1, group=own.group + 200)
        run = solve({"a": own, "b": other}, tmp_path / str(shift), **splits)
        found.append(run.predict_proba(pd.DataFrame(new + shift).add_prefix("m"), "a").to_numpy())
    assert found[0] == pytest.approx(found[1], abs=0.01)


def test_the_shared_model_is_no_surer_at_a_stranger_than_it_is_right(tmp_path):
    """Few examples of many features, at sites that each show the classes in their own way."""
    rng = np.random.default_rng(0)
    common, y = rng.normal(0, 0.2, (4, 300)), np.arange(120) % 4
    looks = common + rng.normal(0, 0.3, (12, 4, 300))
    sites = [(means[y] + rng.normal(size=(120, 300)), y) for means in looks]
    run = unskew.train(dict(zip("abc", sites, strict=False)), out=tmp_path, diagnostics=False)
    shares = np.concatenate([run.predict_proba(x) for x, _ in sites[3:]])
    right = shares.argmax(1) == np.tile(y, 9)
    assert right.mean() - 0.3 < shares.max(1).mean() < right.mean()


def test_one_class_is_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="one class"):
        solve(table().assign(label="well"), tmp_path)
