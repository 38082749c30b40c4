import csv
import io
import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import assert_same, save_npz, stored_weights, train, vectors

import unskew
from unskew.runs.config_file import checksum
from unskew.runs.folder import RunFolder, safe_name
from unskew.runs.storage import csv_text


def interrupt(record):
    raise KeyboardInterrupt


def test_a_finished_folder_holds_exactly_the_documented_files(tmp_path):
    results = train(tmp_path).results
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("[!.]*.*")}
    private = ("model.safetensors", "predictions.csv", "splits.csv")
    private += ("confusion.json", "trained.json", "tested.safetensors", "tested-shared.safetensors")
    private += ("answers.csv", "answers.json", "calibration.json", "cases.safetensors")
    assert files == {
        *("run.json", "config.toml", "metrics.jsonl", "results.json"),
        *("initial.safetensors", "shared.safetensors"),
        *(f"clients/{client}/{name}" for client in "ab" for name in private),
    }
    stored = json.loads((tmp_path / "results.json").read_text())
    for client, scores in stored["clients"].items():
        assert scores["confusion"] is None
        scores["confusion"] = results["clients"][client]["confusion"]
    assert results == stored
    assert (results["format"], results["task"], results["method"]) == (3, "classification", "dfl")
    assert list(results["accuracy"]) == ["own", "worst", "shared", "unseen"]


def test_the_saved_config_has_presets_expanded_and_repeats_the_run(tmp_path):
    train(tmp_path / "first", method="dfl-paper", seed=3)
    config = tmp_path / "first/config.toml"
    saved = tomllib.loads(config.read_text())
    assert saved["methods"]["dfl-paper"]["separation_estimator"] == "jensen-shannon"
    assert (saved["backbone"], saved["executor"]) == ("mlp", "clients")
    unskew.train(vectors(), out=tmp_path / "again", config=config)
    assert_same(stored_weights(tmp_path / "first"), stored_weights(tmp_path / "again"))


def test_nothing_is_overwritten_unasked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(unskew.InputError, match="not empty and holds no run"):
        train(tmp_path, overwrite=True)

    out = tmp_path / "run"
    before = train(out).results
    (out / "notes.txt").write_text("mine")
    with pytest.raises(unskew.InputError, match="holds a finished run"):
        train(out, seed=1)
    with pytest.raises(unskew.InputError, match="cannot take vectors"):
        train(out, backbone="tiny", overwrite=True)
    assert unskew.resume(out).results == before
    assert train(out, vectors((60,)), seed=1, overwrite=True).results["seed"] == 1
    assert [folder.name for folder in (out / "clients").iterdir()] == ["a"]
    assert (out / "notes.txt").read_text() == "mine"


def test_resuming_refuses_changed_data_and_accepts_moved_data(tmp_path):
    source, out = save_npz(tmp_path / "data", vectors()), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train(out, source, callback=interrupt)
    with pytest.raises(unskew.InputError, match="unskew resume"):
        train(out, source, seed=1)
    save_npz(source, vectors(seed=1))
    with pytest.raises(unskew.InputError, match="data has changed"):
        unskew.resume(out)
    assert unskew.resume(out, save_npz(tmp_path / "moved", vectors())).results["rounds"] == 3


def test_results_never_spoil_what_they_are_made_from(tmp_path):
    source = save_npz(tmp_path / "data", vectors())
    with pytest.raises(unskew.InputError, match="lies in the data"):
        train(source / "run", source)
    first = train(tmp_path / "run", source)
    with pytest.raises(unskew.InputError, match="is the run to start from"):
        train(first, source, init=first, overwrite=True)
    assert unskew.resume(first).results == first.results


def test_what_an_earlier_run_trained_on_does_not_pass_for_test_data(tmp_path):
    source = save_npz(tmp_path / "data", vectors())
    first = train(tmp_path / "first", source, split_seed=4)
    second = train(tmp_path / "second", source, init=first)
    splits = [(run.path / "clients/a/splits.csv").read_text() for run in (first, second)]
    assert splits[0] == splits[1]
    with pytest.raises(unskew.InputError, match="split_seed differs"):
        train(tmp_path / "third", source, init=first, split_seed=0)
    with pytest.raises(unskew.InputError, match="cannot count as unseen"):
        train(tmp_path / "fourth", source, init=first, hold_out="a")
    with pytest.warns(unskew.UnskewWarning, match=r"leave out \d+ of these 60 examples"):
        unskew.evaluate(first, source / "a.npz")


def test_resuming_notices_other_code_and_drops_a_stale_report(tmp_path):
    class Mine(unskew.Method):
        pass

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, method=Mine, callback=interrupt)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"code": "other"}))
    (tmp_path / "report.html").write_text("unfinished")
    with pytest.warns(unskew.UnskewWarning, match="code of the method"):
        unskew.resume(tmp_path, vectors(), method=Mine)
    assert not (tmp_path / "report.html").exists()


def test_snapshots_do_not_pile_up(tmp_path):
    counts = []

    def count(record):
        for pattern in ("clients/a/state-*", "checkpoint/server-*"):
            counts.append(len(list(tmp_path.glob(pattern))))

    train(tmp_path, rounds=12, callback=count, checkpoint_seconds=0)
    assert max(counts) <= 4  # the opening one, the new one, the one before, and the best


def test_a_folder_never_makes_code_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("open('ran', 'w')")
    with pytest.raises(KeyboardInterrupt):
        train("run", callback=interrupt)
    folder = RunFolder("run")
    text = folder.config.read_text()

    def plant(old, new):
        folder.config.write_text(text.replace(old, new))
        sealed = {"config": checksum(tomllib.loads(folder.config.read_text()))}
        folder.manifest.write_text(json.dumps(folder.read_manifest() | sealed))

    plant('method = "dfl"', 'method = "planted:X"')
    with pytest.raises(unskew.InputError, match="pass it again as --method"):
        unskew.resume("run", vectors())
    plant("[methods.dfl]", '[methods.dfl]\nmethod = "planted:X"')
    with pytest.raises(unskew.InputError, match="must not set"):
        unskew.resume("run", vectors())
    assert not Path("ran").exists()


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(unskew.InputError, match="Upgrade unskew"):
        unskew.load(tmp_path)


@given(st.text(), st.text())
def test_names_become_distinct_single_folders(first, second):
    for other in (second, first.swapcase(), f"../{first}"):
        assert (safe_name(first).lower() == safe_name(other).lower()) == (first == other)
        assert (Path("run") / safe_name(other)).resolve().parent == Path("run").resolve()


def test_no_folder_has_a_name_that_windows_reserves_but_older_ones_open(tmp_path):
    run = train(tmp_path, dict(zip(["con", "lpt1"], vectors().values(), strict=True)))
    folders = sorted((tmp_path / "clients").iterdir())
    assert [folder.name.split("+")[0] for folder in folders] == ["con", "lpt1"]
    assert not any(folder.name in run.clients for folder in folders)
    before = run.model("con").state_dict()
    folders[0].rename(tmp_path / "clients/con")
    assert_same(unskew.load(tmp_path).model("con").state_dict(), before)


def test_text_never_becomes_a_formula_and_numbers_stay_numbers():
    text = csv_text(["=a", "b"], [{"=a": "@SUM(1)", "b": -1.5}, {"=a": 'x,"y"\n', "b": None}])
    assert list(csv.reader(io.StringIO(text))) == [
        ["'=a", "b"],
        ["'@SUM(1)", "-1.5"],
        ['x,"y"\n', ""],
    ]
