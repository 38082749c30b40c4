"""Folders that the first release wrote. Never regenerate them: later releases must open them."""

import shutil
from pathlib import Path

import pytest
import torch
from toy import assert_same, stored_weights, vectors

import unskew

STORED = Path(__file__).parent / "format-1"


def test_a_finished_run_opens_and_predicts_as_it_did():
    run, x = unskew.load(STORED / "finished"), torch.ones(1, 6)
    assert (run.clients, run.results["clients"]["a"]["accuracy"]) == (("a", "b"), 0.6)
    assert run.model("a")(x)[0].tolist() == pytest.approx([-0.3791, 0.4933, -0.3703], abs=1e-4)
    assert run.model()(x)[0].tolist() == pytest.approx([-0.1030, 0.4740, -0.1334], abs=1e-4)


@pytest.mark.filterwarnings("ignore:The code of the method")
def test_an_unfinished_run_resumes_to_the_same_end(tmp_path):
    run = unskew.resume(shutil.copytree(STORED / "unfinished", tmp_path / "run"), vectors())
    assert_same(stored_weights(run.path), stored_weights(STORED / "finished"), 1e-4)
