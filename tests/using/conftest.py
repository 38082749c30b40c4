import pytest
import timm
import torch
from safetensors.torch import save_file
from using.sites import images, train, vectors, write_site


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """A few labels are wrong, so that no accuracy is a trivial 1."""
    root = tmp_path_factory.mktemp("sites")
    for seed, name in enumerate(["leeds", "porto"]):
        x, y = images(80, seed, brightness=60 * seed, side=20)
        y[:20] = y[:20][::-1].copy()
        write_site(root / name, x, y)
    return root


@pytest.fixture(scope="session")
def run(sites, tmp_path_factory):
    return train(sites, tmp_path_factory.mktemp("run"), backbone="tiny", image_size=16, rounds=4)


@pytest.fixture(scope="session")
def vector_run(tmp_path_factory):
    source = {name: vectors(200, seed) for seed, name in enumerate("ab")}
    settings = {"width": 0.1, "rounds": 3, "metric": "accuracy"}
    return train(source, tmp_path_factory.mktemp("vector-run"), **settings)


@pytest.fixture(scope="session")
def timm_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "test_resnet.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path


@pytest.fixture(scope="session")
def frozen(timm_weights):
    return {"backbone": "test_resnet", "weights": timm_weights, "freeze": True, "image_size": 32}


@pytest.fixture(scope="session")
def frozen_run(sites, frozen, tmp_path_factory):
    return train(sites, tmp_path_factory.mktemp("frozen-run"), **frozen)
