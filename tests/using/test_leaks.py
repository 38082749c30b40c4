"""Nothing that was trained on is scored as test or unseen."""

import shutil
from pathlib import Path

import pytest
import toy
from using.sites import read_csv, train, vectors

import unskew
from unskew import InputError, UnskewWarning

QUICK = {"method": "fedavg", "rounds": 1, "local_steps": 1, "width": 0.1}
pytestmark = pytest.mark.filterwarnings("ignore:split_seed differs")


def rows(run, client, *splits):
    listed = read_csv((Path(run) / f"clients/{client}/splits.csv").read_text())
    return {row["path"].partition("[")[2] for row in listed if row["split"] in splits}


def test_a_chain_of_init_knows_a_renamed_site_after_its_first_run_is_gone(tmp_path):
    a, b = vectors(80, 0), vectors(80, 1)
    first = train({"a": a}, tmp_path / "1", **QUICK)
    second = train({"b": b}, tmp_path / "2", init=first, **QUICK)
    learnt = rows(first, "a", "train", "validation")
    shutil.rmtree(first)
    with pytest.raises(InputError, match="'a' cannot count as unseen"):
        train({"a": a, "b": b}, tmp_path / "3", init=second, hold_out="a", **QUICK)
    with pytest.warns(UnskewWarning, match=f"leaves out {len(learnt)} of the 80 examples of c"):
        third = train({"c": a, "b": b}, tmp_path / "3", init=second, hold_out="c", **QUICK)
    assert third.results["held_out"]["c"]["examples"] == 80 - len(learnt)

    def interrupt(_):
        raise KeyboardInterrupt

    with (
        pytest.warns(UnskewWarning, match="test scores leave out"),
        pytest.raises(KeyboardInterrupt),
    ):
        train({"c": a}, tmp_path / "4", init=third, callback=interrupt, **QUICK)
    for run in (second, third):
        shutil.rmtree(run)
    tested = rows(unskew.resume(tmp_path / "4", {"c": a}), "c", "test")
    assert tested
    assert not tested & learnt


def test_a_copy_without_records_cannot_be_checked(tmp_path):
    first = train({"a": vectors(40, 0)}, tmp_path / "1", **QUICK)
    shutil.rmtree(first.path / "clients")
    for number in "23":
        with pytest.warns(UnskewWarning, match="cannot be checked"):
            first = train({"b": vectors(40, 1)}, tmp_path / number, init=first, **QUICK)


@pytest.mark.filterwarnings("ignore:.*constant answer", "error:.*(checked|leaves out)")
def test_a_run_of_format_1_is_checked_through_its_splits(tmp_path):
    stored = Path(toy.__file__).parent / "runs/format-1/finished"
    again = train(toy.vectors(), tmp_path / "again", init=stored, rounds=1)

    with pytest.warns(UnskewWarning, match="leaves out 45 of the 60"):
        source = {"c": toy.vectors()["a"], "d": toy.vectors(seed=1)["a"]}
        train(source, tmp_path / "moved", init=again, hold_out="c", rounds=1)


def test_resume_writes_a_report_that_is_missing(tmp_path, monkeypatch):
    source = {"a": vectors(40, 0)}
    with monkeypatch.context() as patch:
        patch.setattr("unskew.workflows.train.leave_report", lambda _: None)
        train(source, tmp_path, diagnostics=True, **QUICK)
    with pytest.raises(InputError, match=r"without its report\. Write that with `unskew resume"):
        train(source, tmp_path, diagnostics=True, **QUICK)
    assert (unskew.resume(tmp_path).path / "report.html").exists()
