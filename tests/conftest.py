import os
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

from unskew.encoders.backbones import tiny

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNSKEW_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("policy")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("ledgers")))
        yield


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Else a test would depend on those before it, and on the luck of the privacy noise."""
    torch.manual_seed(0)
    system = SimpleNamespace(urandom=random.Random(0).randbytes)
    monkeypatch.setattr("unskew.privacy.gaussian.os", system)


@pytest.fixture(scope="session")
def trunk(tmp_path_factory):
    """The settings of a small backbone with weights, in place of a pretrained one."""
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("trunk") / "trunk.safetensors"
    save_file(tiny((8, 8, 3), 1).state_dict(), file)
    return {"backbone": "tiny", "weights": str(file), "image_size": 8}


@pytest.fixture(scope="session")
def segmenting(tmp_path_factory):
    """The settings of a short segmentation, on a small backbone with random weights."""
    import timm

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("maps") / "trunk.safetensors"
    save_file(timm.create_model("test_resnet", num_classes=0).state_dict(), file)
    network = {"backbone": "test_resnet", "weights": str(file), "image_size": 56}
    training = {"rounds": 2, "local_steps": 30, "lr": 0.01, "feature_precision": "float32"}
    return network | training | {"workers": 1, "device": "cpu", "diagnostics": False}
