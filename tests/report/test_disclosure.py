"""What lies outside clients/ holds no site's records."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toy import train, vectors

import unskew
from unskew.reporting.disclosure import class_shares, pooled_confusion
from unskew.reporting.pages import read_page

FORMAT_1 = Path(__file__).parents[1] / "runs/format-1/finished"


def lists_in(value):
    if isinstance(value, list):
        yield value
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from lists_in(inner)


def scored(patients=None, **matrices):
    clients = {name: {"test": sum(n for *_, n in cells)} for name, cells in matrices.items()}
    return SimpleNamespace(
        results={"clients": clients},
        confusions=lambda: matrices,
        tested_patients=lambda: patients or {},
    )


@pytest.mark.parametrize("sizes", [(200, 70), (200, 170, 70)])
def test_a_folder_without_clients_holds_no_matrix_and_no_class_counts(tmp_path, monkeypatch, sizes):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    run = train(tmp_path, vectors(sizes), method="fedavg", diagnostics=True, hold_out="b")
    own, unseen = run.results["clients"]["a"], run.results["held_out"]["b"]
    assert np.trace(own["confusion"]) / own["test"] == pytest.approx(own["accuracy"])
    assert np.sum(unseen["confusion"]) == sizes[1]
    counts = json.loads((tmp_path / "clients/a/class-counts.json").read_text())
    assert sum(counts) == own["train"]

    shutil.rmtree(tmp_path / "clients")
    public = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    for secret in (counts, *own["confusion"], *unseen["confusion"]):
        assert secret not in list(lists_in(public))
    confusion = public["report.json"]["methods"]["fedavg"]["confusion"]
    assert (confusion is None) == (len(sizes) == 2)
    assert unskew.load(tmp_path).results["clients"]["a"] == own | {"confusion": None}
    assert unskew.report(tmp_path).numbers["data"]["class_shares"] == {}


def test_pooled_confusion_shows_shares_of_large_cells_alone():
    run = scored(a=[(0, 0, 10), (0, 1, 2), (1, 1, 4)], b=[(0, 0, 5), (0, 1, 3), (1, 0, 1)])
    cells = [{"true": 0, "predicted": 0, "share": 0.75}, {"true": 0, "predicted": 1, "share": 0.25}]
    # Three seeds on the same four examples are still four examples.
    assert pooled_confusion([run] * 3) == {"cells": cells}
    assert pooled_confusion([scored({0: 4}, a=[(0, 0, 30)], b=[(0, 0, 30)])]) is None
    nearly = scored(a=[(0, 0, 500), (0, 1, 1)], b=[(0, 0, 500)])
    assert pooled_confusion([nearly])["cells"][0]["share"] == 0.99
    assert pooled_confusion([scored(a=[(0, 0, 50)], b=[])]) is None


def test_class_shares_do_not_tell_a_small_class_from_an_absent_one():
    assert class_shares([62, 33, 4]) == class_shares([60, 30, 0]) == [0.67, 0.33, 0]
    assert class_shares([4, 1]) == [0, 0]


def test_a_format_1_folder_opens_whole_and_gets_todays_report(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())
    assert unskew.load(folder).results == stored | {"left_out": {}, "rare_test_classes": ["b"]}
    data = {"attribute": None, "skew": {}, "class_counts": {"a": [21, 12, 3]}}
    (folder / "diagnostics.json").write_text(json.dumps({"format": 1, "data": data}))
    numbers = read_page(folder)[0]
    assert numbers["data"] == {
        "attribute": None,
        "skew": {},
        "class_shares": {"a": [0.67, 0.33, 0]},
    }
    assert numbers["methods"]["dfl-alternating"]["confusion"]["cells"][0]["share"] == 0.83


def test_files_grow_with_the_examples_and_not_with_the_classes_squared(tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    rng = np.random.default_rng(0)
    source = {name: (rng.random((1000, 2), np.float32), np.arange(1000) % 500) for name in "ab"}
    run = train(tmp_path, source, method="fedavg", rounds=1, local_steps=1, width=0.05)
    unskew.report(tmp_path)
    assert np.shape(run.results["clients"]["a"]["confusion"]) == (500, 500)
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("*.json")}
    answers = [sizes.pop(tmp_path / "clients" / name / "answers.json") for name in "ab"]
    assert sum(sizes.values()) < 100_000 and max(answers) < 800 * 500
