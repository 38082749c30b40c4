"""One answer from many pictures, and columns beside an image."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from deploy.post import Study
from patients import predicted, solve
from PIL import Image
from safetensors.torch import load_file
from scans import ball, lesions, save_nifti, save_series

import unskew

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def headline(run):
    return np.mean([each["estimate"]["score"] for each in run.results["clients"].values()])


def exported(run, folder, **inputs):
    session = onnxruntime.InferenceSession(unskew.export(run, out=folder / "a.onnx", client="a"))
    return session.run(["probabilities"], inputs)[0][:, 0]


def pixels(rows):
    return np.stack([Image.open(path) for path in rows["path"]])


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    return lesions(tmp_path_factory.mktemp("views"), views=4).drop(columns=["age", "sex"])


@pytest.fixture(scope="module")
def grouped(tmp_path_factory, views, trunk):
    return solve(views, tmp_path_factory.mktemp("runs") / "run", per="group", **trunk)


def test_a_group_counts_once_and_scores_higher(grouped, views, trunk, tmp_path):
    assert grouped.results["clients"]["a"]["estimate"]["examples"] == 100
    assert headline(grouped) > headline(solve(views, tmp_path / "single", **trunk)) + 0.05
    found = unskew.assess(views, out=tmp_path / "assessment", splits=1, per="group", **trunk)
    assert sum(found.clients["a"]["test_counts"]) in (19, 20, 21)
    scores = unskew.evaluate(grouped, views, client="a")["clients"]["a"]
    assert scores["accuracy"] == grouped.results["clients"]["a"]["accuracy"]


def test_a_group_gets_one_answer_however_it_is_given(grouped, tmp_path):
    rows = lesions(tmp_path / "new", 2, 4, 1)
    found = predicted(grouped, rows[["path", "group"]])
    assert list(found["path"]) == ["L1-0", "L1-1"]
    other = predicted(grouped, rows[::-1].rename(columns={"group": "lesion_id"}))
    np.testing.assert_allclose(other["p_ill"][::-1], found["p_ill"], atol=1e-5)
    np.testing.assert_allclose(
        exported(grouped, tmp_path, input=pixels(rows[:4])), found["p_ill"][:1], atol=1e-4
    )
    for path, group in zip(rows["path"], rows["group"], strict=True):
        (folder := tmp_path / "folders" / group).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(folder / f"view {len([*folder.iterdir()])}.png")
    with pytest.raises(unskew.InputError, match="which of these files belong together"):
        predicted(grouped, tmp_path / "folders")
    by_folder = unskew.predict(
        grouped, tmp_path / "folders", client="a", column={"group": "folder1"}
    )
    np.testing.assert_allclose([row["p_ill"] for row in by_folder], found["p_ill"], atol=1e-5)
    with pytest.raises(unskew.InputError, match="--column group=NAME"):
        predicted(grouped, rows[["path"]])


def test_what_has_no_one_answer_is_refused(views, trunk, tmp_path):
    mixed = views.assign(label=np.resize(["ill", "well"], len(views)))
    with pytest.raises(unskew.InputError, match="of one group but have different labels"):
        solve(mixed, tmp_path / "run", per="group", **trunk)
    with pytest.raises(unskew.InputError, match="needs the groups"):
        solve(views[::4].drop(columns="group"), tmp_path / "run", per="group", **trunk)
    with pytest.raises(unskew.InputError, match="takes a frozen backbone"):
        unskew.train(views, out=tmp_path / "run", per="group", backbone="tiny", image_size=8)


@pytest.mark.parametrize("per", ["example", "group"])
def test_random_labels_score_chance(tmp_path, trunk, per):
    rows = lesions(tmp_path / "data", views=3, shade=0, years=0)
    assert headline(solve(rows, tmp_path / "run", per=per, **trunk)) == pytest.approx(0.5, abs=0.07)


def test_volumes_are_classified_the_same_from_dicom(tmp_path, trunk):
    rng = np.random.default_rng(0)
    for number in range(40):
        label, radius = [("small", 3), ("large", 6)][number % 2]
        save_nifti(ball(rng, radius=radius)[0], tmp_path / f"data/a/{label}/x{number}.nii.gz")
    run = solve(tmp_path / "data", tmp_path / "run", diagnostics=True, **trunk)
    assert headline(run) > 0.95
    values, _ = ball(rng, radius=6)
    save_nifti(values, tmp_path / "new/x.nii", turns="SPR")
    save_series(values, tmp_path / "new/y")
    found = predicted(run, tmp_path / "new")
    assert list(found["label"]) == ["large"] * 2
    assert found["p_small"][0] == found["p_small"][1]
    assert len(exported(run, tmp_path, input=np.zeros((7, 8, 8, 3), np.uint8))) == 1


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return lesions(tmp_path_factory.mktemp("rows"), 600)


@pytest.fixture(scope="module")
def joined(tmp_path_factory, rows, trunk):
    return solve(rows, tmp_path_factory.mktemp("runs") / "run", diagnostics=True, **trunk)


def test_columns_join_the_image(joined, rows, trunk, tmp_path):
    alone = solve(rows, tmp_path / "run", ignore_column=["age", "sex"], **trunk)
    assert headline(joined) > headline(alone) + 0.1
    assert joined.results["auroc"]["shared"] > alone.results["auroc"]["shared"] + 0.1
    scores = unskew.evaluate(joined, rows, client="a")["clients"]["a"]
    assert scores["auroc"] == pytest.approx(joined.results["clients"]["a"]["auroc"])
    some = rows[:9]
    columns = {"age": some["age"].to_numpy("f"), "sex": some["sex"].to_numpy(object)}
    found = exported(joined, tmp_path, input=pixels(some), **columns)
    np.testing.assert_allclose(found, predicted(joined, some)["p_ill"], atol=1e-4)
    with pytest.raises(unskew.InputError, match="also takes the columns age, sex"):
        predicted(joined, list(some["path"]))
    assert unskew.assess(rows, out=tmp_path / "a", splits=1, **trunk).clients["a"]["joined"] > 0.75


def test_columns_also_help_a_regression(rows, trunk, tmp_path):
    values = rows.assign(label=rows["age"] + np.random.default_rng(1).normal(0, 5, len(rows)))
    assert headline(solve(values, tmp_path / "run", task="regression", **trunk)) > 0.6


def test_useless_columns_are_dropped_so_that_bare_images_will_do(tmp_path, trunk):
    rows = lesions(tmp_path / "data", shade=20, years=0)
    run = solve(rows, tmp_path / "run", **trunk)
    alone = solve(rows.drop(columns=["age", "sex"]), tmp_path / "alone", **trunk)
    bare = list(rows["path"][:20])
    np.testing.assert_allclose(
        predicted(run, bare, None)["p_ill"], predicted(alone, bare, None)["p_ill"], atol=1e-4
    )
    assert headline(run) == pytest.approx(headline(alone), abs=0.02)
    session = onnxruntime.InferenceSession(unskew.export(run, out=tmp_path / "shared.onnx"))
    assert [each.name for each in session.get_inputs()] == ["input"]


def test_a_later_file_must_have_the_columns_in_their_units(joined, rows, tmp_path):
    new = lesions(tmp_path / "new", 27, seed=3).query("client == 'a'")
    with pytest.raises(unskew.InputError, match="lacks the columns age"):
        unskew.evaluate(joined, new.drop(columns="age"), client="a")
    with pytest.raises(unskew.InputError, match="as if in other units"):
        predicted(joined, new.assign(age=12 * new["age"]))


def test_a_group_takes_each_columns_first_filled_cell(trunk, tmp_path):
    rows = lesions(tmp_path / "data", views=2)
    run = solve(rows, tmp_path / "run", per="group", **trunk)
    gaps = rows.assign(age=rows["age"].where(rows.index % 2 == 1))
    np.testing.assert_allclose(predicted(run, gaps)["p_ill"], predicted(run, rows)["p_ill"], 1e-5)
    assert predicted(run, rows.assign(age=50))["p_ill"].std() < predicted(run, rows)["p_ill"].std()


def test_a_new_site_joins_a_run_with_columns(joined, tmp_path):
    new = lesions(tmp_path / "new", 120, seed=4).drop(columns="client")
    adapted = unskew.adapt(joined, new, client="n", out=tmp_path / "n")
    assert adapted.results["clients"]["n"]["estimate"]["score"] > 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(age=12 * rows["age"]), "age at c is about .* other units"),
        (lambda rows: rows.rename(columns={"sex": "gender"}), "gender at c may be what"),
    ],
)
def test_sites_too_small_for_quantiles_are_compared_all_the_same(tmp_path, change, message):
    rows = lesions(tmp_path / "images", 54).drop(columns=["path", "group"]).assign(split="train")
    is_odd = rows["client"] == "c"
    with pytest.raises(unskew.InputError, match=message):
        solve(pd.concat([rows[~is_odd], change(rows[is_odd])]), tmp_path / "run")
    run = solve(rows.drop(columns="split"), tmp_path / "run")
    with pytest.raises(unskew.InputError, match="looks like a code for unknown"):
        predicted(run, rows[:2].assign(age=999))


@pytest.mark.parametrize("share", [1, 0.4])
def test_a_column_that_gives_labels_away_is_left_out(joined, rows, trunk, tmp_path, share):
    is_told = (rows["label"] == "ill") & (np.random.default_rng(0).random(len(rows)) < share)
    with pytest.warns(unskew.UnskewWarning, match="'proof' gives labels away"):
        run = solve(
            rows.assign(proof=np.where(is_told, "biopsy", "other")), tmp_path / "run", **trunk
        )
    assert headline(run) == headline(joined)


def test_another_spelling_or_one_odd_cell_barely_moves_it(joined, rows, trunk, tmp_path):
    other = rows.assign(sex=rows["sex"].str.upper()).rename(columns={"age": "Age"}).iloc[:, ::-1]
    other.loc[0, "Age"] = 5000
    run = solve(other, tmp_path / "run", **trunk)
    assert (
        predicted(run, rows[1:])["p_ill"] - predicted(joined, rows[1:])["p_ill"]
    ).abs().mean() < 0.05


@pytest.mark.parametrize("share", [["moments"], ["moments", "statistics"]])
def test_in_a_study_columns_need_consent_and_no_rare_cell_leaves(tmp_path, trunk, share):
    rows = lesions(tmp_path / "images", 450, 2)
    rows["smokes"] = np.where(rows.index % 18 < 2, "yes", "no")
    rows.loc[rows["label"] == "ill", "smokes"] = "no"
    is_lone = rows["group"] == rows.query("label == 'ill' and client == 'a'")["group"].iloc[0]
    rows.loc[is_lone, ["smokes", "sex"]] = "yes", "zebediah"
    rows.assign(split="train").to_csv(tmp_path / "rows.csv", index=False)
    settings = {"preset": "quick", "per": "group", "column": {"feature": "smokes"}, **trunk}
    study = Study(tmp_path, tmp_path / "rows.csv", ["ill", "well"], validation_share=0, **settings)
    while True:
        remaining = [
            study.carry_down(n) or study.site(n, min_count=5, share=share).remaining for n in "abc"
        ]
        [*map(study.carry_up, "abc")]
        if not any([*remaining, study.coordinator().remaining]):
            break
    folder = study.folder / "run"
    assert not any(b"zebediah" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    beside = unskew.load(folder)._stored.spec.beside
    assert bool(beside) == ("statistics" in share)
    if beside:
        totals = load_file(folder / "pooled.safetensors")
        sums, counts = (totals[f"pooled/totals/curved/{name}"] for name in ("sums", "counts"))
        place = [each.name for each in beside].index("smokes=yes")
        assert round(float(sums[0, place] + counts[0] * beside[place].centre)) in (0, 5)
        assert (
            np.mean(
                predicted(study.kits["a"] / "run", rows)["label"] == rows["label"][::2].to_numpy()
            )
            > 0.8
        )
