"""DFL through the real engine, on linear problems whose answers are known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from by_hand import make_runtime
from torch import nn
from toy import train, vectors

from unskew.analysis.convergence import ConvergenceWatcher
from unskew.engine.messages import Request
from unskew.methods.exchange import Update
from unskew.methods.information import CKA, InfoNCE
from unskew.runs.checkpoint import ServerState
from unskew.runs.snapshots import Snapshots

DECAY, RATE = 0.2, 0.8
CLIENTS = {name: (x / 3, y) for name, (x, y) in vectors((24, 24, 24), features=4).items()}
LINEAR_DFL = {"share_head": True, "separation": 0, "alignment": 0, "peers": 0}


def cross_entropies(shared, private):
    """Each weight matrix ends with its bias."""
    losses = []
    for (x, y), own in zip(CLIENTS.values(), private, strict=True):
        inputs = F.pad(torch.from_numpy(x).double(), (0, 1), value=1)
        losses.append(F.cross_entropy(inputs @ (shared + own).T, torch.from_numpy(y)))
    return torch.stack(losses)


def optimum():
    """By Newton's method on all the weights at once: the shared ones, then each site's."""

    def objective(flat):
        shared, *private = flat.view(4, 3, 5)
        squares = shared.square().sum() + torch.stack(private).square().sum() / len(private)
        return cross_entropies(shared, private).mean() + DECAY / 2 * squares

    weights = torch.zeros(60, dtype=torch.float64)
    for _ in range(6):
        gradient = torch.autograd.functional.jacobian(objective, weights)
        weights -= torch.linalg.solve(
            torch.autograd.functional.hessian(objective, weights), gradient
        )
    assert gradient.norm() < 1e-10
    return weights.view(4, 3, 5)


def matrix(head):
    return torch.cat([head.weight, head.bias[:, None]], 1).detach().double()


@pytest.mark.filterwarnings("ignore:No site has validation data")
def test_alternating_with_partial_aggregation_reaches_the_optimum(tmp_path, no_automatic_report):
    run = train(
        tmp_path,
        CLIENTS,
        method="dfl-paper",
        methods={"dfl-paper": LINEAR_DFL},
        backbone=nn.Identity,
        optimizer="sgd",
        lr=RATE,
        momentum=0,
        schedule="constant",
        weight_decay=DECAY,
        batch_size=24,
        local_steps=1,
        rounds=80,
        validation_share=0,
        test_share=0,
        restyle=False,
        diagnostics=True,
    )
    shared, *private = optimum()
    assert (private[0] - private[2]).norm() > 0.05  # so averaging everything would miss it
    for client, own in zip(CLIENTS, private, strict=True):
        model = run.model(client)
        np.testing.assert_allclose(matrix(model.head), shared, atol=1e-5)
        np.testing.assert_allclose(matrix(model.specific.head), own, atol=1e-5)

    measured = {r["round"]: r["convergence"] for r in run.history if "convergence" in r}
    assert list(measured) == [1, *range(8, 81, 8)]
    # At the optimum the cross-entropy's gradient just balances the weight decay.
    assert measured[80]["gradient_norm"] == pytest.approx(DECAY * float(shared.norm()), rel=1e-3)
    pulls = torch.autograd.functional.jacobian(lambda w: cross_entropies(w, private), shared)
    steps = RATE * (pulls + DECAY * shared)
    drift = float(steps.square().sum((1, 2)).mean().sqrt())
    assert measured[80]["drift"] == pytest.approx(drift, rel=1e-3)
    # These extractors have no weights for the mutual information to depend on.
    assert measured[80]["separation_moment"] == measured[80]["alignment_moment"] == 0


@pytest.mark.filterwarnings("ignore:No site has validation data")
def test_the_mutual_information_gradients_are_taken_where_local_training_ended(tmp_path):
    estimators = {"separation_estimator": "cka", "alignment_estimator": "infonce"}
    runtime = make_runtime(
        tmp_path,
        {"a": CLIENTS["a"]},
        method="dfl-paper",
        methods={"dfl-paper": estimators},
        backbone=lambda: nn.Linear(4, 3, bias=False),
        lr=0.5,
    )
    server = runtime.method.start(runtime.initial)
    message = runtime.method.send(server, "a", np.random.default_rng(0))
    (reply,) = runtime.handle([Request("a", "train", 1, 0, tensors=message)])
    record = ConvergenceWatcher(runtime)(
        ServerState(0, server, {}), [Update("a", 24, reply.tensors)]
    )

    x, y = map(torch.from_numpy, CLIENTS["a"])
    specific = x @ Snapshots(runtime.folder.client("a")).read(1)["specific.extractor.0.weight"].T
    estimates = {
        "separation_moment": lambda w: CKA(3)(specific, x @ w.T, y),
        "alignment_moment": lambda w: InfoNCE(3)(x @ w.T, x @ server["extractor.weight"].T, y),
    }
    for key, estimate in estimates.items():
        gradient = torch.func.grad(estimate)(reply.tensors["extractor.weight"])
        assert record["convergence"][key] == pytest.approx(float(gradient.square().sum()), rel=1e-3)
