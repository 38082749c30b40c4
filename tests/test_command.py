import json
import os
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
from toy import save_npz, vectors

from unskew.cli import main
from unskew.cli.display import showing_progress
from unskew.errors import UnskewWarning
from unskew.progress import advance


@pytest.fixture
def unskew(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `data`; gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    clients = vectors()
    save_npz(tmp_path / "data", {"[red]a": clients["a"], "b": clients["b"]})

    def run(line):
        monkeypatch.setattr(sys, "argv", ["unskew", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


QUICK = "--rounds 2 --workers 1 --set diagnostics=false"


def test_train_prints_a_table_on_stdout_and_progress_on_stderr(unskew, tmp_path):
    status, out, err = unskew(f"train data --out run --method fedavg {QUICK}")
    results = json.loads((tmp_path / "run/results.json").read_text())
    row = next(line for line in out.splitlines() if line.startswith("[red]a")).split()
    assert status == 0
    assert row[2] == f"{100 * results['clients']['[red]a']['balanced_accuracy']:.1f}"
    assert "fedavg (own statistics)" in out
    assert "round 2/2  validation balanced-accuracy" in err and "\x1b" not in err
    assert unskew("resume run")[:2] == (0, out)


def test_compare_prints_intervals_and_the_lead(unskew):
    status, out, _ = unskew(f"compare data --out all --methods local,dfl --seeds 2 {QUICK}")
    assert status == 0 and "vs local" in out and "95% interval over 2 seeds" in out
    dry = unskew(f"compare data --out all --methods local,dfl --dry-run {QUICK}")[1]
    assert dry.startswith("6 runs, 4 of them finished")


def test_flags_override_the_file_and_its_method_tables(unskew, tmp_path):
    lines = ["lr = 0.5", "local_steps = 9", "seed = 4", "[methods.dfl]", "lr = 0.7", "peers = 3"]
    lines += ["batch_size = 8", "transfer = 0.5", "[methods.fedprox]", "mu = 1"]
    (tmp_path / "my.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    flags = "--lr 0.01 --local-epochs 2 --set methods.dfl.peers=2 --set optimizer=adamw"
    assert unskew(f"train data --out run --config my.toml {flags} {QUICK}")[0] == 0
    saved = tomllib.loads((tmp_path / "run/config.toml").read_text())
    expected = {"lr": 0.01, "local_epochs": 2, "seed": 4, "batch_size": 8, "optimizer": "adamw"}
    assert saved.items() >= expected.items() and "local_steps" not in saved
    assert saved["methods"]["dfl"].items() >= {"peers": 2, "transfer": 0.5}.items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set round=3", "Unknown setting 'round'. Did you mean 'rounds'?"),
        ("--set methods.dfl.blen=1", "Unknown setting 'methods.dfl.blen'. Did you mean 'blend'?"),
        ("--set methods.fedprox.mu=-1", "methods.fedprox.mu = -1"),
        ("--set methods.dlf.peers=1", "Unknown method 'dlf'"),
        ("--set lr", "Expected KEY=VALUE"),
        ("--lr nan", "finite"),
        ("--rounds 0", "greater than or equal to 1"),
        ("--metric f1", "'accuracy', 'balanced-accuracy', 'auroc', "),
        ("--local-epochs 1 --local-steps 1", "not both"),
        ("--config missing.toml", "Cannot read missing.toml"),
        ("--method nowhere:Mine", "Cannot import 'nowhere:Mine'"),
        ("--backbone resnet81", "Unknown backbone 'resnet81'"),
        ("--method dfl --freeze", "needs a trained backbone"),
        ("--clients-per-round 3", "only 2 sites train"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--hold-out c", "no such site"),
        ("--set class_weights.cat=2", "'cat', which is not a class"),
    ],
)
def test_bad_usage_exits_with_2_and_makes_no_folder(unskew, tmp_path, flags, message):
    status, out, err = unskew(f"train data --out run {flags}")
    assert (status, out, (tmp_path / "run").exists()) == (2, "", False)
    assert message in err


def test_a_run_that_diverges_exits_with_1(unskew):
    status, _, err = unskew(f"train data --out run --lr 1e30 {QUICK}")
    assert status == 1 and "diverged in round 1" in err
    status, _, err = unskew(f"compare data --out all --lr 1e30 --methods fedavg --seeds 1 {QUICK}")
    assert status == 1 and "diverged" in err


def test_an_error_of_the_system_is_one_line(unskew):
    status, _, err = unskew(f"resume {'x' * 300}")
    assert status and err.count("\n") == 1 and "x" * 300 in err


def test_control_characters_never_reach_the_terminal(unskew, capsys):
    assert "a\\x1b[2J\\x9bb is not a run folder" in unskew("resume a\x1b[2J\x9bb")[2]
    with showing_progress():
        warnings.warn("a\x1b[2J\nb", UnskewWarning, stacklevel=1)
        advance("a\x1b[2J", 1, 1)
    assert capsys.readouterr().err == "Warning: a\\x1b[2J\\nb\na\\x1b[2J 1/1\n"


PRINTS = "from unskew import cli; cli.app = lambda **_: print('\\u6771' * {}); cli.main()"


def printing(length, stdout, **variables):
    """A command that only prints."""
    command = [sys.executable, "-c", PRINTS.format(length)]
    environment = os.environ | {"PYTHONUNBUFFERED": ""} | variables
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)
    return done.returncode, done.stdout, done.stderr


def test_what_stdout_cannot_encode_is_escaped():
    assert printing(1, subprocess.PIPE, PYTHONIOENCODING="cp1252") == (0, b"\\u6771\n", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("length", [1, 100_000])
def test_a_full_stdout_is_one_line_and_a_closed_one_is_none(length):
    with Path("/dev/full").open("w") as full:
        assert printing(length, full) == (1, None, b"Error: No space left on device.\n")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        assert printing(length, closed) == (1, None, b"")


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train x --out y --rounds 0"])
def test_help_and_usage_errors_load_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "unskew", *arguments.split()]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "flwr"}
