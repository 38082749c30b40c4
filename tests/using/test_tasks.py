"""Multi-label data and regression, from a source to an exported model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from patients import predicted, solve, table
from sklearn import metrics
from toy import FOR_VECTORS, QUICK, images

import unskew

LABELS = {"regression": "stay", "multi-label": "findings"}
GOOD = {"regression": ("r2", 0.9), "multi-label": ("auroc", 0.9)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {
        task: solve(table(label), tmp_path_factory.mktemp(label), task=task, diagnostics=True)
        for task, label in LABELS.items()
    }


def predictions(run):
    return pd.read_csv(run.path / "clients/a/predictions.csv", keep_default_na=False)


def test_a_regression_is_scored_in_its_own_units(runs):
    run = runs["regression"]
    rows, scores = predictions(run), run.results["clients"]["a"]
    assert scores["r2"] == pytest.approx(metrics.r2_score(rows.true, rows.value), abs=1e-5)
    assert scores["rmse"] == pytest.approx(((rows.true - rows.value) ** 2).mean() ** 0.5, abs=1e-4)
    assert 2.5 < run.results["rmse"]["own"] < 3.6  # the noise is 3
    assert run.results["rmse"]["worst"] >= run.results["rmse"]["own"]
    assert "Typical error (RMSE)" in (run.path / "report.html").read_text()


def test_a_regressions_intervals_hold_their_share(runs):
    new = table("stay", sites="a", count=2000, seed=1)
    rows = predicted(runs["regression"], new, coverage=0.8)
    assert 0.72 < new.label.between(rows.low, rows.high).mean() < 0.9


def test_multi_label_scores_agree_with_scikit_learn(runs):
    run = runs["multi-label"]
    rows, scores = predictions(run), run.results["clients"]["a"]
    assert run.classes == ("old", "thick")
    held, said = (rows[key].str.get_dummies("|")[["old", "thick"]] for key in ("true", "label"))
    p = rows[["p_old", "p_thick"]]
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(held, p))
    assert scores["average_precision"] == pytest.approx(metrics.average_precision_score(held, p))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(held, said, average="macro"))
    assert run.results["auroc"]["own"] > 0.9


def test_a_column_for_each_label_is_the_same_data(runs, tmp_path):
    frame = table("findings")
    frame = frame.drop(columns="label").join(frame.label.str.get_dummies("|"))
    run = solve(frame, tmp_path, task="multi-label", column={"label": "old,thick"})
    assert run.results["clients"] == runs["multi-label"].results["clients"]


@pytest.mark.parametrize(("task", "output"), [("regression", "value"), ("multi-label", "label")])
def test_the_exported_model_gives_the_same_answers(runs, task, output, tmp_path):
    new, file = table(sites="a", seed=1), tmp_path / "a.onnx"
    session = onnxruntime.InferenceSession(unskew.export(runs[task], client="a", out=file))
    feed = {name: new[name].to_numpy("float32") for name in ("age", "platelets")}
    (found,) = session.run([output], feed | {"pain": new.pain.to_numpy(object)})
    expected = predicted(runs[task], new)[output]
    if task == "multi-label":
        expected = expected.str.get_dummies("|")[["old", "thick"]]
    np.testing.assert_allclose(found, pd.DataFrame(expected), rtol=1e-5)


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.parametrize("method", FOR_VECTORS)
def test_every_method_learns_the_task_or_says_that_it_cannot(task, method, tmp_path):
    settings = QUICK | {"method": method, "task": task, "width": 0.25, "rounds": 6}
    if method in ("fedgen", "fedproto", "fedrod", "fedsr"):
        with pytest.raises(unskew.InputError, match=f"{method}.*{task}"):
            unskew.train(table(LABELS[task]), out=tmp_path, **settings)
    else:
        run = unskew.train(table(LABELS[task]), out=tmp_path, **settings)
        assert run.results["r2" if task == "regression" else "auroc"]["own"] > 0.75


def test_images_may_have_numbers_or_rows_of_marks_as_labels(tmp_path):
    small = QUICK | {"backbone": "tiny", "image_size": 8, "method": "dfl-linear", "rounds": 2}
    sites = images((90, 90))
    numbers = {name: (x, 1000.5 + 10 * y) for name, (x, y) in sites.items()}
    run = unskew.train(numbers, out=tmp_path / "r", task="regression", **small)
    assert run.results["r2"]["own"] > 0.8
    marks = {name: (x, np.c_[y > 0, y > 1]) for name, (x, y) in sites.items()}
    run = unskew.train(marks, out=tmp_path / "m", task="multi-label", **small)
    assert run.results["auroc"]["own"] > 0.95


def test_joining_helps_a_regression_with_few_rows_and_many_columns(tmp_path):
    rng = np.random.default_rng(0)
    slopes, sites = rng.normal(size=40), {}
    for offset, (name, rows) in enumerate({"small": 40, "large": 600}.items()):
        x = rng.normal(size=(rows, 40)).astype("float32")
        sites[name] = x, x @ slopes + 50 * offset + rng.normal(size=rows)
    small = unskew.assess(sites, out=tmp_path, task="regression").clients["small"]
    assert small["verdict"] == "helps" and small["joined"] > 0.85 > small["alone"]
    assert small["as_stranger"] < 0


@pytest.mark.parametrize("task", LABELS)
def test_sites_can_be_forgotten_adapted_and_compared(runs, task, tmp_path):
    (metric, good), frame = GOOD[task], table(LABELS[task])
    forgotten = unskew.forget(runs[task], client="c", out=tmp_path / "forgotten")
    never = solve(frame[frame.client != "c"], tmp_path / "never", task=task)
    assert forgotten.results["clients"] == never.results["clients"]
    adapted = unskew.adapt(never, frame, client="c", out=tmp_path / "adapted")
    later = table(LABELS[task], sites="c", seed=1)
    assert unskew.evaluate(adapted, later, client="c")["mean"][metric] > good
    methods = ["local-linear", "dfl-linear"]
    unskew.compare(frame, out=tmp_path / "both", task=task, methods=methods, seeds=1, workers=1)
    assert unskew.report(tmp_path / "both").numbers["verdict"]["best"] in methods
