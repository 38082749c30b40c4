import numpy as np
import pytest
import torch
from toy import assert_same, changed, images, stored_weights, train, vectors

import unskew
from unskew.encoders.adapters import Adapted
from unskew.encoders.normalisation import standardise_images
from unskew.inputs import InputSpec
from unskew.methods import styles
from unskew.methods.exchange import LocalResult
from unskew.methods.information import CKA, whitened_cka
from unskew.runs.storage import read_tensors
from unskew.tensors import section
from unskew.workflows.choose_settings import choose_settings


def batch_of(x, noise=None, **fields):
    noise = torch.randn(len(x), styles.NOISE) if noise is None else noise
    y = torch.zeros(len(x), dtype=torch.long)
    return unskew.Batch(x, y, torch.ones(3), fields.pop("message", {}), {}, noise, **fields)


def style_of(x):
    exchange = styles.exchange()
    measured = exchange.measure(None, batch_of(x))
    return exchange.reply(LocalResult({}, {}, {}, measured, torch.ones(3), dict))


def moments(x):
    columns = x.movedim(1, 0).flatten(1)
    return columns.mean(1), columns.cov(correction=0)


def test_restyled_images_take_the_mean_and_the_covariance_of_a_peers_colours(monkeypatch):
    monkeypatch.setattr(styles, "STYLE_FLOOR", 0)
    ours = torch.rand(20, 3, 8, 8)
    theirs = torch.einsum("ij,njhw->nihw", torch.rand(3, 3), torch.rand(20, 3, 8, 8)) + 1
    message = {name: value[None] for name, value in style_of(theirs)[1].items()}
    batch = batch_of(ours, message=message, private=style_of(ours)[0])
    torch.testing.assert_close(
        moments(styles.restyled(batch, 1)[0]), moments(theirs), atol=1e-4, rtol=0
    )
    assert styles.restyled(batch, 0) == (ours, None)


def test_only_the_given_share_of_inputs_is_restyled():
    ours = torch.tensor([[0.0], [2.0]])
    message = {name: value[None] for name, value in style_of(ours + 10)[1].items()}
    coins = torch.tensor([[0.0, -1.0], [0.0, 1.0]])
    batch = batch_of(ours, coins, message=message, private=style_of(ours)[0])
    assert styles.restyled(batch, 0.5)[0].flatten().tolist() == pytest.approx([10, 2])


def test_whitening_finds_a_faint_trace_that_plain_cka_misses():
    cause, labels = torch.randn(256, 1), torch.arange(256) % 2
    features = torch.cat([torch.randn(256, 7), 0.1 * cause], 1)
    assert CKA(8)(features, cause, labels) < 0.04
    assert whitened_cka(features, cause, labels) > 0.15
    assert abs(whitened_cka(features[:, :7], cause, labels)) < 0.03


def test_the_class_alone_is_no_dependence():
    labels = torch.arange(256) % 2
    features, cause = torch.randn(2, 256, 3) + 5 * labels[:, None]
    assert abs(whitened_cka(features, cause, labels)) < 0.03


def test_the_invariant_branch_is_one_function_at_every_client_and_ignores_a_colour_cast(tmp_path):
    settings = {"backbone": "tiny", "image_size": 8, "methods": {"dfl": {"personal_rounds": 0}}}
    run = train(tmp_path, images((60, 60)), **settings)
    a, b = (read_tensors(tmp_path / "clients" / name / "model.safetensors") for name in "ab")
    shared = read_tensors(tmp_path / "shared.safetensors")
    for part in ("extractor.", "head."):
        assert_same(section(a, part), section(shared, part))
        assert_same(section(b, part), section(shared, part))
    assert changed(section(a, "specific."), section(b, "specific."))

    torch.manual_seed(0)
    model, x = run.model(), torch.rand(4, 3, 8, 8)
    cast = x * torch.tensor([0.7, 1.0, 0.9])[:, None, None] + 0.1
    torch.testing.assert_close(model(cast), model(x), atol=0.01, rtol=0)


def test_a_users_backbone_may_view_its_standardised_inputs(tmp_path):
    class Flat(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.view(len(x), -1))

    run = train(tmp_path, images(), backbone=Flat(3 * 8 * 8, 4), image_size=8)
    assert run.model()(torch.rand(2, 3, 8, 8)).shape == (2, len(run.classes))


def test_merging_an_adapter_keeps_the_standardising():
    trunk = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.Flatten())
    adapted, x = Adapted(trunk, None, 1), torch.rand(2, 3, 4, 4)
    adapted.register_forward_pre_hook(standardise_images)
    torch.testing.assert_close(adapted.merged()(x), adapted(x))
    assert not torch.allclose(trunk(x), adapted(x))


@pytest.mark.parametrize(
    ("rounds", "given", "expected"), [(1, None, 0), (30, None, 15), (300, None, 30), (2, 40, 40)]
)
def test_fine_tuning_takes_half_of_the_rounds_unless_told(rounds, given, expected):
    values = {"backbone": "mlp", "rounds": rounds, "methods": {"dfl": {"personal_rounds": given}}}
    built = choose_settings(values).build(InputSpec((6,)), 3)
    assert built.method.personal_rounds == expected


@pytest.mark.parametrize(
    ("share_of_guessing", "moved"), [(0, 8), (0.5, 4), (0.7, 1.6), (0.85, 0), (3, 0)]
)
def test_a_specific_branch_follows_its_peers_as_far_as_the_shared_one_explains_its_data(
    share_of_guessing, moved
):
    run_config = choose_settings({"backbone": "mlp"})
    built = run_config.build(InputSpec((6,)), 3)
    weights = {name: torch.zeros_like(value) for name, value in built.network.state_dict().items()}
    losses = {"train/invariant": share_of_guessing * np.log(3)}
    result = LocalResult(weights, {}, {}, {}, torch.ones(3), dict, losses=losses)
    kept, sent = built.method.exchanges().round.reply(result)
    start = built.method.assemble(kept, {name: value + 8 for name, value in sent.items()})
    assert start["specific.head.bias"].tolist() == pytest.approx([moved] * 3)


def test_where_sites_contradict_each_other_the_specific_branch_takes_over(tmp_path):
    parts = np.split(vectors((600,))["a"][0], 3)
    source = {f"s{k}": (x, (x[:, :3].argmax(1) + k) % 3) for k, x in enumerate(parts)}
    scores = train(tmp_path, source, rounds=10).results["accuracy"]
    assert scores["own"] > 0.85
    assert scores["shared"] < 0.55


def test_the_shared_model_reads_colours_that_no_client_trained_on(tmp_path):
    settings = {"backbone": "tiny", "skew": "ink", "clients": 6, "image_size": 12}
    settings |= {"hold_out": "client-5", "rounds": 8, "lr": 0.1, "augment": []}
    unseen = {
        method: train(tmp_path / method, "demo", method=method, **settings).results["accuracy"][
            "unseen"
        ]
        for method in ("dfl", "fedavg")
    }
    assert unseen["dfl"] > max(0.6, unseen["fedavg"] + 0.2)


def test_an_option_of_the_alternating_method_selects_it(tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="Only dfl-alternating has the options"):
        run = train(tmp_path / "old", methods={"dfl": {"peers": 0}})
    train(tmp_path / "named", method="dfl-alternating", methods={"dfl-alternating": {"peers": 0}})
    assert_same(stored_weights(tmp_path / "old"), stored_weights(tmp_path / "named"))
    assert unskew.load(run.path).model("a")(torch.zeros(2, 6)).shape == (2, 3)


def test_knowing_the_commonest_class_is_nothing_in_common(tmp_path):
    rng = np.random.default_rng(0)
    noise = {n: (rng.normal(size=(400, 2)).astype("f"), np.arange(400) % 20 == 0) for n in "abc"}
    run = train(tmp_path, noise, width=0.05, rounds=6, select="last", metric="accuracy")
    assert run.model("a").specific.blend < 0.01
