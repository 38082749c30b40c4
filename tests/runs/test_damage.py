"""A damaged file, a full disk and a lack of memory each end in an error that names the cause."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from toy import assert_same, stored_weights, train, vectors

import unskew
from unskew.engine.simulation.workers import Workers
from unskew.errors import explaining_failures
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig

FORMAT_1 = Path(__file__).parent / "format-1" / "unfinished"


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    def stop(record):
        if record["round"] == 2:
            raise KeyboardInterrupt

    out = tmp_path_factory.mktemp("unfinished")
    with pytest.raises(KeyboardInterrupt):
        train(out, callback=stop, rounds=4, width=0.05)
    return out


@pytest.fixture
def run(unfinished, tmp_path):
    return shutil.copytree(unfinished, tmp_path / "run")


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    "name",
    [
        *("run.json", "config.toml", "metrics.jsonl", "initial.safetensors"),
        *("checkpoint/progress.json", "checkpoint/server-*", "clients/a/state-*"),
    ],
)
def test_a_file_that_is_cut_short_is_named(run, name, share):
    for file in run.glob(name):
        os.truncate(file, int(share * file.stat().st_size))
    with pytest.raises(unskew.InputError, match=name.rstrip("*")):
        unskew.resume(run, vectors())


@pytest.mark.parametrize("content", ["{}", "[]", "null", '{"format": 2}'])
@pytest.mark.parametrize("name", ["run.json", "checkpoint/progress.json"])
def test_json_of_another_shape_is_named(run, name, content):
    (run / name).write_text(content)
    with pytest.raises(unskew.InputError, match=f"{name} is missing or damaged"):
        unskew.resume(run, vectors())


def test_a_finished_runs_history_is_whole_or_refused(run):
    finished, file = unskew.resume(run, vectors()), run / "metrics.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:3]))
    with pytest.raises(unskew.InputError, match="it holds 3 of 4 rounds"):
        _ = finished.history


@pytest.mark.parametrize("old", [False, True])
def test_a_config_that_is_cut_at_any_line_is_refused(unfinished, tmp_path, old):
    run = shutil.copytree(FORMAT_1 if old else unfinished, tmp_path / "run")
    lines = (run / "config.toml").read_text().splitlines(keepends=True)
    for kept in range(len(lines)):
        (run / "config.toml").write_text("".join(lines[:kept]))
        with pytest.raises(unskew.InputError, match=r"config\.toml"):
            unskew.resume(run, vectors())


def test_a_config_may_be_saved_anew_and_moved_to_another_machine_but_not_edited(run):
    folder = RunFolder(run)
    before, text = folder.read_config(), folder.config.read_text()
    saved = "# mine\n" + text.replace("workers = 1", "workers = 7")
    folder.config.write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert folder.read_config() == before | {"workers": 7}
    folder.config.write_text(text.replace("momentum = 0.9", "momentum = 0.8"))
    with pytest.raises(unskew.InputError, match="not as the run wrote it"):
        folder.read_config()


@pytest.mark.parametrize("old", [False, True])
def test_a_built_in_method_is_the_code_that_its_run_began_with(unfinished, old):
    folder = RunFolder(FORMAT_1 if old else unfinished)
    assert RunConfig.from_folder(folder).same_code_as(folder.read_manifest())


@pytest.mark.parametrize("allowed", range(3))
def test_overwriting_on_a_full_disk_keeps_the_old_run(run, monkeypatch, allowed):
    before = stored_weights(unskew.resume(run, vectors()).path)
    files, room = set(run.rglob("*")), iter(range(allowed))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(unskew.UnskewError, match="No space left on device"):
        train(run, overwrite=True, seed=1)
    assert set(run.rglob("*")) >= files
    assert_same(stored_weights(unskew.load(run).path), before)


def test_a_config_of_format_1_that_is_cut_inside_its_last_number_is_refused(tmp_path):
    config = shutil.copytree(FORMAT_1, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text() + "cut = 0.0")
    with pytest.raises(unskew.InputError, match="add the line end if the number is right"):
        unskew.resume(config.parent, vectors())


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee more.")


LACKS = [lambda: torch.empty(1 << 60, dtype=torch.uint8), lambda: bytes(1 << 60), fail_on_a_gpu]


@pytest.mark.parametrize("lack", LACKS)
def test_a_lack_of_memory_is_one_line(lack):
    with pytest.raises(unskew.UnskewError, match=r"\AThere is not enough memory.*\Z"):
        explaining_failures()(lack)()


@pytest.mark.skipif(sys.platform != "linux", reason="needs worker processes")
def test_a_lack_of_memory_in_a_worker_is_one_line():
    workers = Workers(lambda index: LACKS[index](), 1)
    try:
        for index in range(len(LACKS)):
            with pytest.raises(unskew.UnskewError, match=r"\AThere is not enough memory.*\Z"):
                list(workers.map([index]))
    finally:
        workers.close()


def test_a_fault_in_the_users_code_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size"), explaining_failures():
        torch.ones(2) @ torch.ones(3)
