"""Runs docs/new-method.md from top to bottom, and deploys its methods."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from deploy.consortium import SETTINGS, Consortium, assert_equal, weights
from typer.testing import CliRunner

import unskew
from unskew.cli import app
from unskew.deploy.site.consent import Consent
from unskew.runs.storage import read_json

PAGE = (Path(__file__).parents[2] / "docs/new-method.md").read_text("utf-8")
SMALLER = {
    "train": "--workers 1 --set clients=4 --set diagnostics=false",
    "compare": "--seeds 1 --workers 1 --set clients=4 --set diagnostics=false",
}


@pytest.fixture(autouse=True)
def saved_methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, code in re.findall(r"`(\w+\.py)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)


def test_the_guides_commands_run_from_outside_the_package():
    printed = ""
    for line in re.findall(r"^unskew (.*)", PAGE, re.MULTILINE):
        words = shlex.split(f"{line} {SMALLER.get(line.split()[0], '')}")
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed += result.stdout

    run = unskew.load("runs/fedrep", method="fedrep:FedRep")
    first, second = (run.model(client) for client in run.clients[:2])
    assert first.extractor[0].weight.equal(second.extractor[0].weight)
    assert not first.head.weight.equal(second.head.weight)
    assert run.results["accuracy"]["own"] > 0.8
    assert "head_lr = 3" in Path("runs/fedrep/config.toml").read_text()

    listed = {
        r["method"]: r["run"] for r in read_json(Path("runs/centred/comparison.json"))["runs"]
    }
    assert list(listed) == ["fedavg", "centred:Centred", "ridge:Ridge"]
    history = unskew.load(Path("runs/centred", listed["centred:Centred"])).history
    assert [record["losses"]["train/centring"] > 0 for record in history] == [False] + [True] * 4
    assert "under --share centres:\n    features/centre [32]" in printed


@pytest.mark.parametrize(
    ("method", "consent"), [("centred:Centred", "centres"), ("ridge:Ridge", "gram")]
)
def test_the_guides_methods_deploy_to_a_simulations_weights(tmp_path, method, consent):
    sites = Consortium(tmp_path / "real", consent=Consent(others=(consent,)), method=method)
    sites.run()
    machine = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}
    run = unskew.train(sites.data, out="simulated", method=method, **SETTINGS | machine)
    assert_equal(sites.weights(), weights(run.path, [run.path]))
