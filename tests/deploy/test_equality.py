"""Through the real packets, a deployment computes what the simulator does."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from deploy.consortium import OPEN, SETTINGS, Consortium, assert_equal, weights
from safetensors.torch import save_file
from toy import images, vectors

import unskew
from unskew.encoders.backbones import tiny


def simulate(out, data, **settings):
    machine = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}
    return unskew.train(data, out=out, **SETTINGS | machine | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dfl", "restyle": True, "methods": {"dfl": {"personal_rounds": 2}}},
        {"method": "fedavg", "clients_per_round": 2, "precision": "float64"},
        {"method": "fedbn"},
        {"method": "fedgen", "methods": {"fedgen": {"generator_steps": 2}}},
        {"method": "fedproto", "clients_per_round": 2},
        {"method": "scaffold", "clients_per_round": 2, "rounds": 3},
        {"method": "local"},
        {"method": "unskew.methods.fedprox:FedProx"},
    ],
    ids=lambda settings: settings["method"],
)
def test_weights_and_results_equal_the_simulators(tmp_path, settings):
    asked = {"fedproto": ("prototypes",), "scaffold": ("control",)}.get(settings["method"], ())
    sites = Consortium(tmp_path / "real", consent=replace(OPEN, others=asked), **settings)
    results = sites.run()
    simulated = simulate(tmp_path / "simulated", sites.data, **settings)
    assert_equal(sites.weights(), weights(simulated.path, [simulated.path]))
    assert results | {"seconds": 0} == simulated.results | {"seconds": 0}


def test_sites_get_a_trained_trunk_from_the_coordinator_and_open_no_file(tmp_path):
    file = tmp_path / "trunk.safetensors"
    save_file(tiny((8, 8, 3), 1).state_dict(), file)
    settings = {"backbone": "tiny", "freeze": True, "weights": str(file), "image_size": 8}
    settings |= {"width": 1, "method": "fedavg", "restyle": True, "closed_form": False}
    simulated = simulate(tmp_path / "simulated", images(), **settings)
    sites = Consortium(tmp_path / "real", images(), **settings)
    send = sites.send

    def send_without_the_file(site, content, seconds):
        if (sites.out / "run.json").exists():
            file.unlink(missing_ok=True)
        return send(site, content, seconds)

    sites.send = send_without_the_file
    sites.run()
    x = torch.rand(4, 3, 8, 8)
    assert torch.equal(unskew.load(sites.root / "a").model("a")(x), simulated.model("a")(x))


def test_named_classes_let_a_site_lack_one(tmp_path):
    data = vectors((60, 60))
    x, y = data["a"]
    data["a"] = x[y > 0], y[y > 0]
    sites = Consortium(tmp_path / "real", data, method="fedavg")
    sites.run(classes=["0", "1", "2"])
    simulated = simulate(tmp_path / "simulated", data, method="fedavg")
    assert_equal(sites.weights(), weights(simulated.path, [simulated.path]))


def test_what_each_side_is_left_with(tmp_path):
    sites = Consortium(tmp_path, restyle=False)
    results = sites.run()

    questions = Counter(q.body.get("task", q.kind) for site, q in sites.asked if site == "a")
    once = dict.fromkeys(
        ["hello", "join", "styles", "validate", "personalise", "finish", "close"], 1
    )
    assert questions == once | {"train": SETTINGS["rounds"]}

    assert {file.name for file in sites.out.glob("clients/*/*")} == {"confusion.json"}
    x = torch.rand(4, 6)
    at_site = unskew.load(tmp_path / "a")
    assert torch.equal(at_site.model()(x), unskew.load(sites.out).model()(x))
    assert at_site.model("a")(x).shape == (4, 3)
    assert at_site.results["clients"] == {"a": results["clients"]["a"]}
    assert len(at_site.history) == SETTINGS["rounds"]
    assert not list((tmp_path / "a").rglob("state-*"))

    audit_log = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    sent = [answer for site, answer in sites.answered if site == "a"]
    assert [(e["body"], set(e["tensors"])) for e in audit_log] == [
        (answer.body, set(answer.tensors)) for answer in sent
    ]
