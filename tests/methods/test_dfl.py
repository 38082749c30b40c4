import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from toy import assert_same, changed, train, vectors

import unskew
from unskew.engine.client.trainer import RoundStart
from unskew.methods.exchange import Update
from unskew.runs.snapshots import Snapshots
from unskew.tensors import section, weighted_mean, weights_in

pytestmark = pytest.mark.filterwarnings("ignore:No site has validation")
PRESETS = ["dfl-alternating", "dfl-paper"]


def after_one_round(out, method="dfl-alternating", source=None, **options):
    runtime = make_runtime(out, source, method=method, methods={method: options})
    _, replies, server = play_round(runtime, runtime.method.start(runtime.initial), 1)
    return runtime, replies, server


def private_state(runtime, client, round=1):
    return Snapshots(runtime.folder.client(client)).read(round)


@pytest.mark.parametrize("method", PRESETS)
@pytest.mark.parametrize(
    ("phase", "branch"),
    [(0, ("specific.", "critics.separation.")), (1, ("extractor.", "head.", "critics.alignment."))],
)
def test_each_phase_changes_its_whole_branch_and_nothing_else(tmp_path, method, phase, branch):
    runtime, _, server = after_one_round(tmp_path, method)
    message = runtime.method.send(server, "a", np.random.default_rng(0))
    sent = {name: value.clone() for name, value in message.items()}
    start = runtime.initial | runtime.method.assemble(private_state(runtime, "a"), message)

    only = [runtime.method.phases(2, message)[phase]]
    trained = runtime.trainer.train({"a": RoundStart(start, message, {})}, lambda _: only, 2, 0.1)[
        "a"
    ]

    assert changed(start, trained.weights) == {name for name in start if name.startswith(branch)}
    assert section(message, "peer/0/")
    assert not changed(sent, message), "the global and the peer's extractors stay frozen"


@pytest.mark.parametrize("method", PRESETS)
def test_only_the_invariant_branch_is_averaged(tmp_path, method):
    runtime, replies, server = after_one_round(
        tmp_path, method, vectors((20, 60)), server_momentum=0
    )
    parts = {name.split(".")[0] for name in weights_in(server)}
    assert parts == ({"extractor", "head"} if method == "dfl-alternating" else {"extractor"})
    a, b = (reply.tensors["extractor.1.weight"] for reply in replies)
    torch.testing.assert_close(server["extractor.1.weight"], a / 4 + 3 * b / 4)

    # A peer's extractor arrives as its owner left it.
    message = runtime.method.send(server, "a", np.random.default_rng(0))
    theirs = section(private_state(runtime, "b"), "specific.extractor.")
    assert_same(weights_in(section(message, "peer/0/")), theirs)
    assert changed(theirs, section(private_state(runtime, "a"), "specific.extractor."))


@pytest.mark.parametrize("method", PRESETS)
def test_without_invariant_aggregation_both_extractors_are_averaged(tmp_path, method):
    options = {"invariant_aggregation": False, "server_momentum": 0}
    _, replies, server = after_one_round(tmp_path, method, **options)
    offers = [weights_in(section(reply.tensors, "offer/")) for reply in replies]
    assert_same(section(server, "specific.extractor."), weighted_mean(offers, [1, 1]))


@pytest.mark.parametrize("name", ["dfl-alternating", "dfl"])
def test_server_momentum_is_nesterovs_and_spares_statistics(tmp_path, name):
    method = make_runtime(
        tmp_path, method=name, rounds=6, methods={name: {"server_momentum": 0.5}}
    ).method
    names = "extractor.0.weight", "extractor.0.running_var"
    server, seen = dict.fromkeys(names, torch.tensor(8.0)), []
    for mean in (4.0, 0.0):
        update = Update("a", 1, dict.fromkeys(names, torch.tensor(mean)))
        server = method.merge(server, [update], np.random.default_rng(0))
        seen.append([server[name].item() for name in names])
    # The changes are -4 and -2, so the velocity is -4 both times.
    assert seen == [[2, 4], [-2, 0]]
    if name == "dfl":
        assert method.final_shared(server, ()) == {names[0]: 0}
    assert set(method.send(server, "a", np.random.default_rng(0))) == set(names)


def test_a_specific_branch_starts_a_round_part_of_the_way_to_its_peers(tmp_path):
    runtime, _, server = after_one_round(
        tmp_path, source=vectors([30] * 3), peers=2, peer_blend=0.25
    )
    a, b, c = (private_state(runtime, client) for client in "abc")
    message = runtime.method.send(server, "a", np.random.default_rng(0))
    start, newcomer = (runtime.method.assemble(private, message) for private in (a, {}))
    for name in ("specific.extractor.0.1.weight", "specific.head.weight"):
        torch.testing.assert_close(start[name], 0.75 * a[name] + (b[name] + c[name]) / 8)
        torch.testing.assert_close(newcomer[name], (b[name] + c[name]) / 2)
    assert_same(weights_in(server), {name: start[name] for name in weights_in(server)})


def test_without_blending_a_specific_head_stays_at_home(tmp_path):
    runtime, replies, server = after_one_round(tmp_path, peer_blend=0)
    assert not section(replies[0].tensors, "offer/head/")
    kept = private_state(runtime, "a")
    start = runtime.method.assemble(
        kept, runtime.method.send(server, "a", np.random.default_rng(0))
    )
    assert_same(kept, {name: start[name] for name in kept})


def test_a_round_validates_alike_whether_or_not_another_follows(tmp_path):
    two, three = (
        train(tmp_path / str(rounds), rounds=rounds, schedule="constant") for rounds in (2, 3)
    )
    assert two.history[1]["validation_loss"] == three.history[1]["validation_loss"]


@pytest.mark.parametrize(
    ("option", "terms"),
    [
        ({"separation": 0}, {"specific/separation", "invariant/separation"}),
        ({"alignment": 0}, {"invariant/alignment"}),
        ({"peers": 0}, {"invariant/transfer"}),
        ({"transfer": 0}, {"invariant/transfer"}),
    ],
)
def test_each_published_part_has_a_switch_and_an_effect(tmp_path, option, terms):
    whole = train(tmp_path / "whole", method="dfl-alternating", select="last")
    settings = {"method": "dfl-alternating", "methods": {"dfl-alternating": option}}
    without = train(tmp_path / "without", select="last", **settings)
    assert set(whole.history[-1]["losses"]) - set(without.history[-1]["losses"]) == terms
    assert "extractor.1.weight" in changed(whole.model().state_dict(), without.model().state_dict())


def test_a_message_grows_with_peers_and_not_with_clients(tmp_path):
    def peers_in_message(clients, peers):
        runtime, _, server = after_one_round(tmp_path, source=vectors([9] * clients), peers=peers)
        message = runtime.method.send(server, "a", np.random.default_rng(0))
        return len({name.split("/")[0] for name in section(message, "peer/")})

    assert [peers_in_message(*case) for case in [(1, 2), (2, 2), (3, 2), (8, 2)]] == [0, 1, 2, 2]


def test_frozen_features_are_computed_once_a_round(tmp_path):
    runtime, _, server = after_one_round(tmp_path, source=vectors((64, 64)))
    runtime = make_runtime(tmp_path, vectors((64, 64)), method="dfl-alternating", local_epochs=3)
    frozen_passes = []
    for extractor in (runtime.reused.network.extractor, runtime.reused.network.specific.extractor):
        extractor.register_forward_hook(
            lambda *_: frozen_passes.append(not torch.is_grad_enabled())
        )
    play_round(runtime, server, 2)
    assert sum(frozen_passes) == 2 * 2 * 3  # clients, batches, and global, specific and peer


def test_cached_features_belong_to_the_examples_in_the_batch(tmp_path):
    gaps = []

    class Checking(unskew.Method):
        def phases(self, round, message):
            return [unskew.Phase("check", self.loss, frozen={"x": lambda model, message, x: x})]

        def loss(self, model, batch):
            gaps.append((batch.frozen["x"] - batch.x).abs().max().item())
            return {"loss": batch.cross_entropy(model(batch.x))}

    runtime = make_runtime(tmp_path, vectors((45,)), method=Checking, local_epochs=3)
    play_round(runtime, runtime.method.start(runtime.initial), 1)
    assert gaps == [0] * 6


def test_validation_turns_the_specific_branch_on_where_clients_disagree(tmp_path):
    data = vectors((200, 200))
    data["b"] = data["b"][0], (data["b"][1] + 1) % 3
    run = train(
        tmp_path,
        data,
        method="dfl-alternating",
        methods={"dfl-alternating": {"specific_weights": [0, 1], "personal_rounds": 0}},
    )
    assert [run.model(client).specific_weight.item() for client in "ab"] == [1, 1]
    assert run.results["accuracy"]["shared"] < 0.6 < 0.75 < run.results["accuracy"]["own"]
