"""What validation chooses, and that the chosen model is the one stored and tested."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toy import assert_same, stored_weights, train, vectors

import unskew
from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.engine.client.scoring import WORST_LOSS, validation_scores
from unskew.engine.stages.selection import better_round, choose
from unskew.inputs import INPUTS
from unskew.runs.checkpoint import ServerState
from unskew.runs.trained import StoredRun


def test_a_client_decides_for_itself_only_with_enough_validation_data():
    def scores(count, metric):
        return {"count": count, "metric": metric, "loss": [0, 0]}

    choice = choose(
        {
            "most": scores(2000, [0.9, 0.8]),
            "sure": scores(300, [0.5, 0.9]),
            "unsure": scores(20, [0.8, 0.9]),
            "tiny": scores(9, [0.0, 1.0]),
            "undefined": scores(500, [None, None]),
        }
    )
    assert choice.clients == {"most": 0, "sure": 1, "unsure": 0, "tiny": 0, "undefined": 0}
    assert choice.of("no validation data") == 0
    assert choice.metric == pytest.approx((0.9 + 0.9 + 0.8 + 0) / 4)


def kept_round(*rounds):
    """From each round's accuracy per client, of the clients a and b."""
    best, history = None, []
    for number, metrics in enumerate(rounds, 1):
        scores = {client: {"metric": metric, "loss": 1.0} for client, metric in metrics.items()}
        history.append({"validation_loss": 1.0, "absent": 2 - len(metrics)})
        best = better_round(best, ServerState(number, {}, {}, scores), history)
    return best.round


@pytest.mark.parametrize(
    ("rounds", "kept"),
    [
        ([{"a": 0.9, "b": 0.5}, {"a": 0.8, "b": 0.7}, {"a": 0.9, "b": 0.5}], 2),
        ([{"a": 0.9}, {"a": 0.8, "b": 0.5}], 2),
        ([{"a": 0.9, "b": 0.5}, {"a": 1.0}, {"a": 0.9, "b": 0.4}], 1),
        ([{"a": 0.9, "b": 0.5}, {"b": 0.6}, {"b": 0.7}, {"b": 0.6}], 3),
        ([{"a": 0.9, "b": 0.5}, {"a": 0.8}, {"a": 0.85}], 1),
        ([{"a": 0.9, "b": 0.5}, {"b": 0.6}, {"b": 0.7}, {"a": 0.5, "b": 0.7}], 3),
    ],
    ids=["all", "first short", "one gap", "a stays away", "b stays away", "a returns"],
)
def test_a_mean_over_fewer_clients_never_competes_with_one_over_more(rounds, kept):
    assert kept_round(*rounds) == kept


def at_odds():
    """No one model suits both sites."""
    x, y = vectors((240,), classes=2)["a"]
    rows = {"train": np.s_[:120], "val": np.s_[120:180], "test": np.s_[180:]}
    return {c: {s: (x[i], y[i] ^ flip) for s, i in rows.items()} for flip, c in enumerate("ab")}


class Halfway(unskew.Method):
    personal_rounds = 2

    def reply(self, weights, private, class_counts):
        return weights, weights

    def assemble(self, private, message):
        return {name: (private.get(name, value) + value) / 2 for name, value in message.items()}


class OneEach(unskew.Method):
    def merge(self, server, updates, rng):
        for update in updates:
            server |= unskew.prefixed(update.tensors, f"{update.client}/")
        return super().merge(server, updates, rng)

    def send(self, server, client, rng):
        return unskew.section(server, f"{client}/") or unskew.weights_in(server)


@pytest.mark.parametrize("method", [Halfway, OneEach, "dfl", "fedproto"])
@pytest.mark.parametrize("per_round", [1, 2])
def test_the_stored_models_score_what_the_results_say(tmp_path, method, per_round):
    data = at_odds()
    settings = {"backbone": lambda: nn.Linear(6, 4), "clients_per_round": per_round, "rounds": 6}
    run = train(tmp_path, data, method=method, **settings)
    losses, own_code = [], (None if isinstance(method, str) else method, settings["backbone"])
    for client, splits in data.items():
        (x, y), (test_x, test_y) = (map(torch.from_numpy, splits[s]) for s in ("val", "test"))
        uncalibrated = StoredRun(run.path, *own_code).model(client)
        losses.append(F.cross_entropy(uncalibrated(x), y).item())
        right = (run.model(client)(test_x).argmax(1) == test_y).double().mean().item()
        assert run.results["clients"][client]["accuracy"] == pytest.approx(right)
    assert run.results["validation_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    if method is OneEach and per_round == 2:
        assert run.results["accuracy"]["shared"] == pytest.approx(0.5)
        assert run.results["accuracy"]["own"] > 0.8


@pytest.mark.parametrize("hook", ["start", "assemble", "reply", "merge"])
def test_what_a_hook_changes_in_place_reaches_nobody_else(tmp_path, hook):
    def careless(self, *arguments):
        result = getattr(unskew.Method, hook)(self, *arguments)
        kept = [{n: v.clone() for n, v in each.items()} for each in np.atleast_1d(result)]
        for tensors in (each for each in arguments if isinstance(each, dict)):
            for value in tensors.values():
                value.zero_()
        return tuple(kept) if hook == "reply" else kept[0]

    train(tmp_path / "careless", method=type("Careless", (unskew.Method,), {hook: careless}))
    train(tmp_path / "careful", method="fedavg")
    assert_same(stored_weights(tmp_path / "careless"), stored_weights(tmp_path / "careful"))


def test_a_send_that_changes_the_server_is_stopped(tmp_path):
    class Careless(unskew.Method):
        def send(self, server, client, rng):
            server["head.bias"] += 1
            return server

    with pytest.raises(unskew.InputError, match=r"`send` changed 'head.bias'"):
        train(tmp_path, method=Careless)


def test_a_candidate_that_gives_nan_is_worse_than_one_that_is_always_wrong():
    logits = torch.tensor([[[0.0, 9.0]], [[torch.nan, torch.nan]]])
    scores = validation_scores(
        logits, Examples(INPUTS["vectors"], *[np.array([0])] * 4), torch.ones(2), Settings()
    )
    assert scores["metric"] == [0, 0]
    assert scores["loss"] == pytest.approx([9.0001, WORST_LOSS], abs=1e-4)


def test_a_shared_model_that_gives_nan_has_no_score_and_says_so(tmp_path):
    class NegativeVariance(unskew.Method):
        def merge(self, server, updates, rng):
            return super().merge(server, updates, rng) | {"extractor.0.running_var": -torch.ones(6)}

    with pytest.warns(unskew.UnskewWarning, match="The shared model's outputs are not finite"):
        results = train(tmp_path, method=NegativeVariance, rounds=1).results
    assert results["accuracy"]["shared"] is None
    assert results["accuracy"]["own"] > 0.4


def test_a_server_whose_weights_are_not_finite_has_diverged(tmp_path):
    class Overflowing(unskew.Method):
        def merge(self, server, updates, rng):
            return server | {"head.bias": server["head.bias"] / 0}

    with pytest.raises(unskew.UnskewError, match="after round 1 the server's weights"):
        train(tmp_path, method=Overflowing, rounds=1)
