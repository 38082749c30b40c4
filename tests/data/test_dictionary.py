"""A data dictionary: drafted or imported, checked at home, and kept with the run."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from deploy.post import Study, quiet
from patients import predicted, solve, table

import unskew

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]

PLAIN = table()
AGE = {"name": "age", "type": "number", "unit": "years", "aliases": ["Alter"]}
AGE |= {"constraints": {"minimum": 10, "maximum": 110}}
PLATELETS = {"name": "platelets", "type": "number", "missingValues": ["", "-9"]}
PLATELETS |= {"constraints": {"minimum": 0, "maximum": 600_000}}
PAIN = {"name": "pain", "spellings": {"stark": "severe"}}
PAIN |= {"categories": [{"value": 0, "label": "none"}, {"value": 1, "label": "mild"}, "severe"]}
LABEL = {"name": "label", "role": "label", "categories": ["ill", "well"]}
LABEL |= {"spellings": {"krank": "ill"}}
DICTIONARY = {"fields": [AGE, PLATELETS, PAIN, LABEL]}


def in_other_words(frame):
    words = {"none": "0", "mild": "1.0", "severe": "Stark", "ill": "krank"}
    return frame.replace(words).fillna({"platelets": -9}).rename(columns={"age": "Alter"})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("told")
    (folder / "d.json").write_text(json.dumps(DICTIONARY))
    trained = solve(in_other_words(PLAIN), folder / "run", dictionary=folder / "d.json")
    (folder / "d.json").unlink()
    return unskew.load(trained.path)


def test_codes_spellings_and_names_change_nothing(run, tmp_path):
    expected = predicted(solve(PLAIN, tmp_path), PLAIN).p_ill
    for written in (PLAIN, in_other_words(PLAIN)):
        np.testing.assert_allclose(predicted(run, written).p_ill, expected, atol=1e-6)


def test_the_exported_model_applies_the_same_rules(run, tmp_path):
    session = onnxruntime.InferenceSession(unskew.export(run, client="a", out=tmp_path / "a.onnx"))
    rows = in_other_words(PLAIN)
    feed = {"age": rows.Alter.to_numpy("f"), "platelets": rows.platelets.to_numpy("f")}
    served = session.run(["probabilities"], feed | {"pain": rows.pain.to_numpy(object)})[0]
    np.testing.assert_allclose(served[:, 0], predicted(run, PLAIN).p_ill, atol=1e-4)


def test_all_faults_are_listed_with_their_rows(run, tmp_path):
    frame = PLAIN.astype(object)
    frame.loc[[3, 8], "age"], frame.loc[5, "pain"], frame.loc[6, "platelets"] = 520, "bad", "lots"
    frame.to_csv(file := tmp_path / "t.csv", index=False)
    for use in (
        lambda: solve(file, tmp_path / "run", dictionary=DICTIONARY),
        lambda: predicted(run, file),
    ):
        with pytest.raises(unskew.InputError) as refusal:
            use()
        assert "age is above 110 years ('520') in rows 5, 10" in str(refusal.value)
        assert "pain is none of none, mild, severe ('bad') in row 7" in str(refusal.value)
        assert "platelets is no number ('lots') in row 8" in str(refusal.value)


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        (AGE | {"constraints": {"maximun": 3}}, "'maximun' is no property"),
        (AGE | {"constraints": {"minimum": 3, "maximum": 2}}, "age: .*minimum must be below"),
        (AGE | {"aliases": ["Pain"]}, "two fields are called 'pain'"),
        (AGE | {"role": "outcome"}, "age: role"),
        (AGE | {"name": "weight", "aliases": []}, "weight"),
    ],
)
def test_a_faulty_dictionary_is_refused(field, complaint, tmp_path):
    with pytest.raises(unskew.InputError, match=complaint):
        solve(PLAIN, tmp_path, dictionary={"fields": [field, PAIN]})


def test_a_draft_gives_the_same_model_and_holds_no_rare_value(tmp_path):
    frame = PLAIN.assign(pain=PLAIN.pain.mask(PLAIN.index == 7, "phantom"))
    frame = frame.rename(columns={"label": "disease", "client": "hospital"})
    roles = {"label": "disease", "site": "hospital"}
    unskew.inspect(frame, write_schema=tmp_path / "d.json", column=roles)
    assert "phantom" not in (tmp_path / "d.json").read_text()
    told = solve(frame, tmp_path / "told", dictionary=tmp_path / "d.json")
    plain = solve(frame, tmp_path / "plain", column=roles)
    assert (predicted(told, frame).p_ill - predicted(plain, frame).p_ill).abs().mean() < 0.01
    with pytest.raises(unskew.InputError, match="already exists"):
        unskew.inspect(frame, write_schema=tmp_path / "d.json", column=roles)


def test_redcaps_dictionary_reads_its_raw_export(tmp_path):
    (tmp_path / "d.csv").write_text(
        "Variable / Field Name,Form Name,Section Header,Field Type,Field Label,Choices,Field Note,"
        "Text Validation Type,Text Validation Min,Text Validation Max,Identifier?\n"
        "record,visit,,text,Record,,,,,,\n"
        "age,visit,,text,Age at entry,,years,number,10,110,\n"
        "platelets,visit,,text,Count,,,integer,,,\n"
        'pain,visit,,radio,How bad,"1, None | 2, Severe | 3, Mild",,,,,\n'
        "label,visit,,yesno,Outcome,,,,,,\n"
    )
    raw = PLAIN.replace({"none": 1, "severe": 2, "mild": 3, "ill": 1, "well": 0})
    run = solve(raw.assign(record=raw.index), tmp_path / "run", dictionary=tmp_path / "d.csv")
    assert run.classes == ("no", "yes")
    spec = json.loads((run.path / "run.json").read_text())["input"]
    assert {"pain=mild", "pain=none", "pain=severe"} < {*spec["columns"]}
    assert run.results["auroc"]["own"] > 0.8


def study_of(frame, root, **settings):
    root.mkdir()
    frame.to_csv(root / "t.csv", index=False)
    return Study(root, root / "t.csv", secure_sum=False, **settings)


def test_a_site_with_a_fault_sends_nothing(tmp_path):
    frame = PLAIN.assign(age=PLAIN.age.mask(PLAIN.index == 3, 520))
    study = study_of(frame, tmp_path / "s", dictionary=DICTIONARY)
    with pytest.raises(unskew.InputError, match="age is above 110"):
        study.site("a")
    assert not list(study.kits["a"].glob("mailbox/*"))


def test_a_study_with_a_dictionary_tells_nothing_of_its_columns(tmp_path):
    unskew.inspect(PLAIN, write_schema=tmp_path / "d.json")
    told = study_of(PLAIN, tmp_path / "told", dictionary=tmp_path / "d.json")
    plain = study_of(PLAIN, tmp_path / "plain", classes=["ill", "well"])
    with pytest.raises(unskew.InputError, match="--share statistics"):
        plain.site("a", share=["moments"])
    assert told.site("a", share=["moments"]).remaining
    assert told.run().commands["a"] == plain.run().commands["a"] - 1


def test_a_private_study_learns_from_the_ranges_alone(tmp_path):
    study = study_of(table(count=900), tmp_path / "s", dictionary=DICTIONARY, epsilon=3).run()
    new = table(count=500, sites="a", seed=1)
    answers = pd.DataFrame(unskew.predict(study.folder / "run", new))
    assert (answers.label == new.label).mean() > 0.72
    assert json.loads((study.folder / "run/run.json").read_text())["input"]["is_declared"]


@pytest.mark.parametrize("is_drafted_from_it", [False, True])
def test_a_draft_still_catches_other_units(is_drafted_from_it, tmp_path):
    frame = PLAIN.assign(platelets=PLAIN.platelets / np.where(PLAIN.client == "c", 1000, 1))
    unskew.inspect(frame if is_drafted_from_it else PLAIN, write_schema=tmp_path / "d.json")
    draft = json.loads((tmp_path / "d.json").read_text())
    for field in draft["fields"]:
        field.pop("constraints", None)
    with pytest.raises(unskew.InputError, match=r"platelets at c .* other units"):
        solve(frame, tmp_path / "run", dictionary=draft)
    with pytest.raises(unskew.InputError, match=r"platelets .* other units"):
        study_of(frame, tmp_path / "study", dictionary=draft).run()


def test_a_new_draft_keeps_what_was_stated_and_renews_the_scale(tmp_path):
    frame = PLAIN.assign(age=PLAIN.age.mask(PLAIN.index % 9 == 0, 999))
    with pytest.warns(unskew.UnskewWarning, match="age is far from its usual values.*999"):
        unskew.inspect(frame, write_schema=tmp_path / "first.json")
    first = json.loads((tmp_path / "first.json").read_text())
    (age,) = (field for field in first["fields"] if field["name"] == "age")
    assert age["description"] == "Does 999 mean unknown?"
    age |= {"missingValues": ["999"], "unit": "years", "quantiles": list(range(11))}
    unskew.inspect(frame, dictionary=first, write_schema=tmp_path / "second.json")
    second = json.loads((tmp_path / "second.json").read_text())
    (age,) = (field for field in second["fields"] if field["name"] == "age")
    assert (age["unit"], age["missingValues"]) == ("years", ["999"])
    assert 75 < age["quantiles"][-1] < 90


def test_a_feature_that_the_dictionary_leaves_out_is_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="'platelets' is no feature in the dictionary"):
        solve(PLAIN, tmp_path, dictionary={"fields": [AGE]}, column={"feature": "platelets"})


def test_a_draft_fits_its_own_table_and_names_no_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    frame = PLAIN.assign(calcium=rng.lognormal(4, 1.5, 450).round() * (rng.random(450) < 0.5))
    frame.loc[3, "label"] = "kuru"
    unskew.inspect(frame, write_schema=tmp_path / "d.json")
    assert "kuru" not in (tmp_path / "d.json").read_text()
    assert (
        solve(frame, tmp_path / "run", dictionary=tmp_path / "d.json").results["auroc"]["own"] > 0.7
    )


def test_the_manuals_dictionary_works(tmp_path):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    dictionary = json.loads(page.partition("```json")[2].partition("```")[0])
    frame = PLAIN[["client"]].assign(chol=PLAIN.age * 4, sex=[*"1fM"] * 150)
    frame["disease"] = np.where(PLAIN.label == "ill", "Y", "no")
    assert solve(frame, tmp_path, dictionary=dictionary).results["auroc"]["own"] > 0.75
