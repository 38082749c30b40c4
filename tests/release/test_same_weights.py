"""The first release, taken from git, runs beside today's code. Only rounding may differ."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from toy import assert_same, stored_weights

pytestmark = pytest.mark.system

RELEASE = "a17d3f7"
ROOT = Path(__file__).parents[2]


def run(source, command, out):
    path = os.pathsep.join(map(str, [source, ROOT / "tests"]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    program = Path(__file__).with_name("program.py")
    subprocess.run([sys.executable, program, command, out], env=environment, check=True)


def but_averages(run, weights):
    """In so short a run, the first release's moving averages still held their starting values."""
    files = "" if run.startswith("pooled") else "shared."  # other sites measure their own
    return {k: v for k, v in weights.items() if not (k.startswith(files) and ".running_" in k)}


def test_released_methods_and_plug_ins_train_and_resume_to_the_same_weights(tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "release.tar", RELEASE, "src"]
    if subprocess.run(archive, cwd=ROOT).returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(tmp_path / "release.tar") as file:
        file.extractall(tmp_path, filter="data")

    run(tmp_path / "src", "train", tmp_path / "then")
    run(ROOT / "src", "train", tmp_path / "now")
    run(tmp_path / "src", "begin", tmp_path / "resumed")
    assert not list(tmp_path.glob("resumed/*/results.json"))
    run(ROOT / "src", "resume", tmp_path / "resumed")

    folders = sorted(folder.name for folder in (tmp_path / "then").iterdir())
    assert len(folders) == 11 * 2 * 2
    for name in folders:
        assert '"format": 1' in (tmp_path / "then" / name / "run.json").read_text()
        then = stored_weights(tmp_path / "then" / name)
        assert_same({name: stored_weights(tmp_path / "resumed" / name)}, {name: then}, 1e-4)
        now = stored_weights(tmp_path / "now" / name)
        assert_same({name: but_averages(name, now)}, {name: but_averages(name, then)}, 1e-4)
