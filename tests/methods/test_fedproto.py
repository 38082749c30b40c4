import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from torch import nn
from toy import train, vectors

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

CLIENTS = {
    "a": (np.float32([[0, 0], [2, 0], [4, 4]]), np.array([0, 0, 1])),
    "b": (np.float32([[3, 2], [10, 10]]), np.array([0, 2])),
}
SETTINGS = {"method": "fedproto", "backbone": nn.Identity(), "validation_share": 0, "test_share": 0}


def test_two_rounds_by_hand(tmp_path):
    runtime = make_runtime(tmp_path, CLIENTS, methods={"fedproto": {"weight": 3}}, **SETTINGS)
    _, (a, b), server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    assert set(a.tensors) == {"class/means", "class/held"}
    assert a.tensors["class/means"].tolist() == [[1, 0], [4, 4], [0, 0]]
    assert a.values["losses"]["train/prototype"] == 0
    # Class 0 lies midway between the clients' means, (1, 0) and (3, 2), whatever their sizes.
    assert server["head.prototypes"].tolist() == [[2, 1], [4, 4], [10, 10]]

    # Per feature, a's examples lie 2.5, 0.5 and 0 from their prototypes, and b's 1 and 0.
    _, (a, b), _ = play_round(runtime, server, 2)
    pulls = [reply.values["losses"]["train/prototype"] for reply in (a, b)]
    assert pulls == pytest.approx([3 * 1, 3 * 0.5])


def test_a_client_predicts_the_nearest_prototype_among_its_own_classes(tmp_path):
    run = train(tmp_path, CLIENTS, **SETTINGS)
    x = torch.tensor([[2.0, 1], [4, 4], [9, 9]])
    assert run.model("a")(x).argmax(1).tolist() == [0, 1, 1]
    assert run.model("b")(x).argmax(1).tolist() == [0, 0, 2]
    assert run.results["accuracy"]["shared"] is None


def test_a_class_that_no_client_of_the_round_holds_keeps_its_prototype(tmp_path):
    run = train(tmp_path, CLIENTS, clients_per_round=1, rounds=8, **SETTINGS)
    assert run.model("a").head.prototypes[1:].tolist() == [[4, 4], [10, 10]]


def test_it_learns(tmp_path):
    run = train(tmp_path, vectors((150, 150)), method="fedproto")
    assert run.results["accuracy"]["own"] > 0.75
