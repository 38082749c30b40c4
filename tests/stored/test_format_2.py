"""Runs and private studies that 29b8c2b made, with what its `predict` said.

Never regenerate them: they stand for the folders that users have. Their data is made up, and the
studies' keys were made for this test and protect nothing.
"""

import json
import shutil
from pathlib import Path

import pytest
from toy import images

import unskew
from unskew import deploy
from unskew.methods import METHODS
from unskew.runs.folder import RunFolder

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
    results = unskew.load(run).results
    (copy / run / "report.html").unlink(missing_ok=True)
    report = unskew.report(run)
    assert list(report.numbers["methods"]) == [results["method"]]
    page = report.path.read_text()
    if results["balanced_accuracy"]["own"] is None:  # private sites send no scores
        assert report.numbers["methods"][results["method"]]["scores"]["own"] is None
    else:
        assert results["method"] in page


def ledgers(study):
    files = Path(study, "ledgers").rglob("*")
    return {file: file.read_bytes() for file in files if file.suffix in (".json", ".safetensors")}


def finish(study, is_new):
    """A new run gets new folders. Otherwise the members go on in their own."""
    mailbox = f"{study}/again" if is_new else f"{study}/mailbox"
    for _ in range(5):
        sites = [
            deploy.take_part(
                f"{study}/coordinator/kits/{site}",
                f"inputs/{site}.csv",
                share=["moments", "statistics"],
                mailbox=mailbox,
                ledger=f"{study}/ledgers/{site}",
                out=f"{study}/{site}" if is_new else None,
                device="cpu",
            )
            for site in SITES
        ]
        out = f"{study}/run" if is_new else None
        done = deploy.coordinate(f"{study}/coordinator", out=out, mailbox=mailbox)
        if not any(member.remaining for member in [*sites, done]):
            return done.runs[0]
    raise AssertionError(done.remaining)


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_a_private_study_that_is_run_again_spends_nothing_again(copy):
    before = ledgers("private-study")
    run = finish("private-study", is_new=True)
    assert ledgers("private-study") == before
    assert run.results["privacy"]["epsilon"] == 8


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
@pytest.mark.parametrize(("version", "coordinator_first"), [("0.1.0", False), ("99.0", True)])
def test_a_private_study_goes_on_after_an_upgrade_and_spends_nothing_again(
    copy, monkeypatch, version, coordinator_first
):
    monkeypatch.setattr("unskew.deploy.study.settings.version", lambda _: version)
    monkeypatch.setattr(METHODS["dfl-linear"], "is_upgraded", True, raising=False)  # a new hash
    study = "private-study-unfinished"
    before = ledgers(study)
    if coordinator_first:
        deploy.coordinate(f"{study}/coordinator", mailbox=f"{study}/mailbox")
    run = finish(study, is_new=False)
    assert ledgers(study) == before
    assert (run.clients, run.results["privacy"]["epsilon"]) == (SITES, 8)
    for site in SITES:
        own = f"{study}/coordinator/kits/{site}/run"
        rows = unskew.predict(own, f"inputs/{site}.csv", client=site, device="cpu")
        assert {row["label"] for row in rows} == {"ill", "well"}


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
def test_tuning_under_the_closed_form_goes_on_and_takes_a_new_site(copy):
    run = unskew.resume("tuned-closed-form-unfinished", images((60, 60)))
    finished = unskew.load("tuned-closed-form")
    assert run.results["accuracy"]["own"] >= finished.results["accuracy"]["own"] > 0.8
    x, y = images((10, 10, 60))["c"]
    for name in ("tuned-closed-form", "frozen-dfl"):
        joined = unskew.adapt(name, (x[:30], y[:30]), client="c", out=f"{name}-c")
        assert (joined.predict(x[30:], "c") == y[30:]).mean() > 0.8


@pytest.mark.parametrize("name", ["images-trained", "frozen-dfl"])
def test_dfl_keeps_its_plain_averaging(copy, name):
    assert RunFolder(name).read_config()["methods"]["dfl"]["server_momentum"] == 0
