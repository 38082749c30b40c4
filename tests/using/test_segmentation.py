"""Segmentation from folders to masks, alone and in a study."""

import json
import shutil

import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from deploy.consortium import assert_equal
from deploy.post import Study
from PIL import Image
from scans import ball, save_nifti, save_png, save_series, save_sites, shapes

import unskew
from unskew.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_sites(tmp_path_factory.mktemp("data"), count=45, classes=2)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return save_sites(tmp_path_factory.mktemp("new"), "a", 8, 1, size=(44, 60), classes=2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, data, segmenting):
    settings = segmenting | {"diagnostics": True, "show_images": True}
    return unskew.train(data, out=tmp_path_factory.mktemp("runs") / "run", **settings)


def dice(said, held):
    return np.mean(
        [
            2 * ((said == k) & (held == k)).sum() / ((said == k).sum() + (held == k).sum())
            for k in (1, 2)
        ]
    )


def test_masks_are_written_at_each_images_size_and_score_as_evaluate_says(run, new, tmp_path):
    assert (run.results["task"], run.classes) == ("segmentation", ("1", "2"))
    assert run.results["dice"]["own"] > 0.8
    rows = list(unskew.predict(run, new, client="a", out=tmp_path))
    said = [np.asarray(Image.open(row["mask"])) for row in rows]
    held = [np.asarray(Image.open(new / f"a/masks/x{k}.png")) for k in range(8)]
    assert [row["pixels_2"] for row in rows] == [(mask == 2).sum() for mask in said]
    np.testing.assert_array_equal(run.predict(new / "a/images", "a"), said)
    scores = unskew.evaluate(run, new, client="a")["clients"]["a"]
    assert scores["dice"] == pytest.approx(np.mean([*map(dice, said, held)]))
    assert scores["dice"] > 0.75
    assert scores["structures"]["2"]["hd95"]["patients"] == 8


def test_nothing_is_written_over(run, new, tmp_path):
    unskew.predict(run, new, out=tmp_path)
    with pytest.raises(unskew.InputError, match="already exists"):
        unskew.predict(run, new, out=tmp_path)
    with pytest.raises(unskew.InputError, match="would replace their own images"):
        unskew.predict(run, new, out=new / "a/images", overwrite=True)


def test_what_was_trained_on_is_not_scored(run, data):
    scores, known = (
        unskew.evaluate(run, data, client="a")["clients"]["a"],
        run.results["clients"]["a"],
    )
    assert scores["examples"] == known["test"]
    assert scores["dice"] == pytest.approx(known["dice"], abs=0.01)


def test_the_report_has_intervals_and_overlays(run):
    page, numbers = (run.path / "report.html").read_text(), unskew.report(run).numbers
    assert "Typical and worst cases" in page
    shown = [each["structures"]["1"] for each in numbers["answers"].values()]
    assert shown
    for found in (each[metric] for each in shown for metric in ("dice", "hd95")):
        assert found["interval"][0] <= found["value"] <= found["interval"][1]


def test_the_export_draws_the_same_mask(run, tmp_path):
    image, _ = shapes(np.random.default_rng(5), (56, 56), 2)
    save_png(image, tmp_path / "x")
    session = onnxruntime.InferenceSession(unskew.export(run, out=tmp_path / "a.onnx", client="a"))
    (mask,) = session.run(["mask"], {"input": image[None]})
    assert np.mean(mask == run.predict(tmp_path / "x.png", "a")) > 0.999


def test_random_masks_score_as_the_usual_mask_does(tmp_path, segmenting):
    rng = np.random.default_rng(1)
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for patient in range(50):
        (image, _), (_, mask) = shapes(rng), shapes(rng)
        for view in range(3):
            name = f"patient{patient}_{view}"
            save_png(
                image + rng.integers(5, size=image.shape, dtype=np.uint8),
                tmp_path / "data/images" / name,
            )
            save_png(mask, tmp_path / "data/masks" / name)
    run = unskew.train(tmp_path / "data", out=tmp_path / "run", **segmenting)
    found = run.results["clients"]["data"]["estimate"]
    assert found["examples"] == 3 * found["groups"]
    assert found["interval"][0] < found["constant"]
    assert found["score"] < 0.3
    assert "Typical and worst" not in unskew.report(run).path.read_text()


def test_one_odd_mask_barely_moves_the_others(run, data, new, tmp_path, segmenting):
    shutil.copytree(data, tmp_path / "data")
    splits = pd.read_csv(run.path / "clients/a/splits.csv").query("split == 'train'")
    save_png(
        np.full((40, 48), 2, np.uint8),
        tmp_path / "data" / splits["path"].iloc[0].replace("images", "masks"),
    )
    other = unskew.train(tmp_path / "data", out=tmp_path / "run", **segmenting)
    assert np.mean([*map(dice, other.predict(new, "a"), run.predict(new, "a"))]) > 0.93


def test_empty_masks_count(run, tmp_path):
    save_sites(tmp_path, "a", 2, 7, lambda mask, path: save_png(0 * mask, path))
    blank = np.random.default_rng(0).normal([90, 110, 90], 12, (40, 48, 3)).astype(np.uint8)
    save_png(blank, tmp_path / "a/images/x1")
    scores = unskew.evaluate(run, tmp_path, client="a")["mean"]
    assert (scores["dice"], scores["hd95"]) == (0.5, None)


def test_a_site_that_outlines_otherwise_gets_a_branch_of_its_own(tmp_path, segmenting):
    from scipy.ndimage import binary_dilation

    ways = dict.fromkeys("ab", save_png)
    ways["c"] = lambda mask, path: save_png(binary_dilation(mask, iterations=3), path)
    source = save_sites(tmp_path / "data", "abc", 50, save=ways)
    settings = segmenting | {"validation_share": 0.3, "lr": 0.02}
    scores = unskew.train(source, out=tmp_path / "run", **settings).results["clients"]["c"]
    assert scores["dice"] > scores["shared"]["dice"] + 0.1


def test_a_site_that_swaps_two_values_is_named(tmp_path, segmenting):
    ways = dict.fromkeys("abc", save_png) | {"d": lambda m, p: save_png(np.uint8([0, 2, 1])[m], p)}
    source = save_sites(tmp_path / "data", "abcd", 10, save=ways, classes=2)
    with pytest.raises(unskew.InputError, match="The masks of d seem to swap the values 1 and 2"):
        unskew.train(source, out=tmp_path / "run", **segmenting)


def test_named_classes_are_written_with_their_own_values(tmp_path, segmenting):
    source = save_sites(tmp_path / "data", "a", 20, save=lambda m, p: save_png(3 * m, p), classes=2)
    names = {"3": "disc", "6": "block"}
    run = unskew.train(source, out=tmp_path / "run", class_map=names, **segmenting)
    (row,) = unskew.predict(run, source / "a/images/x0.png", client="a", out=tmp_path / "out")
    said = np.asarray(Image.open(row["mask"]))
    assert (row["pixels_disc"], row["pixels_block"]) == ((said == 3).sum(), (said == 6).sum())
    assert row["pixels_disc"] > 30


@pytest.mark.parametrize("method", [m for m in METHODS if METHODS[m].can_do("segmentation")])
def test_each_method_that_says_so_segments(data, tmp_path, segmenting, method):
    settings = segmenting | {
        "method": method,
        "local_steps": 1,
        "examples_per_client": 5,
        "test_share": 0.05,
    }
    run = unskew.train(data, out=tmp_path / "run", **settings)
    assert run.predict(data / "a/images/x0.png", "a")[0].shape == (40, 48)


def test_assess_and_adapt(run, data, new, tmp_path, segmenting):
    found = unskew.assess(data, out=tmp_path / "assessment", splits=1, **segmenting).clients["a"]
    assert min(found["alone"], found["joined"]) > 0.75
    assert found["interval"][0] < found["joined"] - found["alone"] < found["interval"][1]
    assert "Dice" in unskew.report(tmp_path / "assessment").path.read_text()
    joined = unskew.adapt(run, new / "a", client="n", out=tmp_path / "n", rounds=2)
    assert unskew.evaluate(joined, data / "b", client="n")["mean"]["dice"] > 0.75


def test_a_study_agrees_on_the_side_and_sends_only_the_decoder(tmp_path, segmenting):
    save_sites(tmp_path / "sites", "ab", 12, size=(30, 30))
    save_sites(tmp_path / "sites", "c", 12, 1, size=(50, 50))
    settings = segmenting | {"task": "segmentation", "local_steps": 2, "secure_sum": False}
    del settings["image_size"]
    study = Study(tmp_path, tmp_path / "sites", **settings).run()
    assert unskew.load(study.kits["a"] / "run").input_shape == (3, 168, 168)
    assert_equal(study.weights(), study.simulated())
    sent = [json.loads(line) for line in (study.kits["a"] / "sent.jsonl").read_text().splitlines()]
    assert {name.split(".")[0] for each in sent for name in each["tensors"]} == {
        "extractor",
        "head",
    }
    masked = Study(tmp_path / "masked", tmp_path / "sites", **settings | {"secure_sum": "auto"})
    scores = unskew.load(masked.run(min_count=5).folder / "run").results["clients"]
    assert [each["dice"] for each in scores.values()] == [None] * 3  # each is of too few patients


def test_volumes_get_masks_in_their_own_geometry(tmp_path, segmenting):
    rng = np.random.default_rng(0)
    for number in range(12):
        values, mask = ball(rng, (20, 24, 70 if number % 2 else 12))
        save_nifti(values * (1 + number), tmp_path / f"data/a/images/x{number}.nii.gz")
        save_nifti(mask, tmp_path / f"data/a/masks/x{number}.nii.gz")
    run = unskew.train(tmp_path / "data", out=tmp_path / "run", **segmenting | {"rounds": 4})
    scores = unskew.evaluate(run, tmp_path / "data", client="a")["mean"]
    assert scores["dice"] == pytest.approx(run.results["dice"]["own"], abs=0.01)
    assert scores["dice"] > 0.8
    values, mask = ball(rng)
    turned = save_nifti(values, tmp_path / "new/turned.nii", turns="PIL")
    save_series(values, tmp_path / "new/series")
    first, second = (
        nibabel.load(row["mask"])
        for row in unskew.predict(run, tmp_path / "new", out=tmp_path / "out")
    )
    np.testing.assert_array_equal(first.affine, nibabel.load(turned).affine)
    first, second = (nibabel.as_closest_canonical(each).get_fdata() for each in (first, second))
    np.testing.assert_array_equal(first, second)
    assert 2 * (first * mask).sum() / (first.sum() + mask.sum()) > 0.8
