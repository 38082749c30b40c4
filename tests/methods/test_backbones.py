import pytest
import timm
import torch
from by_hand import make_runtime, play_round
from safetensors.torch import save_file
from torch import nn
from toy import assert_same, images, stored_weights, train, vectors

import unskew
from unskew.methods import METHODS


class Tied(nn.Module):
    """One layer under two names, and one weight in two layers."""

    def __init__(self):
        super().__init__()
        self.whole = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        self.body = nn.Sequential(*self.whole)
        self.again = nn.Linear(6, 6)
        self.again.weight = self.whole[0].weight

    def forward(self, x):
        return self.again(self.body(x).relu())


@pytest.mark.filterwarnings("error:Cannot stack")
@pytest.mark.parametrize(
    "method", sorted(METHODS.keys() - {"dfl-linear", "local-linear", "fdse", "fedfa"})
)
def test_tied_weights_train_as_one_on_both_executors(tmp_path, method):
    settings = {"method": method, "backbone": Tied, "precision": "float64", "batch_size": 8}
    settings |= {"local_steps": 2, "stack_size": 4, "rounds": 2}
    for executor in ("clients", "stacked"):
        train(tmp_path / executor, vectors([40] * 3), executor=executor, **settings)
    weights = stored_weights(tmp_path / "stacked")
    assert_same(stored_weights(tmp_path / "clients"), weights, 1e-7)
    names = ("whole.0.weight", "body.0.weight", "again.weight")
    first, *others = (weights[f"clients/a/model.safetensors:extractor.{n}"] for n in names)
    assert all(first.equal(other) for other in others)


@pytest.mark.filterwarnings("ignore:No site has validation")
def test_fedbn_sends_a_batchnorm_layer_under_none_of_its_names(tmp_path):
    runtime = make_runtime(tmp_path, method="fedbn", backbone=Tied)
    _, (reply, _), _ = play_round(runtime, runtime.method.start(runtime.initial), 1)
    layers = {name.rpartition(".")[0].removeprefix("extractor.") for name in reply.tensors}
    assert layers == {"whole.0", "body.0", "again", "head"}


def test_a_transformers_file_of_weights_fits_another_image_size(tmp_path):
    published, file = timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors"
    save_file(published, file)
    settings = {"backbone": "test_vit", "weights": file, "image_size": 32, "freeze": True}
    trunk = train(tmp_path / "run", images(), method="fedavg", **settings).model()[0].network
    assert trunk.pos_embed.shape[1] == 1 + (32 // 16) ** 2 < published["pos_embed"].shape[1]
    assert torch.equal(trunk.blocks[0].mlp.fc1.weight, published["blocks.0.mlp.fc1.weight"])

    del published["norm.bias"]
    save_file(published, file)
    with pytest.raises(unskew.InputError, match=r"lacks 'norm.bias'"):
        train(tmp_path / "incomplete", images(), **settings)
