import re
import shlex
import sys

from typer.testing import CliRunner

import unskew
from unskew.cli import app


def test_the_guides_method_runs_from_outside_the_package(request, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/new-method.md").read_text()
    code, command = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)
    assert len(code.splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "fedrep.py").write_text(code)
    smaller = "--seeds 1 --workers 1 --set clients=4 --set diagnostics=false"
    result = CliRunner().invoke(
        app, shlex.split(f"{command} {smaller}")[1:], catch_exceptions=False
    )
    assert "fedrep:FedRep" in result.stdout

    (folder,) = tmp_path.glob("runs/fedrep/runs/fedrep*/*")
    run = unskew.load(folder, method="fedrep:FedRep")
    first, second = (run.model(client) for client in run.clients[:2])
    assert first.extractor[0].weight.equal(second.extractor[0].weight)
    assert not first.head.weight.equal(second.head.weight)
    assert run.results["accuracy"]["own"] > 0.8
    assert "head_lr = 3" in (folder / "config.toml").read_text()
