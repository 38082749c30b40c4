"""A run on a table, in use: it takes raw columns by name, in unskew and in ONNX."""

import json

import numpy as np
import onnxruntime
import pytest
from patients import FEATURES, predicted, solve, table
from toy import assert_same, stored_weights
from using.sites import read_csv, stdout

import unskew

NEW = table(sites="a", seed=1)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    return solve(table(count=300), tmp_path_factory.mktemp("table"), sensitivity={"ill": 0.9})


def test_the_command_trains_and_predicts_under_the_files_own_names(tmp_path):
    table().rename(columns={"label": "dx", "client": "ward"}).to_csv(file := tmp_path / "t.csv")
    columns = ["--column", "label=dx", "--column", "client=ward"]
    stdout("train", file, *columns, "--preset", "quick", "--out", out := tmp_path / "run")
    assert unskew.load(out).results["auroc"]["own"] > 0.8
    rows = read_csv(stdout("predict", out, file, "--site", "a", "--coverage", "0.9"))
    assert list(rows[0]) == ["path", "label", "confidence", "p_ill", "p_well", "set"]
    assert [row["path"] for row in rows[:2]] == ["t.csv:2", "t.csv:3"]
    page = (out / "report.html").read_text()
    assert (
        page.index("Share found, by class") < page.index("A constant answer") < page.index("<h2>")
    )


def test_columns_go_by_name_and_a_missing_one_is_refused(solved):
    assert predicted(solved, NEW[FEATURES[::-1]]).equals(predicted(solved, NEW))
    with pytest.raises(unskew.InputError, match="lacks the columns age"):
        predicted(solved, NEW.drop(columns="age"))


def test_an_unseen_category_is_named_and_its_row_is_kept(solved):
    with pytest.warns(unskew.UnskewWarning, match="pain has categories.*stabbing"):
        rows = predicted(solved, NEW.assign(pain=NEW.pain.mask(NEW.index == 0, "stabbing")))
    assert len(rows) == len(NEW) and rows[1:].equals(predicted(solved, NEW)[1:])


def test_other_units_are_refused_and_the_sites_own_get_no_warning(solved, recwarn):
    predicted(solved, NEW)
    assert not [each for each in recwarn if each.category is unskew.UnskewWarning]
    with pytest.raises(unskew.InputError, match=r"age is about 717.*other units"):
        predicted(solved, NEW.assign(age=NEW.age * 12))
    with pytest.warns(unskew.UnskewWarning, match="of 150 inputs look unlike"):
        predicted(solved, NEW.assign(age=NEW.age * 12), column={"feature": "age"})


def test_the_exported_model_takes_raw_columns_and_applies_the_threshold(solved, tmp_path):
    session = onnxruntime.InferenceSession(
        unskew.export(solved, client="a", out=tmp_path / "a.onnx")
    )
    feed = {name: NEW[name].to_numpy("float32") for name in ("age", "platelets")}
    feed["pain"] = NEW.pain.to_numpy(object)
    probabilities, labels = session.run(["probabilities", "label"], feed)
    expected = predicted(solved, NEW)
    np.testing.assert_allclose(probabilities, expected[["p_ill", "p_well"]], atol=1e-5)
    assert [solved.classes[label] for label in labels] == expected.label.tolist()
    assert (labels != probabilities.argmax(1)).any()

    about = session.get_modelmeta().custom_metadata_map
    assert json.loads(about["categories"]) == {"pain": ["mild", "none", "severe"]}
    assert json.loads(about["provenance"])["method"] == "dfl-linear"
    threshold = json.loads(about["thresholds"])["ill"]
    assert f"ill is named from a probability of {threshold:.4g}" in (
        (tmp_path / "a.card.md").read_text()
    )


def test_forgetting_a_site_forgets_its_share_in_the_scale_and_its_categories(tmp_path):
    frame = table()
    frame.loc[frame.client == "c", "pain"] = "stabbing"
    frame.loc[frame.client == "c", "age"] += 20
    with pytest.warns(unskew.UnskewWarning, match="."):
        unskew.predict(run := solve(frame, tmp_path / "all"), NEW, client="c")
    forgotten = unskew.forget(run, client="c", out=tmp_path / "forgotten")
    never = solve(frame[frame.client != "c"], tmp_path / "never")
    assert_same(stored_weights(forgotten), stored_weights(never))
    assert not any(b"stabbing" in f.read_bytes() for f in forgotten.path.rglob("*.*"))


def test_a_new_site_with_names_of_its_own_can_adapt(solved, tmp_path):
    few = NEW[:20].drop(columns="client").rename(columns={"label": "dx"}).replace("ill", "krank")
    naming = {"column": {"label": "dx"}, "class_map": {"krank": "ill"}}
    adapted = unskew.adapt(solved, few, client="d", out=tmp_path, diagnostics=False, **naming)
    later = table(sites="d", seed=2, count=400)
    assert unskew.evaluate(adapted, later, client="d")["mean"]["auroc"] > 0.85


def test_a_code_for_unknown_in_a_new_row_is_refused(solved):
    with pytest.raises(unskew.InputError, match="age is 999 in 1 of the rows"):
        predicted(solved, NEW[:1].assign(age=999))

    with pytest.warns(unskew.UnskewWarning, match="age is far from its usual values in 1 of"):
        predicted(solved, NEW[:1].assign(age=520))
