"""Run folders of each format. Never regenerate them: later releases must open them."""

import shutil
from pathlib import Path

import pytest
import torch
from toy import assert_same, stored_weights, vectors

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
