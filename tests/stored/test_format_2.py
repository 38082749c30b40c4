"""Runs and private studies that 29b8c2b made, with what its `predict` said.

Never regenerate them: they stand for the folders that users have. Their data is made up, and the
studies' keys were made for this test and protect nothing.
"""

import json
import shutil
from pathlib import Path

import pytest

import unskew
from unskew import deploy

STORED = Path(__file__).parent / "format-2"
RECORDED = json.loads((STORED / "predictions.json").read_text())
SITES = ("leeds", "porto")


@pytest.fixture
def copy(tmp_path, monkeypatch):
    root = shutil.copytree(STORED, tmp_path / "stored")
    for key in root.rglob("*.key"):
        key.chmod(0o600)
    monkeypatch.chdir(root)
    return root


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
@pytest.mark.parametrize("call", RECORDED, ids=lambda call: f"{call['run']} {call['options']}")
def test_a_finished_run_predicts_as_recorded(monkeypatch, call):
    monkeypatch.chdir(STORED)
    rows = list(unskew.predict(call["run"], call["inputs"], device="cpu", **call["options"]))
    assert len(rows) == len(call["rows"])
    for row, recorded in zip(rows, call["rows"], strict=True):
        assert row == pytest.approx(recorded, abs=1e-3)


@pytest.mark.parametrize("run", sorted({call["run"] for call in RECORDED}))
def test_a_finished_run_gets_a_report(copy, run):
    method = unskew.load(run).results["method"]
    assert list(unskew.report(run).numbers["methods"]) == [method]
    assert method in (copy / run / "report.html").read_text()


def ledgers(study):
    files = Path(study, "ledgers").rglob("*")
    return {file: file.read_bytes() for file in files if file.suffix in (".json", ".safetensors")}


def finish(study, **options):
    for _ in range(5):
        for site in SITES:
            deploy.take_part(
                f"{study}/coordinator/kits/{site}",
                f"inputs/{site}.csv",
                share=["moments", "statistics"],
                mailbox=f"{study}/again",
                ledger=f"{study}/ledgers/{site}",
                out=f"{study}/{site}",
                device="cpu",
                **options,
            )
        done = deploy.coordinate(
            f"{study}/coordinator", out=f"{study}/run", mailbox=f"{study}/again", **options
        )
        if not done.remaining:
            return done.runs[0]
    raise AssertionError(done.remaining)


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_a_private_study_that_is_run_again_spends_nothing_again(copy):
    before = ledgers("private-study")
    run = finish("private-study")
    assert ledgers("private-study") == before
    assert run.results["privacy"]["epsilon"] == 8
