"""Differential privacy at real sites: what leaves, and what it costs."""

import json

import pytest
import torch
from deploy.post import Study, quiet
from patients import table
from toy import vectors

import unskew
from unskew.runs.ledger import Ledger

pytestmark = quiet
PRIVATE = {"data": vectors((700, 800, 900)), "classes": list("012"), "epsilon": 3}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg-ft"])
def test_no_score_and_no_count_leaves(tmp_path, method):
    study = Study(tmp_path, **PRIVATE, method=method, rounds=2, secure_sum=True).run()
    lines = (study.kits["a"] / "sent.jsonl").read_text().splitlines()
    bodies = [json.loads(line)["body"] for line in lines]
    assert {body.get("examples") for body in bodies} == {None, 1}
    for values in (body.get("values", {}) for body in bodies):
        test = values.pop("test", {})
        assert not any(map(any, test.pop("confusion", []))) and not any(test.values())
        assert values in ({}, {"steps": 0}, {"losses": {}, "steps": 10})
    at_home, at_site = (
        unskew.load(each / "run").results for each in (study.folder, study.kits["a"])
    )
    assert (
        at_home["privacy"] == at_site["privacy"] == {"epsilon": 3, "delta": 1e-5, "unit": "example"}
    )
    assert at_home["accuracy"]["own"] is None and at_site["accuracy"]["own"] > 0.75
    assert (study.folder / "run/report.html").exists()


def test_a_repeated_study_spends_nothing_and_the_ceiling_holds(tmp_path):
    def study(name, **changes):
        made = Study(tmp_path / name, **PRIVATE | changes, preset="quick", secure_sum=False)
        made.root = tmp_path  # where the ledgers are
        return made

    first = study("first")
    first.site("a", max_epsilon=1, dry_run=True)
    ledger = Ledger(tmp_path / "ledger-a")
    assert ledger.spent() == 0 and ledger.read()["ceiling"] is None
    first.site("a", max_epsilon=5)
    shared = [each.run().weights()["shared"] for each in (first, study("again"))]
    torch.testing.assert_close(*shared, rtol=0, atol=0)
    assert (ledger.spent(), ledger.spent("delta")) == (3, 1e-5)
    for name, changes, asks in [
        ("more", {"seed": 1}, "asks for 3"),
        ("plain", {"epsilon": None}, "has no"),
    ]:
        with pytest.raises(unskew.InputError, match=f"3 of its ceiling of 5, and the study {asks}"):
            study(name, **changes).site("a")
    study("less", epsilon=2).site("a")
    assert ledger.spent() == 5


def test_a_table_is_scaled_from_noisy_sums(tmp_path):
    frame = table(count=900)
    frame.loc[:9, "pain"] = "after the crash"
    frame.to_csv(tmp_path / "t.csv", index=False)
    study = Study(tmp_path, tmp_path / "t.csv", ["ill", "well"], preset="quick", epsilon=3)
    study.run()
    sent = (study.kits["a"] / "sent.jsonl").read_text()
    assert "severe" in sent and "crash" not in sent
    assert unskew.load(study.kits["a"] / "run").results["auroc"]["shared"] > 0.8


def test_the_classes_must_be_declared(tmp_path):
    with pytest.raises(unskew.InputError, match="name each with --class"):
        Study(tmp_path, preset="quick", epsilon=3)


@pytest.mark.filterwarnings("ignore:.*is refused")
@pytest.mark.parametrize("settings", [{"preset": "quick"}, {"method": "fedavg", "rounds": 8}])
def test_shared_noise_is_drawn_and_paid_for_anew_in_each_run(tmp_path, settings):
    study = Study(tmp_path, **PRIVATE, trusted_sites=2, **settings).run()
    first, ledger = study.weights()["shared"]["head.weight"], Ledger(tmp_path / "ledger-a")
    assert unskew.load(study.kits["a"] / "run").results["accuracy"]["shared"] > 0.7
    assert ledger.spent() == 3
    if "preset" in settings:
        study.coordinator(overwrite=True)
        assert not torch.equal(study.run(overwrite=True).weights()["shared"]["head.weight"], first)
        assert ledger.spent() == 6


@pytest.mark.parametrize("changes", [{"secure_sum": False}, {"names": "ab"}], ids=str)
def test_noise_is_shared_only_under_masks(tmp_path, changes):
    study = Study(tmp_path, **PRIVATE, trusted_sites=2, **changes)
    for command in (lambda: study.site("a"), study.coordinator):
        with pytest.raises(unskew.InputError, match="only in a secure sum"):
            command()
