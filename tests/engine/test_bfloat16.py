"""Features in bfloat16. Any processor can imitate its instructions, so these run everywhere."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from toy import images

import unskew
from unskew.config.settings import Settings
from unskew.data import load_federation
from unskew.encoders.bfloat16 import HalvingMaxPool, InBfloat16, has_bfloat16
from unskew.encoders.layers import SeveralLayers
from unskew.encoders.pretrained import timm_backbone
from unskew.engine.client import features
from unskew.engine.client.inputs import Hardware
from unskew.workflows.choose_settings import choose_settings

CPU = torch.device("cpu")
IS_OFFERED = has_bfloat16(CPU)


def offer(monkeypatch, is_offered):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_offered})


@pytest.fixture
def trunk():
    return SeveralLayers(timm_backbone("test_resnet", 32, False, None), [2]).eval()


@given(st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_halving_gives_the_values_of_max_pooling(height, width, channels_last):
    x = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    x = x.to(memory_format=torch.channels_last) if channels_last else x
    before = x.clone()
    assert torch.equal(HalvingMaxPool()(x), nn.MaxPool2d(3, 2, 1)(before))
    assert torch.equal(x, before)


def test_only_that_pooling_is_replaced_and_the_trunk_is_left_as_it_was():
    trunk = nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 2))
    halved = InBfloat16(trunk)
    assert [type(layer) for layer in halved.trunk[1:]] == [HalvingMaxPool, nn.MaxPool2d]
    assert (trunk[0].weight.dtype, type(trunk[1])) == (torch.float32, nn.MaxPool2d)


def test_each_precision_has_a_cache_of_its_own_and_they_nearly_agree(trunk):
    federation = load_federation(images((20,)), Settings(image_size=32))
    exact, halved = (
        features.embed(federation, trunk, Hardware(CPU, precision)).clients["a"].train.inputs()
        for precision in ("float32", "bfloat16")
    )
    assert 1e-4 < np.linalg.norm(halved - exact) / np.linalg.norm(exact) < 0.03


@pytest.mark.parametrize(
    ("values", "is_offered", "expected"),
    [
        ({"preset": "quick"}, True, "bfloat16"),
        ({"preset": "quick"}, False, "float32"),
        ({"preset": "quick", "feature_precision": "float32"}, True, "float32"),
        ({"preset": "quick", "backbone": "resnet50"}, True, "float32"),
        ({"backbone": "resnet18", "freeze": True, "precision": "bfloat16"}, True, "float32"),
    ],
)
def test_it_takes_the_setting_and_the_hardware(monkeypatch, values, is_offered, expected):
    offer(monkeypatch, is_offered)
    settings = choose_settings(values | {"device": "cpu"}).settings
    assert Hardware.for_trunk(settings).precision == expected


@pytest.mark.parametrize(("values", "expected"), [({}, "mps"), ({"device": "cpu"}, "cpu")])
def test_a_frozen_trunk_takes_apples_gpu_unless_told_otherwise(monkeypatch, values, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Hardware.for_trunk(Settings(**values)).device.type == expected


@pytest.fixture
def settings(tmp_path, monkeypatch, trunk):
    offer(monkeypatch, True)
    save_file(trunk.backbone.network.state_dict(), weights := tmp_path / "weights.safetensors")
    network = {"backbone": "test_resnet", "weights": weights, "image_size": 32, "freeze": True}
    quiet = {"out": tmp_path / "run", "device": "cpu", "diagnostics": False}
    return network | quiet | {"feature_precision": "bfloat16"}


def test_resuming_on_hardware_without_it_says_so(settings, monkeypatch):
    def interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unskew.train(images(), method="fedavg", rounds=2, callback=interrupt, **settings)
    offer(monkeypatch, False)
    with pytest.warns(unskew.UnskewWarning, match="in bfloat16, and this machine gives float32"):
        unskew.resume(settings["out"], images())


def test_jobs_compute_features_in_the_precision_of_the_run(settings, monkeypatch):
    """The jobs see this machine as it is, and the run is told the opposite."""
    offer(monkeypatch, not IS_OFFERED)
    find = features._features
    monkeypatch.setattr(features, "_features", lambda x, _, *others: find(x, None, *others))
    assert unskew.train(images(), preset="quick", spread="local:1", **settings).clients


def test_predictions_use_the_features_that_the_run_trained_on(settings):
    source = images((40, 40))
    run = unskew.train(source, preset="quick", **settings)
    x = load_federation(source, Settings(image_size=32)).clients["a"].train.inputs()[:4]
    rows = unskew.predict(run, x, device="cpu")
    found = [[row[f"p_{name}"] for name in run.classes] for row in rows]
    frozen, head = run.model()
    with torch.no_grad():
        halved = InBfloat16(frozen)(torch.tensor(x).movedim(-1, 1) / 255)
        np.testing.assert_allclose(found, head(halved).softmax(1), atol=1e-4)
        assert not torch.allclose(halved, frozen(torch.tensor(x).movedim(-1, 1) / 255))
