import pytest
import torch
from toy import assert_same, images, stored_weights, train

import unskew
from unskew.methods import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.filterwarnings("error:Cannot stack")
@pytest.mark.parametrize("executor", ["clients", "stacked"])
@pytest.mark.parametrize("method", METHODS)
def test_cuda_agrees_with_the_cpu(tmp_path, method, executor):
    settings = {"method": method, "backbone": "tiny", "image_size": 8, "precision": "float64"}
    settings |= {"restyle": method != "pooled", "executor": executor}
    for device in ("cpu", "cuda"):
        train(tmp_path / device, images([30] * 4), device=device, **settings)
    assert_same(stored_weights(tmp_path / "cpu"), stored_weights(tmp_path / "cuda"), 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "small", "executor": "clients"},
        {"backbone": "small", "executor": "stacked"},
        {"backbone": "cnn", "executor": "stacked", "precision": "bfloat16"},
        {"backbone": "resnet18", "pretrained": False},
        {"backbone": "test_vit", "pretrained": False},
    ],
    ids=str,
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, settings):
    def stop(record):
        raise KeyboardInterrupt

    data = images([200] * 4, side=64)
    settings = settings | {"device": "cuda", "image_size": 64, "lr": 0.003, "select": "last"}
    train(tmp_path / "whole", data, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", data, callback=stop, **settings)
    unskew.resume(tmp_path / "broken", data)
    assert_same(stored_weights(tmp_path / "whole"), stored_weights(tmp_path / "broken"))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_frozen_trunk_trains_predicts_and_adapts(tmp_path):
    data = images([90] * 4, side=16)
    trunk = torch.nn.Sequential(torch.nn.AvgPool2d((1, 16)), torch.nn.Flatten())
    settings = {"backbone": trunk, "freeze": True, "image_size": 16, "diagnostics": True}
    run = train(tmp_path / "run", data, device="cuda", **settings)
    x, y = data["a"]
    labels = [row["label"] for row in unskew.predict(run, x, client="a", device="cuda")]
    assert labels == list(map(str, y))
    newcomer = images([30] * 5, side=16)["e"]
    adapted = unskew.adapt(run, newcomer, client="e", out=tmp_path / "new", device="cuda")
    assert unskew.evaluate(adapted, newcomer, client="e", device="cuda")["mean"]["accuracy"] > 0.6
