"""What happens to a published backbone when the hub is out of reach."""

import socket

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from using.sites import images, write_site

import unskew

QUIET = {"workers": 1, "diagnostics": False}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A port in the hub's place, which refuses until it is told to listen, and an empty cache."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("UNSKEW_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        write_site(tmp_path / "sites" / "a", *images(20, seed=0))
        yield port


@pytest.mark.parametrize("network", ["refuses", "is silent", "is switched off"])
@pytest.mark.parametrize(
    ("settings", "way_out"),
    [({}, "--weights FILE"), ({"preset": "accurate"}, "--backbone hf:./FOLDER")],
)
def test_one_line_says_what_to_do_before_any_image_is_decoded(
    hub, tmp_path, monkeypatch, network, settings, way_out
):
    if network == "is silent":
        hub.listen()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", network == "is switched off")
    with pytest.raises(
        unskew.UnskewError, match=f"^Cannot download.*{way_out}.*--backbone small.*$"
    ):
        unskew.train("sites", **settings)
    assert not (tmp_path / "cache" / "images").exists()
    assert not (tmp_path / "runs").exists()


def test_both_ways_out_work(hub):
    save_file(timm.create_model("resnet18").state_dict(), "own.safetensors")
    run = unskew.train("sites", out="solved", weights="own.safetensors", image_size=32, **QUIET)
    assert run.model()[0](torch.zeros(1, 3, 32, 32)).shape[1] > 512  # the preset's stages
    run = unskew.train("sites", out="trained", method="dfl", rounds=1, **QUIET)
    assert run.input_shape == (3, 32, 32)


def test_cached_weights_need_no_hub(hub, tmp_path):
    repository, commit = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, snapshot / "model.safetensors")
    run = unskew.train("sites", out="run", backbone="test_resnet", image_size=16, **QUIET)
    assert next(run.model()[0].parameters()).equal(weights["conv1.0.weight"])
