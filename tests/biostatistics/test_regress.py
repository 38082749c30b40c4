"""`regress` on one machine, against the fit on pooled rows."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from biostatistics.cohorts import OUTCOMES, assert_equal, patients, pooled, regress
from scipy.stats import kstest

import unskew

ROWS = patients()
pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


@pytest.mark.parametrize("terms", ["age + sex + stage", "age * sex + sex:stage + stage"])
@pytest.mark.parametrize("family", OUTCOMES)
def test_it_equals_the_fit_on_pooled_rows(tmp_path, family, terms):
    given = {"family": family} if family == "poisson" else {}
    found = regress(tmp_path, ROWS, f"{OUTCOMES[family]} ~ {terms}", **given)
    assert found.results["family"] == family
    assert_equal(found, pooled(ROWS, family, terms))


def test_a_linear_model_has_students_intervals(tmp_path):
    rows = patients(45)
    fit = smf.ols("level ~ age + client", rows).fit()
    found = regress(tmp_path, rows, "level ~ age").coefficients.loc["age", ["low", "high", "p"]]
    np.testing.assert_allclose(found, [*fit.conf_int().loc["age"], fit.pvalues["age"]], 1e-7)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_several_rows_of_a_patient_give_robust_errors(tmp_path, family):
    rows = pd.concat([ROWS, ROWS[:300].assign(age=ROWS["age"] + 1)]).reset_index(names="patient_id")
    found = regress(tmp_path, rows, f"{OUTCOMES[family]} ~ age + sex", family=family)
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": rows["patient_id"]}}
    assert_equal(found, pooled(rows, family, "age + sex", **robust))


def test_robust_errors_of_a_cox_model_are_those_of_leaving_each_patient_out(tmp_path):
    """To first order, which is what a sandwich is. Splitting the follow-up changes nothing."""
    rows = patients(90, sites="a").assign(start=0.0).reset_index(names="pid")
    whole = regress(tmp_path, rows, "Surv(time, died) ~ age + cluster(pid)")
    halves = [rows.assign(time=rows["time"] / 2, died=0), rows.assign(start=rows["time"] / 2)]
    split = regress(tmp_path, pd.concat(halves), "Surv(start, time, died) ~ age")
    assert_equal(split, whole.coefficients[["estimate", "std_error"]])
    without = [pooled(rows.drop(row), "cox", "age")["estimate"].item() for row in rows.index]
    jackknife = np.std(without) * (len(rows) - 1) ** 0.5
    assert whole.coefficients["std_error"].item() == pytest.approx(jackknife, rel=0.08)


def test_an_offset_makes_it_a_model_of_rates_and_strata_get_baselines(tmp_path):
    found = regress(tmp_path, ROWS, "visits ~ age + offset(log(time)) + strata(sex)")
    fit = smf.poisson("visits ~ age + client:sex", ROWS, exposure=ROWS["time"]).fit(disp=0)
    assert found.results["ratio"] == "rate ratio"
    assert found.coefficients["estimate"].item() == pytest.approx(fit.params["age"], 1e-7)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bs(age, df=5)", "bs(age, df=5)"),
        ("age + I(age^2/100)", "age + I(age**2/100)"),
        ("cut(age, c(-Inf, 55, 65, Inf))", "I(age > 55) + I(age > 65)"),
        ("I(age > 55 & sex == 'male')", "I((age > 55) & (sex == 'male'))"),
        ("ns(age, knots=c(55, 65))", "cr(age, knots=[55, 65], constraints='center')"),
    ],
)
def test_splines_and_expressions_span_what_they_do_elsewhere(tmp_path, ours, theirs):
    found = regress(tmp_path, ROWS, f"ill ~ stage + {ours}").coefficients
    expected = pooled(ROWS, "logistic", f"stage + {theirs}")
    np.testing.assert_allclose(found.loc["stage[III]"][:2], expected.loc["stage[III]"], 1e-6)


@pytest.mark.parametrize(
    "term",
    [
        'relevel(factor(stage), ref = "III")',
        "C(stage, Treatment('III'))",
        "factor(stage, levels=c('iii'))",
    ],
)
def test_the_reference_can_be_chosen(tmp_path, term):
    found = regress(tmp_path, ROWS, f"ill ~ {term}").coefficients["estimate"]
    usual = pooled(ROWS, "logistic", "stage")["estimate"]
    expected = [-usual["stage[III]"], usual["stage[II]"] - usual["stage[III]"]]
    np.testing.assert_allclose(found[["stage[I]", "stage[II]"]], expected, 1e-7)


def test_a_site_may_lack_a_level_or_the_outcome_and_gaps_are_counted(tmp_path):
    rows = ROWS[(ROWS["client"] != "a") | (ROWS["stage"] != "I")].reset_index(drop=True)
    rows.loc[rows.index[rows["client"] == "b"][:7], "age"] = np.nan
    rows.loc[rows.index[rows["client"] == "a"][:2], "stage"] = None
    healthy = patients(60, 1, "d").assign(ill=0)
    found = regress(tmp_path, pd.concat([rows, healthy]), "ill ~ age + stage")
    assert_equal(found, pooled(rows.dropna(), "logistic", "age + stage"))
    assert [site["lost"] for site in found.results["sites"].values()] == [None, 7, 0, 0]


def test_the_same_table_saved_another_way_gives_the_same(tmp_path):
    formula, folder = "Surv(time, died) ~ age + sex + stage", tmp_path / "sites"
    folder.mkdir()
    a, b, c = (rows.drop(columns="client") for _, rows in ROWS.sample(frac=1).groupby("client"))
    a.assign(sex=a["sex"].str.upper() + " ").to_csv(folder / "a.csv", sep=";", decimal=",")
    b.assign(died=b["died"].map({0: "Alive", 1: "Dead"})).to_excel(folder / "b.xlsx", index=False)
    c.assign(died=c["died"] == 1).rename(columns=str.title).to_parquet(folder / "c.parquet")
    found = regress(tmp_path / "files", folder, formula).coefficients
    np.testing.assert_allclose(found, regress(tmp_path / "frame", ROWS, formula).coefficients, 1e-7)


def test_random_outcomes_give_even_p_values_also_with_several_rows_a_patient(tmp_path):
    rng, rows = np.random.default_rng(0), patients(900)[["client", "ill"]]
    rows = rows.join(pd.DataFrame(rng.normal(size=(900, 60))).add_prefix("x"))
    repeated = pd.concat([rows] * 4).reset_index(names="Patient No.")
    for data in (rows, repeated):
        assert kstest(regress(tmp_path, data, "ill ~ .").coefficients["p"], "uniform").pvalue > 0.02


def changed(column, values, where=slice(None)):
    rows = ROWS.astype({column: object}) if column in ROWS else ROWS.copy()
    rows.loc[where, column] = values
    return rows


OF_C = ROWS["client"] == "c"
MISCODED = changed("died", ROWS["died"] + 1, OF_C)


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        (["control", "case"], "ill"),
        (["remission", "relapse"], "ill"),
        (["left", "kept"], 'ill == "kept"'),
        ([1, 2], "ill > 1"),
    ],
)
def test_the_event_is_the_one_that_is_meant(tmp_path, words, outcome):
    found = regress(tmp_path, ROWS.assign(ill=np.take(words, ROWS["ill"])), f"{outcome} ~ age")
    assert_equal(found, pooled(ROWS, "logistic", "age"))


def test_the_methods_count_only_sites_with_rows_and_one_without_events_is_named(tmp_path):
    rows = changed("age", None, OF_C).assign(died=ROWS["died"] * (ROWS["client"] != "a"))
    warnings = regress(tmp_path, rows, "Surv(time, died) ~ age").results["warnings"]
    assert any(each.startswith("At a, died is always 0") for each in warnings)
    assert "400 patients at 2 sites" in (tmp_path / "methods.txt").read_text()


@pytest.mark.parametrize(
    ("rows", "formula", "complaint"),
    [
        (changed("ill", 1, ROWS["stage"] == "I"), "ill ~ stage", r"stage\[I\] .* separation"),
        (changed("died", 0, ROWS["sex"] == "male"), "Surv(time, died) ~ sex", "sex.* separation"),
        (changed("ill", (ROWS["age"] > 60) * 1), "ill ~ sex + age", "^age .* separation"),
        (changed("months", 12 * ROWS["age"]), "ill ~ age + sex + months", "months .* from age,"),
        (
            changed("beds", ROWS["client"].map(ord)),
            "ill ~ age + beds",
            "beds varies within no site",
        ),
        (changed("ill", (ROWS.index < 6) * 1), "ill ~ bs(age, df=6)", "too few events for the 6"),
        (changed("stage", "IV", [1, 2]), "level ~ stage", r"stage\[iv\] singles out"),
        (changed("age", 999, [4]), "ill ~ age", "row 4: age is 999"),
        (changed("age", "old", [4]), "ill ~ age", "row 4: age holds numbers, but here the text"),
        (changed("died", ROWS["died"] + 1), "Surv(time, died) ~ age", r"Surv\(time, died == 2\)"),
        (changed("censored", 1 - ROWS["died"]), "Surv(time, censored) ~ age", "By its name"),
        (changed("time", -1, ROWS["died"] == 1), "Surv(time, died) ~ age", "negative time"),
        (changed("ill", ROWS["ill"] + 1, ROWS["client"] == "a"), "ill ~ age", "Code it alike"),
        (changed("sex", ROWS["sex"].str[0], ROWS["client"] == "a"), "ill ~ sex", "disagree"),
        (changed("case_id", ROWS.index // 6), "ill ~ age", "--column group=case_id"),
        (ROWS.rename(columns={"client": "centre"}), "ill ~ age", "--column site=centre"),
        (changed("age", 650, [4]), "ill ~ age", "row 4: age is 650, and otherwise from"),
        (changed("ill", 9, [4, 5]), "ill ~ age", "ill is 9, which looks like a code"),
        (changed("ill", ROWS["ill"] + 1), "ill ~ age", "as in ill == 2 ~"),
        (changed("ill", ROWS["ill"].map({0: "left", 1: "kept"})), "ill ~ age", "unclear whether"),
        (changed("event_free", 1 - ROWS["died"]), "Surv(time, event_free) ~ age", "By its name"),
        (MISCODED, "Surv(time, died == 1) ~ age", "Code it alike"),
        (MISCODED, "Surv(time, died == 2) ~ age", "Code it alike"),
        (
            changed("stage", "third", OF_C & (ROWS["stage"] == "III")),
            'ill ~ I(stage == "III")',
            "At c, stage is never III",
        ),
        (ROWS, "ill ~ log(visits)", r"log\(visits\) is undefined"),
        (ROWS, "stage ~ age", "Logistic regression takes two"),
        (ROWS, "ill ~ aeg", "no column 'aeg'. Did you mean 'age'"),
        (ROWS, "ill ~ relevel(stage, ref='IV')", "no category 'IV'"),
        (ROWS, "ill ~ 0 + age", "intercept of its own"),
        (ROWS, "ill ~ age +", "cannot be read"),
        (ROWS, "ill ~ I(open('x').read())", "A formula cannot hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_right_answer_is_refused_by_name(tmp_path, rows, formula, complaint):
    with pytest.raises(unskew.InputError, match=complaint):
        regress(tmp_path / "out", rows, formula)
    assert not (tmp_path / "out").exists()


def test_sites_that_differ_are_found(tmp_path):
    rows = changed("level", ROWS["level"] + 6 * (ROWS["sex"] == "male"), ROWS["client"] == "a")
    differ = regress(tmp_path, rows, "level ~ age + sex + stage").coefficients["p_sites_differ"]
    assert differ["sex[male]"] < 1e-6 and differ["age"] > 0.01
    own = pd.read_csv(tmp_path / "sites.csv").set_index(["site", "term"]).loc["a", "sex[male]"]
    alone = smf.ols("level ~ age + sex + stage", rows.query("client == 'a'").infer_objects()).fit()
    np.testing.assert_allclose(own, [alone.params["sex[T.male]"], alone.bse["sex[T.male]"]], 2e-3)


def test_the_command_writes_tables_figures_and_methods_and_keeps_them(tmp_path):
    ROWS.assign(stage="<b>" + ROWS["stage"] + "_%").to_csv(tmp_path / "all.csv", index=False)
    words = ["regress", "all.csv", "--formula", "Surv(time, died) ~ age + stage", "--out", "out"]
    command = [sys.executable, "-m", "unskew", *words]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    ratio = np.exp(pooled(ROWS, "cox", "age + stage")["estimate"]["stage[III]"])
    assert "hazard ratio" in said and f" {ratio:.2f} " in said
    out = tmp_path / "out"
    assert (out / "coefficients.csv").read_text().startswith("term,estimate,std_error,low,high,p,")
    assert r"\textless{}b\textgreater{}III\_\%" in (out / "table1.tex").read_text()
    assert "Efron" in (out / "methods.txt").read_text()
    page = (out / "report.html").read_text()
    assert "<b>II" not in page and page.count("<img") == 5
    with pytest.raises(unskew.InputError, match="--overwrite"):
        unskew.regress(ROWS, formula="ill ~ age", out=out)


def test_overdispersed_counts_get_quasi_poisson_errors(tmp_path):
    rows = ROWS.assign(visits=4 * ROWS["visits"])
    found = regress(tmp_path, rows, "visits ~ age", family="poisson").coefficients
    fit = smf.poisson("visits ~ age + client", rows).fit(disp=0)
    dispersion = ((rows["visits"] - fit.predict()) ** 2 / fit.predict()).sum() / fit.df_resid
    assert found["std_error"]["age"] == pytest.approx(fit.bse["age"] * dispersion**0.5, 1e-6)
    assert "quasi-Poisson" in (tmp_path / "methods.txt").read_text()


def test_few_patients_with_several_rows_get_students_interval(tmp_path):
    rows = ROWS[:120].assign(patient_id=np.arange(120) % 30)
    age = regress(tmp_path, rows, "level ~ age").coefficients.loc["age"]
    assert (age["high"] - age["estimate"]) / age["std_error"] == pytest.approx(2.04523, 1e-5)
