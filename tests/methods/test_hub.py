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
from unskew.encoders.hub import HubModel
from unskew.encoders.layers import SeveralLayers

SMALL = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
CONFIGS = {
    "dinov2": {**SMALL, "image_size": 16, "mlp_ratio": 1},
    "vit": {**SMALL, "image_size": 16, "intermediate_size": 8},
    "resnet": {"embedding_size": 4, "hidden_sizes": [4, 8, 8], "depths": [1, 1, 1]},
}
CLASSIFIERS = {
    "beit": CONFIGS["vit"],
    "data2vec-vision": CONFIGS["vit"],
    "cvt": {"embed_dim": [4, 4, 8], "num_heads": [1, 1, 1], "depth": [1, 2, 3]},
    "poolformer": {"hidden_sizes": [4, 4, 4, 8], "depths": [1] * 4},
}
SIZE = {"height": 16, "width": 16}
QUICK = {"method": "dfl-linear", "image_size": 16}


def published(folder, kind="dinov2"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    transformers.ViTImageProcessor(size=SIZE, **scaling).save_pretrained(folder)
    return model


def edit_config(folder, name="config.json", **changes):
    file = folder / name
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_processor(folder, **changes):
    edit_config(folder, "preprocessor_config.json", **changes)


def backbone_of_a_run(folder):
    """As a run on the model in `folder` gives it, once that is gone."""
    train(folder.parent / "run", images(), backbone=f"hf:{folder}", method="dfl-linear")
    shutil.rmtree(folder)
    return unskew.load(folder.parent / "run").model("a")[0]


def network_input(backbone, colour):
    seen = []
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    backbone(torch.tensor(colour).view(1, 3, 1, 1).expand(1, 3, 16, 16) / 255)
    return seen[0][0, :, 8, 8].tolist()


@pytest.mark.parametrize("kind", CONFIGS)
def test_features_are_those_of_the_library_and_the_run_outlives_the_folder(tmp_path, kind):
    model, x = published(tmp_path / "model", kind), torch.rand(2, 3, 16, 16)
    train(tmp_path / "run", images(), backbone=f"hf:{tmp_path / 'model'}", **QUICK)
    shutil.rmtree(tmp_path / "model")
    output = model((x - 0.5) / 0.25)
    expected = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    assert_same([unskew.load(tmp_path / "run").model("a")[0](x)], [expected], 1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("ViT", {}, [1, -0.2, -0.6]),  # the class's own mean and deviation, of a half
        ("ViT", {"do_rescale": False, "do_normalize": False}, [255, 102, 51]),
        ("ViT", {"rescale_factor": 1 / 51, "image_mean": 1, "image_std": 2}, [2, 0.5, 0]),
        ("MobileViT", {"size": {"shortest_edge": 16}, "crop_size": SIZE}, [0.2, 0.4, 1]),
        ("EfficientNet", {"include_top": True}, [2, -0.4, -1.2]),  # it divides twice
    ],
)
def test_pixels_are_scaled_as_by_the_models_processor(tmp_path, kind, options, expected):
    published(folder := tmp_path / "model")
    processor = getattr(transformers, f"{kind}ImageProcessor")
    processor(**{"size": SIZE} | options).save_pretrained(folder)
    seen = network_input(backbone_of_a_run(folder), [255, 102, 51])
    assert seen == pytest.approx(expected, abs=1e-4)


def test_the_scaling_may_lie_in_the_file_of_a_processor_of_images_and_text(tmp_path):
    published(folder := tmp_path / "model")
    (file := folder / "processor_config.json").write_text(
        f'{{"image_processor": {(folder / "preprocessor_config.json").read_text()}}}'
    )
    file.with_name("preprocessor_config.json").unlink()
    seen = network_input(backbone_of_a_run(folder), [255, 102, 51])
    assert seen == pytest.approx([2, -0.4, -1.2], abs=1e-4)


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_features_are_what_the_models_own_classifier_takes(tmp_path, kind):
    published(folder := tmp_path / "model")
    config = transformers.AutoConfig.for_model(kind, **CLASSIFIERS[kind])
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    for weight in model.parameters():  # or a norm's weights would not show
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    model.classifier, x = nn.Identity(), torch.rand(2, 3, 16, 16)
    assert_same([backbone_of_a_run(folder)(x)], [model((x - 0.5) / 0.25).logits], 1e-5)


def test_a_beit_that_never_classified_gives_the_normalised_mean_of_its_patches(tmp_path):
    published(folder := tmp_path / "model")
    config = transformers.BeitConfig(**CONFIGS["vit"])
    model, x = transformers.BeitModel(config, False).eval(), torch.rand(2, 3, 16, 16)
    model.save_pretrained(folder)
    mean = model((x - 0.5) / 0.25).last_hidden_state[:, 1:].mean(1)
    expected = nn.functional.layer_norm(mean, [8], eps=config.layer_norm_eps)
    assert_same([backbone_of_a_run(folder)(x)], [expected], 1e-5)


def test_a_masked_autoencoder_sees_every_patch_and_gives_the_same_bits_each_time(tmp_path):
    published(folder := tmp_path / "model")
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**CONFIGS["vit"])).eval()
    model.save_pretrained(folder)
    model.config.mask_ratio, x = 0.0, torch.rand(2, 3, 16, 16)
    backbone = backbone_of_a_run(folder)
    assert_same([backbone(x)], [model((x - 0.5) / 0.25).last_hidden_state[:, 0]], 1e-5)
    assert_same([backbone(x)], [backbone(x)])


@pytest.mark.parametrize(("backbone", "side", "lost"), [("hf:./model", 19, 3), ("cnn", 18, 2)])
def test_a_size_that_cuts_off_an_edge_is_refused(tmp_path, monkeypatch, backbone, side, lost):
    monkeypatch.chdir(tmp_path)
    published(tmp_path / "model")
    with pytest.raises(unskew.InputError, match=f"cut {lost} px off.* --image-size 16,"):
        train("run", images(), backbone=backbone, image_size=side)
    assert train("run", images(), backbone=backbone, image_size=16).input_shape == (3, 16, 16)
    with pytest.raises(unskew.InputError, match=f"cut {lost} px off"):
        train("next", images(), init="run", image_size=side)


def test_a_models_own_size_is_lowered_to_whole_patches(tmp_path):
    published(folder := tmp_path / "model")
    edit_processor(folder, size={"height": 19, "width": 19})
    run = train(tmp_path / "run", images(), backbone=f"hf:{folder}", method="dfl-linear")
    assert run.input_shape == (3, 16, 16)


@pytest.mark.parametrize("pooling", ["avg", "max"])
def test_a_timm_folder(tmp_path, pooling):
    model = timm.create_model("test_resnet", num_classes=0, global_pool=pooling).eval()
    x = torch.rand(2, 3, 16, 16)
    inputs = {
        "input_size": [3, 16, 16],
        "interpolation": "bicubic",
        "mean": [0] * 3,
        "std": [2] * 3,
    }
    config = {"architecture": "test_resnet", "global_pool": pooling, "pretrained_cfg": inputs}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    run = train(tmp_path / "run", images(), backbone=str(folder), method="dfl-linear")
    assert run.input_shape == (3, 16, 16)
    assert_same([run.model()[0](x)], [model(x / 2)], 1e-5)
    save_file({"conv1.0.weight": model.conv1[0].weight.data}, folder / "model.safetensors")
    with pytest.raises(unskew.InputError, match="it lacks"):
        train(tmp_path / "other", images(), backbone=str(folder), method="dfl-linear")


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
        (lambda f: (f / "preprocessor_config.json").unlink(), "scaling of its pixels is unknown"),
        (lambda f: edit_processor(f, size={"depth": 3}), "Cannot load the image processor"),
        (lambda f: edit_processor(f, auto_map={"AutoImageProcessor": "a.B"}), "own code is never"),
        (lambda f: transformers.Siglip2ImageProcessor().save_pretrained(f), "more than resize"),
        (shutil.rmtree, "neither a folder nor a hub name"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, damage, complaint):
    published(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(unskew.InputError, match=complaint):
        train(tmp_path / "run", images(), backbone=f"hf:{tmp_path / 'model'}", **QUICK)
    assert not (tmp_path / "run" / "run.json").exists()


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
