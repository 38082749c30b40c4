"""A table's model bends where that pays, and odd values do not break it."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from deploy.post import Study, quiet
from patients import predicted, solve, table
from safetensors.torch import load_file

import unskew

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]

SHAPES = {
    "xor": lambda u, v: u * v > 0,
    "u-shape": lambda u, v: np.abs(u) > 0.7,
    "ring": lambda u, v: u**2 + v**2 > 1.4,
}


def shaped(shape, count=1500, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4))
    frame = pd.DataFrame((140 + 5 * x).round(2), columns=[*"uvwz"])
    labels = np.where(SHAPES[shape](*x.T[:2]), "ill", "well")
    return frame.assign(client=np.resize([*"abc"], count), label=labels)


def accuracy(run, frame, client):
    return (predicted(run, frame, client).label == frame.label).mean()


@pytest.mark.parametrize("shape", SHAPES)
def test_own_and_shared_models_learn_what_no_line_can(shape, tmp_path):
    run, new = solve(shaped(shape), tmp_path / "bent"), shaped(shape, seed=1)
    assert min(accuracy(run, new, client) for client in ("a", None)) > 0.87
    session = onnxruntime.InferenceSession(unskew.export(run, client="a", out=tmp_path / "a.onnx"))
    served = session.run(["probabilities"], {name: new[name].to_numpy("f") for name in "uvwz"})[0]
    np.testing.assert_allclose(served[:, 0], predicted(run, new).p_ill, atol=2e-3)


def test_curves_can_be_turned_off(tmp_path):
    run = unskew.train(shaped("xor"), out=tmp_path, methods={"dfl-linear": {"curves": False}})
    assert run.results["method"] == "dfl-linear"
    assert accuracy(run, shaped("xor", seed=1), "a") < 0.6


def test_a_regression_bends_too(tmp_path):
    frame = shaped("xor").assign(label=lambda t: (t.u - 140) * (t.v - 140) + t.w)
    assert solve(frame, tmp_path, task="regression").results["r2"]["own"] > 0.85


@pytest.mark.parametrize("rows", [1, 6])
def test_random_labels_score_chance(rows, tmp_path):
    rng, scores = np.random.default_rng(0), []
    for turn in range(4):
        frame = shaped("xor", 900).assign(label=rng.choice(["ill", "well"], 900), group=range(900))
        frame = frame.loc[frame.index.repeat(rows)].reset_index(drop=True)
        frame[[*"uvwz"]] += rng.normal(0, 0.05, (len(frame), 4))
        sites = solve(frame, tmp_path / str(turn)).results["clients"].values()
        scores += [site["estimate"]["score"] for site in sites]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("odd", [6000, 999, -999, 1e30])
def test_one_odd_cell_barely_moves_the_other_answers(odd, tmp_path):
    frame, new = table(count=300).assign(split="train"), table(count=300, seed=1)
    before = solve(frame, tmp_path / "clean")
    after = solve(frame.assign(age=frame.age.mask(frame.index == 5, odd)), tmp_path / "odd")
    assert (predicted(before, new).label == predicted(after, new).label).mean() > 0.96


def test_a_skewed_value_serves_as_well_as_its_logarithm(tmp_path):
    frame, new = table(count=300), table(count=1000, seed=1)

    def skewed(rows):
        return rows.assign(age=np.exp(rows.age / 5 - 12))

    plain = accuracy(solve(frame, tmp_path / "plain"), new, "a")
    assert accuracy(solve(skewed(frame), tmp_path / "skewed"), skewed(new), "a") > plain - 0.015


def study_of(frame, root):
    root.mkdir()
    frame.to_csv(root / "t.csv", index=False)
    classes = sorted(set(frame.label))
    return Study(root, root / "t.csv", classes, "ab", validation_share=0).run(min_count=5)


def test_a_study_bends_under_the_floor(tmp_path):
    study = study_of(shaped("xor", 3000), tmp_path / "s")
    assert accuracy(study.folder / "run", shaped("xor", seed=1), None) > 0.88


def test_the_curves_of_a_few_patients_stay_at_their_site(tmp_path):
    def held(name, shift):
        frame = shaped("xor", 3000).assign(split="train")
        few = frame.index[frame.client == "a"][:8]
        frame.loc[few, "label"] = "rare"
        frame.loc[few, "u"] = np.roll(frame.u[few], shift)
        study = study_of(frame, tmp_path / name)
        return load_file(study.kits["b"] / "run/clients/b/others.safetensors")

    first, second = held("first", 0), held("second", 1)
    assert first["counts"][1] == 8 and first["curved/counts"][1] == 0
    torch.testing.assert_close(first["curved/sums"], second["curved/sums"])


def test_the_report_names_the_columns_that_matter(tmp_path):
    run = solve(shaped("u-shape"), tmp_path, diagnostics=True)
    first = unskew.report(run.path).numbers["columns"][0]
    assert first["column"] == "u" and first["weight"] > 0.9
    ill = np.array(first["answers"])[:, 0]
    assert min(ill[0], ill[-1]) > 0.8 and ill[5] < 0.2


def test_a_class_too_small_for_curves_does_not_take_them_from_the_others(tmp_path):
    frame = shaped("xor", 3000)
    study = study_of(frame.assign(label=frame.label.mask(frame.index < 30, "rare")), tmp_path / "s")
    assert accuracy(study.folder / "run", shaped("xor", seed=1), None) > 0.85


@pytest.mark.parametrize("share", [0.04, 0.05, 0.055, 0.15])
def test_a_regression_keeps_a_column_that_is_mostly_zero(share, tmp_path):
    rng = np.random.default_rng(0)
    dose = rng.uniform(100, 900, 3000).round() * (rng.random(3000) < share)
    frame = shaped("xor", 3000).assign(dose=dose, label=dose / 10 + rng.normal(size=3000))
    assert solve(frame, tmp_path, task="regression").results["r2"]["shared"] > 0.95


def test_one_odd_cell_barely_moves_a_small_regression(tmp_path):
    frame, new = table("stay", count=40).assign(split="train"), table("stay", seed=1)
    run = solve(
        frame.assign(age=frame.age.mask(frame.index == 5, 9999)), tmp_path, task="regression"
    )
    assert unskew.evaluate(run, new)["mean"]["r2"] > 0.75
