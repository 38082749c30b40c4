"""Calibration, operating points and conformal sets keep their promises on new examples."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from patients import predicted, solve, table
from scipy.special import expit, logit
from scipy.stats import binomtest, norm
from toy import assert_same, stored_weights

import unskew
from unskew.evaluation.conformal import reach_for
from unskew.evaluation.performance import performance
from unskew.evaluation.rule import HeldOut, Rule
from unskew.evaluation.thresholds import Cases, needed_for_sensitivity


def test_rates_by_hand():
    truth, logits = np.repeat([1, 1, 0, 0], [8, 2, 6, 24]), np.repeat([1, -1, 1, -1], [8, 2, 6, 24])
    rule = Rule("classification")
    answer = rule.answer(np.c_[0 * logits, logits].astype(float))
    found = performance(rule.kind, answer, truth, np.arange(40), truth, ["well", "ill"])
    ill = found["classes"]["ill"]
    for rate, (right, of) in {
        "sensitivity": (8, 10),
        "specificity": (24, 30),
        "ppv": (8, 14),
        "npv": (24, 26),
    }.items():
        wilson = binomtest(right, of).proportion_ci(method="wilson")
        assert (ill[rate]["value"], ill[rate]["of"]) == (right / of, of)
        assert ill[rate]["interval"] == pytest.approx(list(wilson), abs=1e-4)
    assert (found["always"]["answer"], found["always"]["accuracy"]) == ("well", 0.75)

    twice = np.arange(40).repeat(2)
    answer = type(answer)(*(each[twice] for each in answer))
    again = performance(rule.kind, answer, truth[twice], twice, truth, ["well", "ill"])
    assert again["classes"]["ill"]["ppv"]["interval"] == pytest.approx(ill["ppv"]["interval"])


def test_calibration_undoes_overconfidence_and_another_prevalence():
    rng = np.random.default_rng(0)
    odds = rng.normal(-2, 1.5, 4000)
    truth = (rng.logistic(size=4000) < odds).astype(int)
    outputs = np.c_[0 * odds, 3 * (odds + 2)]
    held_out = HeldOut(outputs, truth, np.arange(4000), outputs)
    rule = Rule("classification").calibrated(held_out, np.ones(2), held_out.truth)
    assert np.abs(rule.answer(outputs).predicted[:, 1] - 1 / (1 + np.exp(-odds))).max() < 0.04


def threshold_for(sensitivity, probabilities, groups):
    every = np.ones((len(groups), 1), bool)
    cases = Cases.of(probabilities[:, None], every, ~every, groups)
    return cases.operating_point(0, sensitivity)["threshold"]


@pytest.mark.parametrize("visits", [1, 5])
@pytest.mark.parametrize("patients", [3, 12, 29, 60, 300])
def test_a_threshold_reaches_its_sensitivity_19_times_in_20(patients, visits):
    groups = np.arange(patients).repeat(visits)
    draws = expit(np.random.default_rng(0).normal(size=(600, patients)))[:, groups]
    reached = [norm.sf(logit(threshold_for(0.9, each, groups))) >= 0.9 for each in draws]
    assert 0.93 <= np.mean(reached) < 0.998


def test_too_few_examples_rule_nothing_out():
    assert needed_for_sensitivity(0.9) == 29
    assert threshold_for(0.9, np.linspace(0.6, 0.9, 100), np.zeros(100)) == 0
    assert reach_for(0.9, np.arange(8.0)) == np.inf
    assert reach_for(0.9, np.arange(9.0)) == 8


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg"])
def test_a_threshold_keeps_every_case_that_ties_with_it(method, tmp_path):
    """Each grade holds 30% of the ill or more, so a sensitivity of 0.9 must name all three."""
    rng, grades = np.random.default_rng(0), np.array(["mild", "moderate", "severe"], object)
    is_ill = rng.random(3000) < 0.3
    ill, well = (rng.choice(grades, 3000, p=p) for p in ([0.4, 0.3, 0.3], [0.8, 0.15, 0.05]))
    columns = {"grade": np.where(is_ill, ill, well), "label": np.where(is_ill, "ill", "well")}
    frame = pd.DataFrame(columns).assign(client=rng.choice(list("abcdef"), 3000))
    settings = {"method": method, "rounds": 2, "validation_share": 0.5}
    run = solve(frame, tmp_path, sensitivity={"ill": 0.9}, **settings)
    for site, grade in product(run.clients, grades):
        assert run.predict(pd.DataFrame({"grade": [grade]}), site).item() == "ill"


def test_the_operating_point_moves_without_training_again(tmp_path):
    frame, new = table(count=600), table(count=2000, sites="a", seed=1)
    plain = solve(frame, tmp_path / "plain")
    asked = solve(frame, tmp_path / "asked", sensitivity={"ill": 0.95})
    moved = plain.predict(new, "a", sensitivity={"ill": 0.95})
    assert moved.equals(asked.predict(new, "a"))
    assert asked.predict(new, "a", sensitivity={}).equals(plain.predict(new, "a"))
    assert (moved[new.label == "ill"] == "ill").mean() >= 0.95
    assert (plain.predict(new, "a")[new.label == "ill"] == "ill").mean() < 0.9

    rates = unskew.evaluate(asked, new, client="a")["clients"]["a"]["rates"]["ill"]
    assert rates["referred"]["value"] == (moved == "ill").mean()
    with pytest.raises(unskew.InputError, match="the shared model does not reach"):
        asked.predict(new)
    assert asked.predict_proba(new).equals(plain.predict_proba(new))


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg"])
def test_the_promises_hold_at_a_site_where_the_class_is_rare(method, tmp_path):
    def thinned(frame):
        return frame[(frame.client != "a") | (frame.label == "well") | (frame.index % 4 == 0)]

    settings = {"method": method, "sensitivity": {"ill": 0.9}, "rounds": 3, "width": 0.1}
    run = solve(thinned(table(count=3000, sites="ab")), tmp_path, **settings)
    new = thinned(table(count=8000, sites="a", seed=1)).reset_index()
    rows, is_ill = predicted(run, new.drop(columns="index"), coverage=0.9), new.label == "ill"
    assert rows.p_ill.mean() == pytest.approx(is_ill.mean(), abs=0.03)
    assert (rows.label[is_ill] == "ill").mean() > 0.89
    assert (rows.label[~is_ill] == "well").mean() > 0.15  # it does not call everyone ill
    covered = [true in said.split("|") for true, said in zip(new.label, rows.set, strict=True)]
    assert 0.87 < np.mean(covered) < 0.94


def test_a_site_with_too_few_cases_errs_toward_finding_them(tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="29 held-out"):
        run = solve(table(count=40), tmp_path, sensitivity={"ill": 0.9})
    ill = table(count=1000, sites="a", seed=1).query("label == 'ill'")
    assert all((run.predict(ill, site) == "ill").mean() >= 0.9 for site in run.clients)
    with pytest.warns(unskew.UnskewWarning, match="takes 99 held-out"):
        assert set(predicted(run, table(), coverage=0.99).set) == {"ill|well"}
    with pytest.raises(unskew.InputError, match="sick"):
        solve(table(), tmp_path / "other", sensitivity={"sick": 0.9})


def test_test_labels_change_the_answers_and_nothing_that_is_fitted(tmp_path):
    frame = table(count=300).assign(split=["train", "train", "test"] * 300)
    flipped = frame.label.map({"ill": "well", "well": "ill"})
    frames = frame, frame.assign(label=frame.label.mask(frame.split == "test", flipped))
    runs = [solve(f, tmp_path / str(n), sensitivity={"ill": 0.9}) for n, f in enumerate(frames)]
    assert_same(*map(stored_weights, runs))
    rules = [json.loads((run.path / "clients/a/calibration.json").read_text()) for run in runs]
    assert rules[0] == rules[1]

    rows = pd.read_csv(runs[0].path / "clients/a/predictions.csv")
    counts = pd.read_csv(runs[0].path / "clients/a/answers.csv", index_col="class").loc["ill"]
    assert counts.false_positives == ((rows.label == "ill") & (rows.true == "well")).sum() > 0
    assert runs[1].results["accuracy"]["own"] == pytest.approx(
        1 - runs[0].results["accuracy"]["own"]
    )
