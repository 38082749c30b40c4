import json
import os
import re
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
from patients import table
from toy import save_npz, vectors

import unskew as library
from unskew.cli import main
from unskew.cli.progress import Interrupted, showing_progress
from unskew.errors import UnskewWarning
from unskew.progress import advance, log
from unskew.tasks import TASKS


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
    lines = ["lr = 0.5", "local_steps = 9", "seed = 4", "[methods.dfl]", "lr = 0.7", "blend = 1"]
    lines += ["batch_size = 8", "transfer = 0.5", "[methods.fedprox]", "mu = 1"]
    (tmp_path / "my.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    flags = "--lr 0.01 --local-epochs 2 --set methods.dfl.blend=0 --set optimizer=adamw"
    assert unskew(f"train data --out run --config my.toml {flags} {QUICK}")[0] == 0
    saved = tomllib.loads((tmp_path / "run/config.toml").read_text())
    expected = {"lr": 0.01, "local_epochs": 2, "seed": 4, "batch_size": 8, "optimizer": "adamw"}
    assert saved.items() >= expected.items() and "local_steps" not in saved
    assert saved["methods"]["dfl"].items() >= {"blend": 0, "transfer": 0.5}.items()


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
        ("--metric f1", "Use balanced-accuracy, accuracy, auroc."),
        ("--column place=x", "'place' is not among the roles label, site, "),
        ("--column site=x --column client=y", "given twice"),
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


@pytest.mark.parametrize(
    "arguments", ["--help", "train --help", "deploy keys --help", "train x --out y --rounds 0"]
)
def test_help_and_usage_errors_load_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "unskew", *arguments.split()]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "flwr"}


def sections(text):
    """By heading, the first word of each entry in a help text."""
    found = re.findall(r"^(\w[\w ]*):\n((?: .*\n)+)", text, re.M)
    return {heading: re.findall(r"^  ([\w-]+)", body, re.M) for heading, body in found}


def test_help_begins_with_the_commands_that_a_clinic_needs(unskew):
    _, first, *others = sections(unskew("--help")[1]).values()
    assert first == ["inspect", "train", "predict", "export", "deploy"] and len(others) == 3
    _, first, rest = sections(unskew("deploy --help")[1]).values()
    assert (first, rest) == (["init", "site", "coordinator"], ["review", "local", "assess", "keys"])
    keys = sections(unskew("deploy keys --help")[1])["Commands"]
    assert keys == ["new", "add", "rotate", "revoke", "fingerprint"]


@pytest.mark.parametrize(
    "command",
    ["train", "assess", "compare", "adapt", "deploy init", "deploy site", "deploy local"],
)
def test_help_begins_with_the_everyday_flags(unskew, command):
    text = unskew(f"{command} --help")[1]
    _, (heading, everyday), *others = sections(text).items()
    assert heading == "Options" and "--column" in everyday and len(everyday) <= 14
    assert "--class-map" in dict(others)["Data"] and "share-" not in text


def test_help_names_every_built_in_task_and_metric(unskew):
    text = "".join(unskew("train --help")[1].split())
    for name in ("classification", "multi-label", "regression", "survival"):
        assert name in text and all(metric in text for metric in TASKS[name].choices)


def test_site_is_another_spelling_of_client(unskew, tmp_path):
    table().rename(columns={"client": "clinic"}).to_csv("all.csv", index=False)
    for word in ("site", "client"):
        line = f"train all.csv --out {word} --column {word}=clinic --set diagnostics=false"
        assert unskew(line)[0] == 0
    assert Path("site/config.toml").read_text() == Path("client/config.toml").read_text()
    own = unskew("predict site all.csv --site a")
    assert own[0] == 0 and own == unskew("predict site all.csv --client a")
    assert own[1] != unskew("predict site all.csv")[1]
    layers = {"config": {"column": {"client": "ward"}}, "column": {"site": "clinic"}}
    run = library.train("all.csv", out="python", diagnostics=False, **layers)
    assert list(run.results["clients"]) == ["a", "b", "c"]
    for command in ("predict", "export", "evaluate", "adapt", "forget"):
        assert "--site, --client NAME" in unskew(f"{command} --help")[1]


@pytest.mark.parametrize(("keys", "new"), [("deploy keys", "new"), ("deploy", "keygen")])
def test_keys_are_managed_under_either_spelling(unskew, keys, new):
    assert unskew("deploy init study --site a --site b --transport files --method fedavg")[0] == 0
    prints = [unskew(f"{keys} fingerprint study")[1]]
    assert unskew(f"{keys} {new} c.key")[0] == 0
    for change in ("add study c --public-key c.key.pub", "rotate study a", "revoke study b"):
        assert unskew(f"{keys} {change}")[0] == 0
        prints.append(unskew(f"{keys} fingerprint study")[1])
    assert len(set(prints)) == 4


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--out run", "repeat the command"),
        ("", r"repeat the command with (--out runs.data-\S+)"),
        ("--out run --overwrite", "run `unskew (resume run)`"),
    ],
)
def test_the_advice_after_an_interruption_continues_the_run(unskew, flags, advice):
    def interrupt(record):
        if record.getMessage().startswith("round 1/2"):
            raise Interrupted
        return True

    line = f"train data --method fedavg {QUICK} {flags}"
    log.addFilter(interrupt)
    try:
        message = unskew(line)[0]
    finally:
        log.removeFilter(interrupt)
    added = "".join(re.fullmatch(rf"Interrupted\. To go on, {advice}\.", message).groups())
    status, _, err = unskew(added if "resume" in added else f"{line} {added}")
    assert status == 0 and ("resume" in added or "Going on with the unfinished run" in err)


class Called(BaseException):
    pass


@pytest.fixture
def keywords(unskew, monkeypatch):
    """Gives the keywords with which a command calls the library, which does nothing here."""

    def called(*_, **given):
        raise Called(given)

    for module in (library, library.deploy):
        for name in filter(str.islower, module.__all__):
            monkeypatch.setitem(vars(module), name, called)
    monkeypatch.setattr("unskew.runs.storage.delete", called)

    def run(line):
        with pytest.raises(Called) as call:
            pytest.fail(f"{line}: {unskew(line)}")
        return call.value.args[0]

    return run


def test_every_command_of_the_released_docs_is_still_understood(keywords):
    Path("benchmarks").mkdir()
    Path("benchmarks/short.toml").touch()
    for line in (Path(__file__).parent / "stored/released_commands.txt").read_text().splitlines():
        if not line.startswith("#"):
            keywords(line)


@pytest.mark.parametrize("part", ["extractor", "statistics"])
def test_a_consent_has_two_spellings(keywords, part):
    site, local = "deploy site kit --data scans", "deploy local data --out run"
    assert keywords(f"{site} --share-{part}") == keywords(f"{site} --share {part}")
    assert keywords(f"{site} --share-{part}")["share"] == [part]
    withheld = keywords(local) | {f"share_{part}": False}
    assert keywords(f"{local} --no-share-{part}") == withheld != keywords(local)
    assert keywords(f"{local} --no-share {part}") == withheld
