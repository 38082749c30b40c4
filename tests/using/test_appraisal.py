"""Scores by subgroup, the calibration slope and intercept, and decision curves."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from patients import predicted, solve, table
from sklearn.metrics import balanced_accuracy_score

import unskew
from unskew.evaluation.usefulness import calibration_line, decision_curve
from unskew.reporting.disclosure import shown_performance
from unskew.tasks.task import Outcome

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def with_sex(rows):
    return rows.assign(sex=np.random.default_rng(1).choice(["f", "m"], len(rows)))


ROWS, LATER = with_sex(table()), with_sex(table(count=600, sites="a", seed=5))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return solve(ROWS, tmp_path_factory.mktemp("run"), diagnostics=True)


def judged(run, rows=LATER, **given):
    return unskew.evaluate(run, rows, client="a", **given)["clients"]["a"]


def test_a_subgroups_score_is_that_of_its_rows(run):
    said = predicted(run, LATER)["label"]
    found = judged(run, subgroup=["sex", "age=55,70"])["subgroups"]
    bands = {"f": LATER["sex"] == "f", "from 55, below 70": LATER["age"].between(55, 69.99)}
    for level, rows in bands.items():
        (ours,) = (each for each in found if each["level"] == level)
        score = balanced_accuracy_score(LATER["label"][rows], said[rows])
        assert (ours["score"], ours["patients"]) == (pytest.approx(score), rows.sum())
        assert ours["interval"][0] < score < ours["interval"][1]


def test_slope_and_intercept_are_those_of_a_logistic_fit(run):
    ((name, ours),) = judged(run)["outcomes"].items()
    said, truth = predicted(run, LATER)[f"p_{name}"], 1 * (LATER["label"] == name)
    logits, model = np.log(said / (1 - said)), {"family": sm.families.Binomial()}
    fits = {
        "slope": sm.GLM(truth, sm.add_constant(logits), **model),
        "intercept": sm.GLM(truth, np.ones(len(truth)), offset=logits, **model),
    }
    for key, each in fits.items():
        interval = each.fit(cov_type="HC0").conf_int().iloc[-1]
        np.testing.assert_allclose(ours[key]["interval"], interval, atol=2e-3)


def test_a_model_that_is_sure_and_right_has_no_line():
    truth = np.arange(100) % 2
    outcome = Outcome(np.where(truth, 0.999, 0.00001), truth, np.ones(100))
    assert calibration_line(outcome, np.arange(100)) == {"slope": None, "intercept": None}


@pytest.mark.parametrize(("said", "expected"), [(1e-5, 11.513), (1e-9, None), (0.0, None)])
def test_an_intercept_is_given_only_if_it_is_the_models_own(said, expected):
    outcome = Outcome(np.full(100, said), np.arange(100) % 2, np.ones(100))
    intercept = calibration_line(outcome, np.arange(100))["intercept"]
    assert (intercept and round(intercept["value"], 3)) == expected


def test_the_net_benefit_is_vickers_and_elkins(run):
    ((name, ours),) = judged(run)["outcomes"].items()
    acted, truth = predicted(run, LATER)[f"p_{name}"] >= 0.2, LATER["label"] == name
    curve = ours["decisions"]
    place = curve["thresholds"].index(0.2)
    benefit = (acted & truth).mean() - (acted & ~truth).mean() / 4
    assert curve["benefit"][place] == pytest.approx(benefit, abs=1e-5)
    assert curve["everyone"][place] == pytest.approx(truth.mean() - (~truth).mean() / 4, abs=1e-5)
    assert curve["low"][place] < benefit < curve["high"][place]


def test_a_subgroup_of_few_is_left_out(run):
    rows = LATER.assign(sex=["x"] * 4 + LATER["sex"][4:].tolist())
    assert [each["level"] for each in judged(run, rows, subgroup=["sex"])["subgroups"]] == [*"fm"]


def test_the_report_has_sex_and_age_unasked_and_only_rounded(run):
    answers = json.loads((run.path / "report.json").read_text())["answers"]["a"]
    assert {each["column"] for each in answers["subgroups"]} == {"sex", "age"}
    assert all(each["patients"] % 5 == 0 for each in answers["subgroups"])
    assert "Calibration slope and intercept" in (run.path / "report.html").read_text()


def test_an_unknown_column_is_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="no column 'gendre' for --subgroup"):
        solve(ROWS, tmp_path, subgroup=["gendre"])


def test_a_reports_decision_curve_is_the_same_however_its_surest_patient_fared():
    def shown(fate):
        said = np.append(np.linspace(0.01, 0.5, 99), 0.95)
        outcome = Outcome(said, np.append(np.arange(99) % 4 == 0, fate), np.ones(100))
        found = {"patients": 100, "decisions": decision_curve(outcome, np.arange(100), 5)}
        empty = {"examples": 100, "scores": {}, "always": {}, "classes": {}, "reliability": []}
        curves = shown_performance(empty | {"outcomes": {"ill": found}})["outcomes"]["ill"]
        return [curves["decisions"][key][-4:] for key in ("benefit", "low", "high")]

    assert shown(0.0) == shown(1.0)
