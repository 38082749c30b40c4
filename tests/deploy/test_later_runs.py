"""A study takes in new data and members, and no two of its totals differ by a few patients."""

import shutil

import numpy as np
import pytest
from deploy.post import Study, quiet
from hypothesis import given
from hypothesis import strategies as st
from patients import table
from safetensors.torch import load_file

import unskew
from unskew import deploy
from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.deploy.site.history import History
from unskew.deploy.site.offer import Offer
from unskew.privacy.floor import Floor

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]
SIZE = 40


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("unskew.deploy.launch.leave_report", lambda _: None)


def save(root, name, count):
    """Each patient has a column of their own, so a total shows just who is in it."""
    rows = "abcd".index(name) * SIZE + np.arange(count)
    x, y = (
        np.random.default_rng(0).uniform(0, 1e-4, (4 * SIZE, 4 * SIZE)) + np.eye(4 * SIZE),
        rows % 2,
    )
    (root / "data").mkdir(exist_ok=True)
    np.savez(root / f"data/{name}.npz", x=x[rows].astype("f"), y=y, split=["train"] * count)


def members_of(study):
    sums = load_file(study.folder / "run/pooled.safetensors")["pooled/totals/sums"]
    return (sums.sum(0) > 0.5).numpy().reshape(4, SIZE)


def again(study):
    """One command for each member, repeated as files come."""
    study.coordinator(overwrite=True)
    study.trip(min_count=5, overwrite=True)
    assert unskew.load(study.kits["a"] / "run").results  # the old model still answers
    study.trip(min_count=5, overwrite=True)
    return study.run(min_count=5)


def test_new_data_a_late_site_and_one_that_withdraws(tmp_path):
    for name in "abcd":
        save(tmp_path, name, SIZE - (name == "a"))
    study = Study(tmp_path, tmp_path / "data", validation_share=0).run(min_count=5)
    totals = [members_of(study)]
    assert totals[0].sum(1).tolist() == [39, 40, 40, 0]

    save(tmp_path, "a", SIZE)
    totals.append(members_of(again(study)))
    study.kits["d"] = shutil.move(deploy.add(study.folder, "d"), tmp_path / "d")
    study.names.append("d"), study.commands.update(d=0), study.share_keys()
    totals.append(members_of(again(study)))
    deploy.revoke(study.folder, "b"), study.names.remove("b"), study.share_keys()
    totals.append(members_of(again(study)))

    assert unskew.load(study.folder / "run").clients == ("a", "c", "d")
    assert totals[2][3].all() and not totals[3][1].any()
    for later, total in enumerate(totals):
        for earlier in totals[:later]:
            changed = (total != earlier).reshape(4, -1, 2).sum(1)  # by site and class
            assert changed[(total | earlier).any(1)].min() >= 5


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(14, 70)), min_size=2, max_size=4))
def test_any_two_runs_differ_in_each_class_by_no_patient_or_by_many(tmp_path_factory, spans):
    history, sent = History(tmp_path_factory.mktemp("history"), ("a",)), []
    frame = table(count=140, sites="a").assign(group=lambda t: t.index // 2, split="train")
    frame = frame.assign(age=frame.group + 0.0, label=np.where(frame.group % 4, "well", "ill"))
    for run, (first, last) in enumerate(spans):
        whole = Offer(load_federation(frame[2 * first : 2 * last], DataSettings()), Floor(5))
        visible, repeated = (history.offer(whole, str(run), "", True).visible for _ in range(2))
        assert list(visible.names) == list(repeated.names)
        ages = visible.store.cells[visible.rows][
            :, [f.column for f in visible.store.cells.fields].index("age")
        ]
        sent.append([set(ages[visible.labels == label]) for label in (0, 1)])
    for later, classes in enumerate(sent):
        for earlier in sent[:later]:
            assert all(not 0 < len(a ^ b) < 5 for a, b in zip(classes, earlier, strict=True))


def test_patients_who_are_moved_are_still_scored_by_their_own_rows(tmp_path):
    table(count=300).to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv").run(min_count=5)

    def scores():
        runs = {name: unskew.load(kit / "run") for name, kit in study.kits.items()}
        return np.mean([run.results["clients"][n]["estimate"]["score"] for n, run in runs.items()])

    before = scores()
    again(study)
    assert scores() == pytest.approx(before, abs=0.012)


def test_patients_move_although_a_new_column_makes_every_row_look_new(tmp_path):
    history, frame = History(tmp_path, ("a",)), table(sites="a").assign(split="train")
    sizes = []
    for run, rows in enumerate([frame[:-1], frame.assign(more=frame.age * 2 % 7)]):
        whole = Offer(load_federation(rows, DataSettings(validation_share=0)), Floor(5))
        sizes.append(len(history.offer(whole, str(run), "", True).train))
    assert sizes == [149, 140]


def test_a_site_that_is_revoked_during_a_run_leaves_nothing(tmp_path):
    frame = table(sites="abcd")
    frame.loc[frame.client == "d", "pain"] = "secret"
    frame.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv", names="abcd")
    study.trip(), study.carry_down("a"), study.site("a")
    assert "secret" in (study.kits["a"] / "run/run.json").read_text()
    deploy.revoke(study.folder, "d"), study.names.remove("d"), study.share_keys()
    study.coordinator()
    study.run()
    runs = [folder / "run" for folder in (study.folder, *map(study.kits.get, "abc"))]
    files = [file for run in runs for file in run.rglob("*") if file.is_file()]
    assert not any(b"secret" in file.read_bytes() for file in files)
    assert unskew.load(runs[0]).clients == ("a", "b", "c")
