"""Run folders of each format. Never regenerate them: later releases must open them."""

import shutil
from pathlib import Path

import pytest
import torch
from toy import QUICK, assert_same, stored_weights, vectors

import unskew

HERE = Path(__file__).parent
# Client a's accuracy, and the logits of its own and of the shared model for a row of ones.
SCORES = {
    "format-1": (0.6, [-0.3791, 0.4933, -0.3703], [-0.1030, 0.4740, -0.1334]),
    "format-2": (0.8, [-0.3914, 0.5250, -0.4001], [-0.1018, 0.4705, -0.1330]),
}


@pytest.mark.parametrize("stored", SCORES)
def test_a_finished_run_opens_and_predicts_as_it_did(stored):
    accuracy, own, shared = SCORES[stored]
    run, x = unskew.load(HERE / stored / "finished"), torch.ones(1, 6)
    assert (run.clients, run.results["clients"]["a"]["accuracy"]) == (("a", "b"), accuracy)
    assert run.model("a")(x)[0].tolist() == pytest.approx(own, abs=1e-4)
    assert run.model()(x)[0].tolist() == pytest.approx(shared, abs=1e-4)


@pytest.mark.filterwarnings("ignore:The code of the method")
@pytest.mark.parametrize("stored", SCORES)
def test_an_unfinished_run_resumes_to_the_same_end(tmp_path, stored):
    run = unskew.resume(shutil.copytree(HERE / stored / "unfinished", tmp_path / "run"), vectors())
    assert_same(stored_weights(run.path), stored_weights(HERE / stored / "finished"), 1e-4)


@pytest.mark.parametrize("stored", SCORES)
def test_opening_changes_nothing_on_disk(tmp_path, stored):
    def content():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    folder = shutil.copytree(HERE / stored / "finished", tmp_path / "run")
    before = content()
    assert len(unskew.load(folder).predict(vectors()["a"][0], "a")) == 60
    assert content() == before


@pytest.mark.filterwarnings("ignore:Only dfl-alternating has the options")
@pytest.mark.parametrize("stored", SCORES)
def test_an_old_runs_settings_start_a_new_run_under_its_true_name(tmp_path, stored):
    run = unskew.train(vectors(), out=tmp_path, config=HERE / stored / "finished/config.toml")
    assert (run.results["format"], run.results["method"]) == (3, "dfl-alternating")
    assert "edition" not in (tmp_path / "config.toml").read_text()


def test_options_of_the_alternating_method_are_never_filed_under_dfl(tmp_path):
    settings = QUICK | {"config": {"methods": {"dfl": {"peers": 1}}}}
    with pytest.warns(unskew.UnskewWarning, match="Only dfl-alternating has the options"):
        run = unskew.train(vectors(), out=tmp_path / "run", method="dfl", **settings)
        with pytest.raises(unskew.InputError, match="options of dfl belong to dfl-alternating"):
            unskew.compare(vectors(), out=tmp_path / "compared", methods=["dfl"], **settings)
    assert run.results["method"] == "dfl-alternating"
