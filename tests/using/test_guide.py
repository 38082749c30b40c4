"""Runs docs/tutorial.md from top to bottom."""

import re
import shlex
from pathlib import Path

import pytest
from docs.pages import DOCS, FENCE
from PIL import Image
from using.sites import images, read_csv, stdout, write_site

import unskew
from unskew.config.presets import PRESETS

GUIDE = DOCS / "tutorial.md"


def test_the_guide_runs(tmp_path, monkeypatch, timm_weights):
    monkeypatch.chdir(tmp_path)
    folders = ["sites/leeds", "sites/porto", "sites/turin", "later/leeds", "oslo"]
    for seed, folder in enumerate(folders):
        write_site(Path(folder), *images(16, 100 + seed, brightness=20 * seed))
    Path("inbox").mkdir()
    for number, pixels in enumerate(images(8, 99)[0], start=201):
        Image.fromarray(pixels).save(f"inbox/{number:04}.png")

    def brief(source, train=unskew.train, **given):
        rounds = {"rounds": 1} if given.keys() & {"method", "init"} else {}
        return train(source, **given, **rounds, workers=1, threads=1, diagnostics=False)

    offline = {"backbone": "test_resnet", "weights": str(timm_weights), "image_size": 32}
    monkeypatch.setitem(PRESETS, "quick", PRESETS["quick"] | offline)
    monkeypatch.setitem(vars(unskew), "train", brief)
    commands, variables = set(), {}
    for language, block in FENCE.findall(GUIDE.read_text("utf-8")):
        if language == "python":
            exec(block, variables)
            continue
        for line in re.findall(r"^unskew (.*)", block, re.M):
            words, _, target = line.partition(" > ")
            printed = stdout(*shlex.split(words))
            commands.add(words.split()[0])
            if target:
                Path(target).write_text(printed)

    assert commands == {
        *["inspect", "train", "assess", "predict", "evaluate", "adapt", "forget", "export"]
    }
    rows = read_csv(Path("labels.csv").read_text())
    assert variables["label"] == rows[0]["label"]
    assert variables["probabilities"][0, 0] == pytest.approx(float(rows[0]["p_benign"]), abs=1e-4)
    assert variables["labels"].tolist() == [row["label"] for row in rows]
