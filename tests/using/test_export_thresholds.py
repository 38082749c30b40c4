"""The exported file reaches the sensitivity that was asked for, and its card is true of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from using.sites import stdout, vectors

import unskew

FAST = {"workers": 1, "diagnostics": False, "device": "cpu"}
GRADES = np.array(["mild", "moderate", "severe"], object)


def graded(seed, mild_among_ill, count=600):
    """One column of three values, so that every case ties with many others."""
    rng = np.random.default_rng(seed)
    is_ill, rest = rng.random(count) < 0.3, (1 - mild_among_ill) / 2
    ill, well = (
        rng.choice(GRADES, count, p=p) for p in ([mild_among_ill, rest, rest], [0.8, 0.15, 0.05])
    )
    return pd.DataFrame(
        {"grade": np.where(is_ill, ill, well), "label": np.where(is_ill, "ill", "well")}
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    sites = {"a": graded(0, 0.02), "b": graded(1, 0.4)}
    out = tmp_path_factory.mktemp("graded") / "run"
    return unskew.train(sites, out=out, sensitivity={"ill": 0.9}, **FAST)


def named_ill(file):
    session = onnxruntime.InferenceSession(file)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    (labels,) = session.run(["label"], {"grade": GRADES})
    return [grade for grade, label in zip(GRADES, labels, strict=True) if classes[label] == "ill"]


@pytest.mark.parametrize(("client", "grades"), [("a", GRADES[1:]), ("b", GRADES)])
def test_the_cases_that_tie_with_the_threshold_are_found(run, tmp_path, client, grades):
    assert named_ill(unskew.export(run, client=client, out=tmp_path / "m.onnx")) == list(grades)


def test_another_sensitivity_needs_no_training_and_gets_no_stale_figures(run, tmp_path):
    file = tmp_path / "m.onnx"
    stdout("export", run.path, "--site", "b", "--sensitivity", "ill=0.15", "--out", file)
    assert named_ill(file) == ["severe"]
    card = (tmp_path / "m.card.md").read_text()
    assert "for a sensitivity of 0.15" in card and "another operating point" in card
    assert "specificity" not in card


def test_the_shared_model_does_not_drop_a_sensitivity_unasked(run, tmp_path):
    for asked in (None, {"ill": 0.9}):
        with pytest.raises(unskew.InputError, match="--site"):
            unskew.export(run, sensitivity=asked, out=tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    stdout("export", run.path, "--sensitivity", "none", "--out", tmp_path / "m.onnx")
    assert named_ill(tmp_path / "m.onnx") == ["moderate", "severe"]


def test_the_card_quotes_the_sites_estimate(run, tmp_path):
    unskew.export(run, client="a", out=tmp_path / "m.onnx")
    card, estimate = (tmp_path / "m.card.md").read_text(), run.results["clients"]["a"]["estimate"]
    assert "By cross-validation" in card and f"On {estimate['examples']} examples" in card
    for figure in (estimate["score"], *estimate["interval"], estimate["alone"]):
        assert f"{figure:.3f}" in card


def with_rule(source, copy, **changes):
    file = Path(shutil.copytree(source, copy), "clients/a/calibration.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return copy


@pytest.mark.filterwarnings("ignore:.*cannot promise")
def test_an_older_run_that_has_no_threshold_is_not_exported_as_if_it_had(run, tmp_path):
    point = {"class": 0, "sensitivity": 0.9, "examples": 9, "needed": 29, "threshold": None}
    older = with_rule(run.path, tmp_path / "older", operating_points=[point])
    with pytest.raises(unskew.InputError, match=r"too few cases.*--sensitivity none"):
        unskew.export(older, client="a", out=tmp_path / "m.onnx")


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_a_tie_is_kept_at_a_tiny_probability(tmp_path, task):
    x, y = vectors(200, 0)
    data = {"a": (x, y if task == "classification" else np.stack([y, 1 - y], 1))}
    run = unskew.train(data, out=tmp_path / "run", task=task, **FAST)
    rare = with_rule(run.path, tmp_path / "rare", shift=[-25.0, 0.0])
    file = unskew.export(rare, client="a", out=tmp_path / "plain.onnx")
    (logits,) = onnxruntime.InferenceSession(file).run(["logits"], {"input": x})
    prevalence = json.loads((rare / "clients/a/calibration.json").read_text())["prevalence"]
    odds = (logits.astype(float) + prevalence) @ [1, -(task == "classification")]
    threshold = float(np.exp(np.sort(odds)[20])) * (1 - 1e-4)
    point = {"class": 0, "sensitivity": 0.9, "examples": 99, "needed": 29, "threshold": threshold}
    tied = with_rule(rare, tmp_path / "tied", operating_points=[point])
    file = unskew.export(tied, client="a", out=tmp_path / "tied.onnx")
    (labels,) = onnxruntime.InferenceSession(file).run(["label"], {"input": x})
    assert (labels == 0 if task == "classification" else labels[:, 0]).sum() == 180
