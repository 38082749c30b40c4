"""Backbones from a hub's folder, and features from several of their layers."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from toy import assert_same, images, train

import unskew
from unskew.models.hub import HubModel
from unskew.models.stages import SeveralLayers

SMALL = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
CONFIGS = {
    "dinov2": {**SMALL, "image_size": 16, "mlp_ratio": 1},
    "vit": {**SMALL, "image_size": 16, "intermediate_size": 8},
    "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8, 8], "depths": [1, 1, 1]},
}
QUICK = {"method": "dfl-linear", "image_size": 16}


def published(folder, kind="dinov2"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "crop_size": {"height": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return model


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", CONFIGS)
def test_features_are_those_of_the_library_and_the_run_outlives_the_folder(tmp_path, kind):
    model, x = published(tmp_path / "model", kind), torch.rand(2, 3, 16, 16)
    train(tmp_path / "run", images(), backbone=f"hf:{tmp_path / 'model'}", **QUICK)
    shutil.rmtree(tmp_path / "model")
    output = model((x - 0.5) / 0.25)
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    assert_same([unskew.load(tmp_path / "run").model("a")[0](x)], [expected], 1e-5)


def test_a_timm_folder(tmp_path):
    model, x = timm.create_model("test_resnet", num_classes=0).eval(), torch.rand(2, 3, 16, 16)
    inputs = {
        "input_size": [3, 16, 16],
        "interpolation": "bicubic",
        "mean": [0] * 3,
        "std": [2] * 3,
    }
    config = {"architecture": "test_resnet", "pretrained_cfg": inputs}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    run = train(tmp_path / "run", images(), backbone=str(folder), method="dfl-linear")
    assert run.input_shape == (3, 16, 16)
    assert_same([run.model()[0](x)], [model(x / 2)], 1e-5)


def test_features_of_a_transformers_model_are_cached(tmp_path, monkeypatch):
    published(tmp_path / "model")
    monkeypatch.setenv("UNSKEW_CACHE", str(tmp_path / "cache"))
    for name in ("first", "second"):
        train(tmp_path / name, images(), backbone=f"hf:{tmp_path / 'model'}", layers=[1], **QUICK)
    assert len(list((tmp_path / "cache" / "features").iterdir())) == 1


def test_a_stored_run_on_a_transformers_model_still_opens():
    """transformers has renamed weights between releases. If it does so again, migrate them."""
    folder = Path(__file__).parent / "dinov2-run"
    x = torch.linspace(0, 1, 768).reshape(1, 3, 16, 16)
    expected = json.loads((folder / "expected.json").read_text())
    assert unskew.load(folder).model()(x)[0].tolist() == pytest.approx(expected, abs=1e-2)


def test_a_repositorys_code_never_runs(tmp_path):
    published(folder := tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    train(tmp_path / "known", images(), backbone=f"hf:{folder}", **QUICK)
    edit_config(folder, model_type="homemade")
    with pytest.raises(unskew.InputError, match="own code is never run"):
        train(tmp_path / "unknown", images(), backbone=f"hf:{folder}", **QUICK)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "are pickles"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot read the weights"),
        (lambda f: (f / "config.json").write_text("[]"), "no config.json of a timm"),
        (lambda f: (f / "config.json").unlink(), "no config.json of a timm"),
        (lambda f: edit_config(f, num_hidden_layers=4), "they lack"),
        (lambda f: edit_config(f, hidden_size=16), "weights are not for"),
        (lambda f: edit_config(f, model_type="bert"), "not a model of images"),
        (shutil.rmtree, "neither a folder nor a hub name"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, damage, complaint):
    published(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(unskew.InputError, match=complaint):
        train(tmp_path / "run", images(), backbone=f"hf:{tmp_path / 'model'}", **QUICK)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize("preset", ["quick", "accurate"])
def test_without_a_network_the_first_download_says_what_to_do(tmp_path, monkeypatch, preset):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(unskew.UnskewError, match=r"Without a network, .* --(weights|backbone)"):
        train(tmp_path / "run", images(), preset=preset)


def test_a_stored_description_cannot_name_files_or_code(tmp_path):
    published(tmp_path)
    hub = HubModel.of(f"hf:{tmp_path}")
    smuggled = hub.arguments | {"_attn_implementation": "owner/kernel"}
    backbone = hub.model_copy(update={"arguments": smuggled}).backbone(16, False, None)
    assert backbone.network.model.config._attn_implementation == "sdpa"


def test_layers_are_pooled_scaled_and_joined():
    first, second = nn.Conv2d(1, 2, 1, bias=False), nn.Conv2d(2, 1, 1, bias=False)
    first.weight.data = torch.tensor([3.0, 4]).reshape(2, 1, 1, 1)
    second.weight.data = -torch.ones(1, 2, 1, 1)
    backbone = nn.Sequential(first, second, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.tensor([[[[1.0, 3.0]]]])
    for layers in ([1], [-2], [1, -2]):
        features = SeveralLayers(backbone, layers)(x)[0]
        assert features.tolist() == pytest.approx([0.6 * 2**0.5, 0.8 * 2**0.5, -1])
    for layer in (0, 3, -3):
        with pytest.raises(unskew.InputError, match="has 2 stages"):
            SeveralLayers(backbone, [layer])


@pytest.mark.parametrize("kind", CONFIGS)
def test_layers_of_a_transformers_model_at_another_size(tmp_path, kind):
    published(tmp_path, kind)
    backbone = HubModel.of(f"hf:{tmp_path}").backbone(24, True, None).eval()
    assert SeveralLayers(backbone, [2, 3])(torch.rand(2, 3, 24, 24)).shape == (2, 24)
