"""A new run in the place of an old one."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from toy import assert_same, stored_weights, train, vectors

import unskew

INPUTS = vectors(seed=5)["a"][0][:4]
OLD = {"method": "fedavg", "rounds": 2, "width": 0.05}
NEW = OLD | {"seed": 1, "overwrite": True}


class Killed(BaseException):
    pass


def answers(run):
    return list(unskew.predict(run, INPUTS, client="a", device="cpu"))


def entries(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.name != ".lock"}


def test_a_model_answers_while_its_successor_trains_and_after_that_is_interrupted(tmp_path):
    out, during = tmp_path / "run", []
    old = answers(train(out, **OLD))

    def ask_and_interrupt(record):
        during.append(answers(out))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out, callback=ask_and_interrupt, **NEW)
    assert during == [old] == [answers(out)]
    with pytest.raises(unskew.InputError, match=f"unfinished successor.*`unskew resume {out}`"):
        train(out, **OLD)

    fresh = train(tmp_path / "fresh", **NEW).path
    assert unskew.resume(out, vectors()).path == out
    assert_same(stored_weights(out), stored_weights(fresh))
    assert entries(out) == entries(fresh)


def test_a_successor_that_diverges_leaves_the_model_whole(tmp_path):
    old = answers(train(tmp_path, **OLD))
    with pytest.raises(unskew.UnskewError, match="finite"):
        train(tmp_path, lr=1e30, **NEW)
    assert answers(tmp_path) == old
    assert answers(train(tmp_path, **NEW)) != old


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    old, new = (answers(train(tmp_path / name, **s)) for name, s in {"0": OLD, "1": NEW}.items())
    left, seen = [-1], []

    def dying(step):
        def call(*arguments, **options):
            if left[0] == 0:
                raise Killed  # and at each later step, since a killed process tidies nothing
            left[0] -= 1
            return step(*arguments, **options)

        return call

    monkeypatch.setattr(Path, "replace", dying(Path.replace))
    monkeypatch.setattr(os, "unlink", dying(os.unlink))
    for steps in count(0, 5):
        out = train(tmp_path / f"killed-{steps}", **OLD).path
        left[0] = steps
        try:
            train(out, **NEW)
            break
        except Killed:
            left[0] = -1
        seen.append([old, new].index(answers(out)))
        assert answers(unskew.resume(out, vectors())) in ([new] if seen[-1] else [old, new])
    assert seen == sorted(seen) and {*seen} == {0, 1}


def test_it_works_where_files_cannot_be_linked(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    train(tmp_path / "run", **OLD)
    monkeypatch.setattr(os, "link", refuse)
    assert answers(train(tmp_path / "run", **NEW)) == answers(train(tmp_path / "fresh", **NEW))


@pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
@pytest.mark.parametrize(
    "earlier",
    [{"preset": "quick", "diagnostics": True}, {"preset": "quick", "epsilon": 8}],
    ids=["with a report", "private"],
)
def test_overwriting_removes_all_of_the_run_and_nothing_of_the_users(tmp_path, earlier):
    out, data = tmp_path / "run", vectors((60,))
    train(out, vectors((300, 300)), **earlier)
    mine = [
        "clients/a/review.md",
        "clients/b/b.onnx",
        "checkpoint/mine.pt",
        ".draft/x",
        ".x.partial",
    ]
    for name in mine:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    train(out, data, **NEW)
    assert [(out / name).read_text() for name in mine] == ["mine"] * len(mine)
    extra = entries(out) - entries(train(tmp_path / "fresh", data, **NEW).path)
    assert {path.as_posix() for path in extra} == {*mine, "clients/b", "checkpoint", ".draft"}


def test_another_programs_run_is_not_overwritten(tmp_path):
    for name in ("run.json", "results.json"):
        (tmp_path / name).write_text(json.dumps({"format": 1}))
    with pytest.raises(unskew.InputError, match="not empty and holds no run"):
        train(tmp_path, **NEW)
    assert json.loads((tmp_path / "results.json").read_text()) == {"format": 1}


def test_an_open_run_does_not_take_its_successors_weights_for_its_own(tmp_path):
    held = train(tmp_path, **OLD)
    held.model("a")
    train(tmp_path, **NEW)
    with pytest.raises(unskew.InputError, match="Load it again"):
        held.model("a")


def test_a_copy_of_a_clients_folder_is_the_users(tmp_path):
    clients = train(tmp_path, **OLD).path / "clients"
    shutil.copytree(clients / "a", clients / "a-backup")
    copied = entries(clients / "a-backup")
    unskew.train({"z": vectors()["a"]}, out=tmp_path, overwrite=True, diagnostics=False)
    assert entries(clients / "a-backup") == copied
    assert {folder.name for folder in clients.iterdir()} == {"a-backup", "z"}
