"""A deployment that the first release left in its last round, without its secret keys.

Never regenerate it: later releases must go on with it.
"""

import shutil
from contextlib import nullcontext
from pathlib import Path

from deploy.consortium import OPEN, Consortium, weights
from safetensors.torch import load_file
from toy import assert_same, vectors

import unskew
from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.launch import open_site
from unskew.deploy.study.folders import Deployment
from unskew.deploy.study.settings import read_study
from unskew.runs.folder import RunFolder
from unskew.runs.ledger import Ledger

STORED = Path(__file__).parent / "format-1"


def test_an_unfinished_deployment_resumes_to_the_same_end(tmp_path):
    study, data = Deployment(shutil.copytree(STORED / "study", tmp_path / "s")), vectors((60, 70))
    kits = {name: study.kit(name) for name in study.sites}
    assert (list(kits), str(kits["a"].address)) == (["a", "b"], "fl.example.org:9443")

    transport = Consortium(tmp_path / "transport", data)
    settings = read_study(study.settings, {"device": "cpu"})
    for name, kit in kits.items():
        transport.sites[name] = open_site(
            kit, data, kit.run, OPEN, {"device": "cpu"}, None, Ledger(tmp_path / name)
        )
        transport.sites[name].claim_folder(overwrite=False)
    coordinator = Coordinator(settings, list(kits), RunFolder(study.run), Quorum(2, 60))
    coordinator.run(lambda: nullcontext(transport))

    assert {question.body.get("round") for _, question in transport.asked} == {None, 3, 4}
    found = weights(study.run, [kit.run for kit in kits.values()])
    found = {f"{owner}/{name}": v for owner, each in found.items() for name, v in each.items()}
    assert_same(found, load_file(STORED / "unbroken.safetensors"), 1e-4)
    assert unskew.load(kits["a"].run).results["clients"]["a"]["confusion"]
    assert unskew.load(study.run).results["rounds"] == 3
