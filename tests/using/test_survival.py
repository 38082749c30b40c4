"""Times to an event, as a task."""

import json
import warnings

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from deploy.post import Study
from hypothesis import given
from hypothesis import strategies as st
from patients import FEATURES, patients, predicted, solve
from statsmodels.duration.survfunc import SurvfuncRight
from toy import images

import unskew
from unskew.metrics.survival import concordant_pairs, kaplan_meier

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def followed(count=300, seed=0):
    """The hazard follows age and pain, and is three times as high at c. Also the true risks."""
    rows, rng = patients(count, seed=seed)[["client", *FEATURES]], np.random.default_rng(seed + 9)
    risk = 0.06 * (rows["age"] - 60) + 0.8 * (rows["pain"] == "severe")
    hazard = np.exp(risk) * np.where(rows["client"] == "c", 3, 1) / 1000
    dies, leaves = rng.exponential(1 / hazard), rng.uniform(0, 2000, len(rows))
    rows = rows.assign(time=np.ceil(np.minimum(dies, leaves)), event=1 * (dies < leaves))
    return rows, hazard


ROWS, HAZARDS = followed()
NEW = ROWS[FEATURES]


def fit(rows, out, **settings):
    return solve(rows, out, task="survival", **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(ROWS, tmp_path_factory.mktemp("survival"), times=[365], diagnostics=True)


def scores(run):
    return [site["estimate"] for site in run.results["clients"].values()]


@given(st.integers(0, 99), st.sampled_from([1, 7, 1300]))
def test_pairs_are_counted_as_harrell_counts_them(seed, count):
    risks, times, events = np.random.default_rng(seed).integers(0, [9, 30, 2], (count, 3)).T
    first = (events[:, None] == 1) & (
        (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    )
    right = first * (1 + np.sign(risks[:, None] - risks)) / 2
    expected = [each.sum(0) + each.sum(1) for each in (right, first)]
    np.testing.assert_array_equal(concordant_pairs(risks, times, events), expected)


def test_the_curve_is_kaplan_and_meiers():
    times, events = ROWS["time"].to_numpy(), ROWS["event"].to_numpy()
    theirs = SurvfuncRight(times, events)
    np.testing.assert_allclose(kaplan_meier(times, events, theirs.surv_times), theirs.surv_prob)


@pytest.mark.parametrize("site", "ac")
def test_probabilities_follow_the_sites_own_baseline(run, site):
    at = ROWS["client"] == site
    found = predicted(run, NEW[at], site, times=[100, 500])
    assert np.corrcoef(found["risk"], np.log(HAZARDS[at]))[0, 1] > 0.97
    for time in (100, 500):
        true = np.exp(-HAZARDS[at].to_numpy() * time)
        assert np.abs(found[f"survival_{time}"] - true).mean() < 0.05


def test_the_interval_holds_the_true_risks_c_index(run):
    for found, (_, rows) in zip(scores(run), ROWS.groupby("client"), strict=True):
        columns = (HAZARDS[rows.index], rows["time"], rows["event"])
        right, every = concordant_pairs(*map(np.asarray, columns))
        assert 0.55 < found["interval"][0] < right.sum() / every.sum() < found["interval"][1] < 0.8


def test_no_probability_is_given_beyond_the_follow_up_or_without_a_site(run):
    with pytest.raises(unskew.InputError, match="too few patients until 5000"):
        predicted(run, NEW, times=[5000])
    with pytest.raises(unskew.InputError, match="Name one with --site"):
        predicted(run, NEW, None, times=[365])
    assert list(predicted(run, NEW, None)) == ["path", "risk"]


def test_the_export_gives_what_predict_gives(run, tmp_path):
    unskew.export(run, out=tmp_path / "a.onnx", client="a")
    session, rows = onnxruntime.InferenceSession(tmp_path / "a.onnx"), NEW[:20]
    inputs = {
        each.name: rows[each.name].to_numpy(object if "string" in each.type else np.float32)
        for each in session.get_inputs()
    }
    names = ["risk", "survival_365"]
    found = np.column_stack(session.run(names, inputs))
    np.testing.assert_allclose(found, predicted(run, rows)[names], atol=1e-4)


def test_later_patients_are_scored_and_calibrated(run):
    later = followed(2000, seed=1)[0].query("client == 'a'")
    found = unskew.evaluate(run, later, client="a")["clients"]["a"]
    assert 0.66 < found["c_index"] < 0.71
    outcome = found["outcomes"]["an event by 365"]
    assert abs(outcome["slope"]["value"] - 1) < 0.25 > abs(outcome["intercept"]["value"])
    page = (run.path / "report.html").read_text()
    assert all(words in page for words in ("C-index", "an event by 365", "Decision curves"))


@pytest.mark.parametrize("repeats", [1, 4])
def test_random_times_score_chance(tmp_path, repeats):
    rng = np.random.default_rng(0)
    rows = ROWS[::repeats].assign(**{f"x{k}": rng.normal(size=900 // repeats) for k in range(40)})
    rows[["time", "event"]] = rng.permutation(rows[["time", "event"]].to_numpy())
    rows = rows.assign(group=rows.index).loc[rows.index.repeat(repeats)].reset_index(drop=True)
    rows["age"] += rng.normal(size=len(rows))
    found = scores(fit(rows, tmp_path))
    assert all(each["interval"][0] < 0.5 for each in found)
    assert abs(np.mean([each["score"] for each in found]) - 0.5) < 0.08


@pytest.mark.parametrize(
    ("spelt", "settings"),
    [
        (["alive", "Dead"], {}),
        ([False, True], {}),
        (["0:LIVING", "1:DECEASED"], {}),
        ([0.0, 1.0], {}),
        ([1, 2], {"class_map": {"1": "censored", "2": "event"}}),
    ],
)
def test_events_spelt_otherwise_give_the_same_model(run, tmp_path, spelt, settings):
    rows = ROWS.assign(event=np.array(spelt)[ROWS["event"]])
    rows = rows.rename(columns={"time": "days", "event": "status"})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    columns = {"time": "days", "event": "status"}
    other = fit(tmp_path / "rows.csv", tmp_path / "run", column=columns, times=[365], **settings)
    pd.testing.assert_frame_equal(predicted(other, NEW), predicted(run, NEW), atol=1e-4)


def test_the_unit_of_time_does_not_matter(run, tmp_path):
    years = fit(ROWS.assign(time=ROWS["time"] / 365), tmp_path, times=[1])
    ours, theirs = predicted(years, NEW)["survival_1"], predicted(run, NEW)["survival_365"]
    np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS.assign(event=ROWS["event"] + 1), {}, "unclear whether '2' is the event"),
        (ROWS.assign(time=ROWS["time"] - 30), {}, "comes at -"),
        (ROWS.assign(time="2020-01-01"), {}, "2020-01-01"),
        (ROWS.drop(columns="event"), {}, "no `event` column"),
        (ROWS.rename(columns={"event": "cens"}), {"column": {"event": "cens"}}, "--class-map"),
        (ROWS.assign(time=ROWS["time"] / (1 + 29 * (ROWS.index < 300))), {}, "other units"),
        (ROWS.assign(event=0), {}, "event"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, rows, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        fit(rows, tmp_path, **settings)


@pytest.mark.parametrize("odd", [{"time": 1e9}, {"time": 0, "event": 1}, {"age": 9999}])
def test_one_odd_row_barely_moves_the_others(run, tmp_path, odd):
    rows = ROWS.copy()
    rows.loc[0, list(odd)] = list(odd.values())
    moved = predicted(fit(rows, tmp_path, times=[365]), NEW[1:])["survival_365"]
    assert (moved - predicted(run, NEW[1:])["survival_365"]).abs().mean() < 0.025


def test_a_site_with_two_events_gets_a_model_and_no_score(tmp_path):
    rows = ROWS.copy()
    rows.loc[rows.query("client == 'a' and event == 1").index[2:], "event"] = 0
    rows = rows.assign(group=rows.index).loc[[*rows.index, *rows.index[:300].repeat(3)]]
    with warnings.catch_warnings(record=True, action="always") as told:
        run = fit(rows.reset_index(drop=True), tmp_path)
    assert scores(run)[0]["score"] is None
    assert not any("not finite" in str(each.message) for each in told)
    assert np.corrcoef(predicted(run, NEW[:300])["risk"], np.log(HAZARDS[:300]))[0, 1] > 0.9


def test_a_trained_network_learns_the_risks(tmp_path):
    given = {"task": "survival", "method": "fedavg", "rounds": 5, "diagnostics": False}
    run = unskew.train(ROWS, out=tmp_path, workers=1, closed_form=False, **given)
    found = predicted(run, NEW[:300])
    assert np.corrcoef(found["risk"], np.log(HAZARDS[:300]))[0, 1] > 0.8


def test_assess_and_forget(run, tmp_path):
    found = unskew.assess(ROWS, out=tmp_path / "assessed", task="survival", splits=3)
    assert "c-index" in json.dumps(found, default=str)
    without = unskew.forget(run, client="c", out=tmp_path / "without")
    anew = fit(ROWS.query("client != 'c'"), tmp_path / "anew", times=[365])
    pd.testing.assert_frame_equal(predicted(without, NEW), predicted(anew, NEW), atol=0.02)


def test_by_files_it_is_nearly_the_same_and_no_time_leaves(run, tmp_path):
    rows = ROWS.copy()
    rows.loc[0, "time"] += 0.4321
    rows.to_csv(tmp_path / "rows.csv", index=False)
    settings = {"task": "survival", "preset": "quick", "times": [365]}
    study = Study(tmp_path, tmp_path / "rows.csv", **settings).run(min_count=5)
    ours = predicted(study.kits["a"] / "run", NEW)
    assert (ours["survival_365"] - predicted(run, NEW)["survival_365"]).abs().mean() < 0.02
    held = [file.read_bytes() for file in study.folder.rglob("*") if file.is_file()]
    for kind in (np.float32, np.float64):
        assert not any(kind(rows.loc[0, "time"]).tobytes() in each for each in held)
    assert not any(b'hazards": [' in each or b".4321" in each for each in held)


def test_a_risk_that_is_high_at_both_ends_is_found(tmp_path):
    rng = np.random.default_rng(0)
    hazards = np.exp(((ROWS["age"] - 60) / 10).clip(-2, 2) ** 2)
    rows = ROWS.assign(time=rng.exponential(1 / hazards), event=1)
    assert min(each["score"] for each in scores(fit(rows, tmp_path))) > 0.65


def test_images_are_ranked(tmp_path, trunk):
    def timed(x, y):
        return x, np.column_stack([np.random.default_rng(0).exponential(9.0**-y), y < 2 + y])

    data = {name: timed(*pair) for name, pair in images((90, 90)).items()}
    assert min(each["score"] for each in scores(fit(data, tmp_path, **trunk))) > 0.7


def test_a_subgroup_without_censoring_is_scored(run):
    later = followed(seed=1)[0].query("client == 'a'")
    later.loc[later["pain"] == "severe", "event"] = 1
    found = unskew.evaluate(run, later, client="a", subgroup=["pain"])["clients"]["a"]
    assert [each["level"] for each in found["subgroups"]] == ["mild", "none", "severe"]
