"""The contract: what a method declares is what is sent, and what the server gets."""

import warnings

import numpy as np
import pytest
import torch
from by_hand import make_runtime, play_round
from own_methods import Recentred, Ridge
from torch import nn
from toy import FOR_VECTORS, assert_same, images, stored_weights, train, vectors

import unskew
from unskew import Exchange, Exchanges, Part, Update
from unskew.methods import METHODS
from unskew.methods.exchange import reduce
from unskew.runs.snapshots import Snapshots

SILENT = {"pooled", "local", "local-linear"}

pytestmark = pytest.mark.filterwarnings("ignore:No site has validation")
ALL_FOR_TRAINING = {"validation_share": 0, "test_share": 0}


def declaring(**exchanges):
    return type("Own", (unskew.Method,), {"exchanges": lambda self: Exchanges(**exchanges)})


def round_with(**functions):
    return {"round": Exchange("train", {"": Part("mean")}, **functions)}


def test_each_part_is_reduced_as_it_is_declared():
    parts = {
        "": Part("mean"),
        "n/": Part("sum", "n"),
        "n/own/": Part("each", "n"),
        "maybe/": Part("mean", "maybe", optional=True),
    }
    first = {"w": 1.0, "n/all": 2, "n/seen": True, "n/own/x": 3, "maybe/x": 9.0}
    second = {"w": 5.0, "n/all": 4, "n/seen": True, "n/own/x": 6}
    updates = [
        Update(client, examples, {name: torch.tensor(value) for name, value in sent.items()})
        for client, examples, sent in [("a", 1, first), ("b", 3, second)]
    ]
    total, each = reduce(updates, Exchange("x", parts).part_of)
    assert {name: value.item() for name, value in total.items()} == {
        "w": 4,
        "n/all": 6,
        "n/seen": 2,
    }
    assert [(u.client, u.tensors) for u in each] == [("a", {"n/own/x": 3}), ("b", {"n/own/x": 6})]
    with pytest.raises(unskew.InputError, match="'maybe/x' needs it from every site, but 'b'"):
        reduce(updates, Exchange("x", parts | {"maybe/": Part("sum", "maybe")}).part_of)


def test_one_opening_exchange_solves_ridge_regression_over_all_clients(tmp_path):
    data = vectors((50, 1500, 7))  # more than one batch of the measuring pass
    run = train(tmp_path, data, method=Ridge, backbone=nn.Identity(), **ALL_FOR_TRAINING)
    x, y = (np.concatenate(each) for each in zip(*data.values(), strict=True))
    x = x.astype(np.float64)
    solution = np.linalg.solve(x.T @ x + np.eye(6), x.T @ np.eye(3)[y])
    for client in (None, "c"):
        np.testing.assert_allclose(run.model(client).head.weight.detach(), solution.T, atol=1e-6)
    assert (run.results["rounds"], run.results["steps"]) == (0, 0)


def test_a_method_without_rounds_is_compared_and_reported(tmp_path):
    settings = {"seeds": 1, "rounds": 1, "workers": 1, "device": "cpu"}
    with warnings.catch_warnings(record=True, action="always") as said:
        found = unskew.compare(vectors(), out=tmp_path, methods=["fedavg", Ridge], **settings)
    assert not [w for w in said if "failed" in str(w.message)]
    assert found.rows[1]["own"] > 0.5
    assert "own_methods:Ridge" in (tmp_path / "report.html").read_text()


def test_a_closing_exchange_changes_the_selected_round_before_it_is_tested(tmp_path):
    data = vectors((40, 80))
    settings = {"backbone": nn.Identity(), **ALL_FOR_TRAINING}
    plain = train(tmp_path / "plain", data, method="fedavg", **settings).model()
    run = train(tmp_path / "recentred", data, method=Recentred, **settings)
    x = torch.from_numpy(np.concatenate([x for x, _ in data.values()]))
    for client in (None, "a"):
        torch.testing.assert_close(run.model(client)(x), plain(x) - plain(x).mean(0))


def test_an_opening_exchange_is_not_repeated_on_resuming(tmp_path):
    openings = []

    def count(server, total, each, rng):
        openings.append(total["labels/counts"].tolist())
        return server

    def stop(record):
        raise KeyboardInterrupt

    parts = {"labels/counts": Part("sum", counts=True)}
    counting = Exchange(
        "count", parts, reply=lambda r: ({}, {"labels/counts": r.class_counts}), update=count
    )
    method = declaring(opening=[counting], round=Exchange("train", {"": Part("mean")}))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, method=method, callback=stop, **ALL_FOR_TRAINING)
    with warnings.catch_warnings(action="ignore"):  # the list in its closure has changed
        unskew.resume(tmp_path, vectors(), method=method)
    assert openings == [[40, 40, 40]]


@pytest.mark.parametrize(
    ("exchanges", "message"),
    [
        (
            lambda: {"round": Exchange("train", {"head.": Part("mean", "head")})},
            r"sent 'extractor.0.weight' in the exchange 'train', which declares no part",
        ),
        (
            lambda: {"opening": [Exchange("o", {}, measure=lambda m, b: {"x/sum": b.x.sum()})]},
            "add 'x/' to the exchange's parts",
        ),
        (lambda: {"opening": [Exchange("o", {"": Part("sum")})]}, "only in the round"),
        (lambda: {"round": Exchange("train", {"": Part("mean", counts=True)})}, "a consent"),
        (lambda: {"round": Exchange("train", {"": "mean"})}, "must be of the type Part"),
        (lambda: {"opening": Exchange("o", {})}, "`opening` must be a list of Exchange"),
        (lambda: round_with(measure=lambda m, b: {"x": b.x.sum()}), "sent 'x' in the exchange"),
        (lambda: round_with(measure=lambda m, b: b.x), "`measure` must give a dictionary"),
        (lambda: round_with(reply=lambda a, b, c: 0), r"must be a function of \(result\)"),
        (lambda: round_with(reply=lambda r: r.weights), r"two dictionaries: \(kept, sent\)"),
        (lambda: round_with(reply=lambda r: ({"a/b": 1.0}, r.weights)), "gave float for 'a/b'"),
        (lambda: round_with(reply=lambda r: ({"ema": r.class_counts}, r.weights)), "'stats/ema'"),
        (lambda: round_with(reply=lambda r: ({}, {})), "holds nothing of the part ''"),
        (lambda: round_with(update=lambda *_: None), "`update` must give a dictionary"),
        (lambda: round_with(update=lambda *_: {}), "dropped the weight"),
        (
            lambda: round_with(update=lambda s, *_: s | {"head.weights": s["head.weight"]}),
            "Did you mean 'head.weight'",
        ),
        (
            lambda: {
                "round": Exchange(
                    "train",
                    {"": Part("mean"), "labels/counts": Part("sum", counts=True)},
                    measure=lambda m, b: {"labels/counts_of_pixels": b.x.sum(0)},
                )
            },
            "sent 'labels/counts_of_pixels'",
        ),
        (lambda: {"round": Exchange("train", {"x/": Part("sum")})}, r"as in Part\('sum', 'x'\)"),
        (lambda: {"round": Exchange("train", {"": Part("median")})}, "not by 'median'"),
        (lambda: {"opening": [Exchange("o", {})], "closing": [Exchange("o", {})]}, "'o' is taken"),
        (
            lambda: {"opening": [Exchange("o", {}, reply=lambda r: (r.weights, {}))]},
            "which is a shared weight",
        ),
    ],
)
def test_a_fault_in_a_declaration_is_named(tmp_path, exchanges, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, method=declaring(**exchanges()))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b: b.cross_entropy(m(b.x)), "must give a dictionary"),
        (lambda m, b: {"fit": m(b.x)}, "'fit' must be one number"),
    ],
)
def test_a_fault_in_a_loss_is_named(tmp_path, loss, message):
    method = type("Own", (unskew.Method,), {"phases": lambda *_: [unskew.Phase("p", loss)]})
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, method=method)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"phase": lambda *_: []}, "Own.phase is no hook.*Did you mean `phases`"),
        ({"measure": lambda *_: {}}, "Pass it to an Exchange"),
        ({"is_private": lambda *_: False}, "`is_private` is true of no weight"),
        ({"exchanges": lambda _: Exchanges(), "phases": lambda *_: []}, "`phases` never trains"),
    ],
)
def test_a_function_that_has_no_effect_is_pointed_out(tmp_path, functions, message):
    with pytest.warns(unskew.UnskewWarning, match=message):
        train(tmp_path, method=type("Own", (unskew.Method,), functions), rounds=1)


@pytest.mark.parametrize("method", [*FOR_VECTORS, Ridge, Recentred])
def test_a_sound_method_draws_no_such_warning(tmp_path, method):
    stages = make_runtime(tmp_path, method=method).stages
    with warnings.catch_warnings(record=True, action="always") as said:
        stages.warn_of_slips()
    assert not said


def test_private_state_may_hold_one_tensor_under_two_names(tmp_path):
    def reply(result):
        return dict.fromkeys(["a/counts", "b/counts"], result.class_counts), result.weights

    runtime = make_runtime(tmp_path, method=declaring(**round_with(reply=reply)))
    play_round(runtime, runtime.initial, 1)
    kept = Snapshots(runtime.folder.client("a")).read(1)
    assert kept["a/counts"].tolist() == kept["b/counts"].tolist() == [20, 20, 20]


def test_a_private_weight_is_not_among_the_shared_ones(tmp_path):
    def send_all(result):
        return {}, result.weights

    method = declaring(round=Exchange("train", {"": Part("mean")}, reply=send_all))
    method.is_private = lambda self, name: name == "head.bias"
    with pytest.raises(unskew.InputError, match=r"sent 'head.bias'"):
        train(tmp_path, method=method)


def test_a_subclass_of_dfl_may_override_merge_and_reply(tmp_path):
    seen = []

    class Noting(METHODS["dfl"]):
        def reply(self, weights, private, class_counts):
            kept, sent = super().reply(weights, private, class_counts)
            return kept, sent | {"note/examples": class_counts.sum()}

        def merge(self, server, updates, rng):
            seen.append([int(update.tensors["note/examples"]) for update in updates])
            return super().merge(server, updates, rng)

    for name, method in {"noting": Noting, "dfl": "dfl"}.items():
        train(tmp_path / name, vectors((30, 45)), method=method, **ALL_FOR_TRAINING)
    assert seen == [[30, 45]] * 3
    assert_same(stored_weights(tmp_path / "noting"), stored_weights(tmp_path / "dfl"))


def likeness(tensors, examples):
    """The highest correlation of any example with any stretch of any tensor."""

    def unit(rows):
        rows = rows.double() - rows.double().mean(1, keepdim=True)
        return nn.functional.normalize(rows, dim=1)

    stretches = torch.cat([v.flatten().double() for v in tensors]).unfold(0, examples.shape[1], 1)
    return float((unit(stretches) @ unit(examples).T).abs().max())


class Smuggling(unskew.Method):
    """Sends an image in place of the first values of a weight."""

    def reply(self, weights, private, class_counts):
        weights["extractor.0.weight"].view(-1)[:] = torch.from_numpy(
            images((37,))["a"][0][5] / 255
        ).flatten()[:162]
        return {}, weights


@pytest.mark.parametrize("method", [*sorted(METHODS.keys() - SILENT), Smuggling])
def test_no_message_holds_an_image(tmp_path, method):
    data = images((37, 37))
    runtime = make_runtime(tmp_path, data, method=method, backbone="tiny", image_size=8)
    server = runtime.method.start(runtime.initial) | {"all/examples": torch.tensor(74)}
    _, first, server = play_round(runtime, server, 1)
    messages, second, _ = play_round(runtime, server, 2)
    sent = [*messages.values(), *(reply.tensors for reply in (*first, *second))]
    x = torch.from_numpy(np.concatenate([x for x, _ in data.values()]))
    # The first 64 values of each image, whether its channels come first or last.
    starts = torch.cat([x.flatten(1), x.movedim(-1, 1).flatten(1)])[:, :64]
    closest = max(likeness(tensors.values(), starts) for tensors in sent)
    assert (closest > 0.99) == (method is Smuggling)
