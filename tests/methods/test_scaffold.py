import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from torch import nn
from toy import train

import unskew
from unskew.methods.scaffold import Scaffold
from unskew.runs.snapshots import Snapshots

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

# Client a has 2 examples and b has 6, whose inputs are all 2 and all 6.
CLIENTS = {
    "a": (np.full((2, 1), 2, np.float32), np.arange(2)),
    "b": (np.full((6, 1), 6, np.float32), np.arange(6) % 2),
}
SETTINGS = {"lr": 0.5, "momentum": 0, "weight_decay": 0, "schedule": "constant", "local_steps": 2}
SETTINGS |= {"backbone": nn.Identity(), "validation_share": 0, "test_share": 0}


class Quadratic(Scaffold):
    """Its one weight that matters, w, starts at 0 and has the gradient w - x."""

    def start(self, weights):
        return super().start({name: torch.zeros_like(value) for name, value in weights.items()})

    def loss(self, model, batch):
        fit = (model.head.bias[0] - batch.x).square().mean() / 2
        return {"fit": fit, "correction": super().loss(model, batch)["correction"]}


def first(tensors, name):
    return tensors[name][0].item()


def test_two_rounds_by_hand(tmp_path):
    runtime = make_runtime(tmp_path, CLIENTS, method=Quadratic, **SETTINGS)
    server = runtime.method.start(runtime.initial) | {"all/examples": torch.tensor(8)}

    def after(round):
        own = [Snapshots(runtime.folder.client(client)).read(round) for client in "ab"]
        controls = [first(each, "control/head.bias") for each in (*own, server)]
        return [first(server, "head.bias"), *controls]

    # a steps 0, 1, 1.5 and b steps 0, 3, 4.5. Their mean gradients are -1.5 and -4.5.
    _, _, server = play_round(runtime, server, 1)
    assert after(1) == pytest.approx([3.75, -1.5, -4.5, -3.75])
    # Corrected by -2.25, a steps 3.75, 4, 4.125, and its gradients are 1.75 and 2.
    # Corrected by 0.75, b steps 3.75, 4.5, 4.875, and its gradients are -2.25 and -1.5.
    _, _, server = play_round(runtime, server, 2)
    assert after(2) == pytest.approx([4.6875, 1.875, -1.875, -0.9375])


def test_a_client_that_sits_out_still_counts_in_the_servers_control(tmp_path):
    seen = []

    class Watched(Quadratic):
        def send(self, server, client, rng):
            seen.append((first(server, "head.bias"), first(server, "control/head.bias")))
            return super().send(server, client, rng)

    train(tmp_path, CLIENTS, method=Watched, rounds=1, clients_per_round=1, **SETTINGS)
    assert seen[-1] in [(1.5, -1.5 * 2 / 8), (4.5, -4.5 * 6 / 8)]


def test_under_momentum_the_control_is_still_a_mean_of_the_gradients(tmp_path):
    runtime = make_runtime(tmp_path, CLIENTS, method=Quadratic, **SETTINGS | {"momentum": 0.5})
    play_round(runtime, runtime.method.start(runtime.initial) | {"all/examples": torch.ones(())}, 1)
    # a's gradients are -2 and -1, and momentum gives the first one and a half times the weight.
    own = Snapshots(runtime.folder.client("a")).read(1)
    assert first(own, "control/head.bias") == pytest.approx((1.5 * -2 - 1) / 2.5)


def test_it_reaches_the_pooled_optimum_though_only_one_client_trains_at_a_time(tmp_path):
    settings = SETTINGS | {"lr": 0.1, "rounds": 150, "clients_per_round": 1}
    run = train(tmp_path, CLIENTS, method=Quadratic, **settings)
    assert run.model().head.bias[0].item() == pytest.approx((2 * 2 + 6 * 6) / 8, abs=1e-2)


def test_adamw_is_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="optimizer = sgd"):
        train(tmp_path, method="scaffold", optimizer="adamw")
