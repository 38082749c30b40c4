"""Sites that write one thing in two ways are stopped. Sites with other patients are not."""

import numpy as np
import pytest
from deploy.post import Study, quiet
from patients import solve, table

import unskew

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]

FRAME = table(count=200).assign(smoker=np.random.default_rng(1).choice(["yes", "no"], 600))
AT_C = FRAME.client == "c"


def at_c(column, values):
    return FRAME.assign(**{column: FRAME[column].astype(object).mask(AT_C, values)})


FAULTS = {
    "age at c is about .* other units": at_c("age", FRAME.age * 12),
    "smoker at c is n, y, but": at_c("smoker", FRAME.smoker.str[0]),
    "smoker at c holds numbers": at_c("smoker", (FRAME.smoker == "yes") * 1),
    "years at c may be what a calls age": at_c("age", np.nan).assign(years=FRAME.age[AT_C]),
    "At c, the patients with .* opposite": at_c(
        "label", FRAME.label.map({"ill": "well", "well": "ill"})
    ),
}


@pytest.mark.parametrize("complaint", [*FAULTS, "classes of c are i, w"])
def test_training_stops_and_says_where(complaint, tmp_path):
    with pytest.raises(unskew.InputError, match=complaint):
        solve(FAULTS.get(complaint, at_c("label", FRAME.label.str[0])), tmp_path)
    assert not list(tmp_path.rglob("own.safetensors"))


@pytest.mark.parametrize("complaint", FAULTS)
def test_so_does_a_study_by_files(complaint, tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in FAULTS[complaint].groupby("client"):
        own = rows.drop(columns="client").dropna(axis=1, how="all")
        own.to_csv(tmp_path / f"data/{name}.csv", index=False)
    with pytest.raises(unskew.InputError, match=complaint):
        Study(tmp_path, tmp_path / "data", secure_sum=False).run()


@pytest.mark.parametrize(
    "frame",
    [
        at_c("age", FRAME.age + 25),
        at_c("age", (FRAME.age.rank() / 36).round(1)),
        at_c("platelets", 0),
        at_c("platelets", np.nan),
        at_c("smoker", "no"),
        at_c("label", np.random.default_rng(0).choice(["ill", "well"], 600)),
    ],
    ids=["older", "children", "zeros", "gaps", "one category", "no signal"],
)
def test_other_patients_stop_nothing(frame, tmp_path):
    assert solve(frame, tmp_path).results["clients"]["a"]["auroc"] > 0.75


def test_a_real_difference_can_be_confirmed(tmp_path):
    run = solve(at_c("age", FRAME.age * 12), tmp_path, column={"feature": "age"})
    assert run.results["clients"]["a"]["auroc"] > 0.75


@pytest.mark.parametrize(("column", "factor"), [("age", 0.44), ("platelets", 0.27)])
def test_a_factor_that_patients_can_explain_is_only_pointed_out(column, factor, tmp_path):
    with pytest.warns(unskew.UnskewWarning, match=f"{column} is about .* Check that the units"):
        solve(at_c(column, FRAME[column] * factor), tmp_path)


@pytest.fixture(scope="module")
def smokers(tmp_path_factory):
    return solve(FRAME, tmp_path_factory.mktemp("smokers"))


@pytest.mark.parametrize("words", [(0, 1), ("N", "Y"), (False, True)], ids=str)
def test_later_rows_in_other_words_are_refused_and_not_read_as_gaps(smokers, words, tmp_path):
    rows = FRAME[AT_C].drop(columns="client")
    rows["smoker"] = rows.smoker.map(dict(zip(["no", "yes"], words, strict=True)))
    for use in (
        lambda: list(unskew.predict(smokers, rows, client="a")),
        lambda: unskew.evaluate(smokers, rows, client="a"),
        lambda: unskew.adapt(smokers, rows, client="new", out=tmp_path),
    ):
        with pytest.raises(unskew.InputError, match=r"smoker is .*, where the model knows no, yes"):
            use()
    assert len(list(unskew.predict(smokers, rows, client="a", column={"feature": "smoker"}))) == 200


def test_a_new_category_is_no_other_spelling(smokers):
    assert len(list(unskew.predict(smokers, FRAME[:20].assign(smoker="former"), client="a"))) == 20
