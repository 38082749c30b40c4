"""Training as people do it on their own data: rare classes, backbones, and --init."""

import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from using.sites import images, read_csv, stdout, train, vectors

import unskew
from unskew import InputError


def test_training_finds_rare_positives_unless_it_goes_by_plain_accuracy(tmp_path):
    def site(count, seed):
        y = (np.arange(count) % 100 < 3).astype(int)
        return np.random.default_rng(seed).normal(size=(count, 2)) + 1.4 * y[:, None], y

    def recall(run):
        scores = unskew.evaluate(run, site(5000, 9), client="a")["clients"]["a"]
        return np.diag(scores["confusion"]) / [4850, 150]

    source, small = {"a": site(1000, 0), "b": site(1000, 1)}, {"width": 0.1, "batch_size": 128}
    plain = train(source, tmp_path / "plain", rounds=4, metric="accuracy", **small)
    balanced = train(source, tmp_path / "balanced", rounds=4, **small)
    assert recall(plain)[1] < 0.4
    assert recall(balanced).min() > 0.7


def test_init_goes_on_from_shared_and_private_weights(run, sites, tmp_path):
    again = train(sites, tmp_path, init=run.path, rounds=1, lr=1e-12, methods={"dfl": {"blend": 0}})
    assert again.input_shape == (3, 16, 16)
    before, after = (dict(r.model().named_parameters()) for r in (run, again))
    torch.testing.assert_close(after, before)
    # A client's fine-tuning of the shared weights is not carried over; its own branch is.
    before, after = (dict(r.model("leeds").specific.named_parameters()) for r in (run, again))
    torch.testing.assert_close(after, before)


def test_init_with_other_classes_keeps_all_but_the_heads(run, tmp_path):
    x, y = images(30, 0)
    again = train({"leeds": (x, np.where(y == "benign", "u", "v"))}, tmp_path, init=run.path)
    start, earlier = (
        load_file(p) for p in (again.path / "initial.safetensors", run.path / "shared.safetensors")
    )
    differing = {name for name in earlier if not earlier[name].equal(start[name])}
    assert differing == {"head.weight", "head.bias", "specific.head.weight", "specific.head.bias"}


def test_init_inherits_a_frozen_trunk(frozen_run, run, tmp_path):
    x, _ = images(30, 0)
    source = {"oslo": (x, np.arange(30) % 3)}
    again = train(source, tmp_path / "again", init=frozen_run.path, rounds=1)
    torch.testing.assert_close(again.model()[0].state_dict(), frozen_run.model()[0].state_dict())
    assert again.model("oslo")(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    with pytest.raises(InputError, match="--freeze, --unfreeze and --lora must be as in"):
        train(source, tmp_path / "thawed", init=frozen_run.path, freeze=False)


def test_a_frozen_trunk_is_the_weights_file_with_its_own_scaling(frozen_run, timm_weights):
    reference = timm.create_model("test_resnet", num_classes=0).eval()
    reference.load_state_dict(load_file(timm_weights), strict=False)
    mean, std = (torch.tensor(reference.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(frozen_run.model("leeds")[0](x), reference((x - mean) / std))


def test_models_share_no_weights(frozen_run):
    x = torch.rand(2, 3, 32, 32)
    kept = frozen_run.model()
    before = kept(x)
    frozen_run.model().double()
    assert kept(x).equal(before)


class Counting(nn.Module):
    """A trunk that counts the real images it sees. `view` needs contiguous input."""

    seen = 0

    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, x):
        flat = x.view(len(x), -1)
        Counting.seen += int(flat.any(1).sum())
        return self.scale * flat[:, ::48]


def test_frozen_features_are_cached_by_content(tmp_path):
    def computed(source, trunk):
        Counting.seen = 0
        train(source, tmp_path, backbone=trunk, freeze=True, rounds=1, overwrite=True)
        return Counting.seen

    x, y = images(30, 11)
    assert computed({"a": (x, y)}, Counting(1.0)) == 30
    x[0] += 1
    assert computed({"renamed": (x[::-1], y[::-1])}, Counting(1.0)) == 1
    assert computed({"a": (x, y)}, Counting(2.0)) == 30


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "test_resnet", "pretrained": False, "image_size": 32},
        {"backbone": "alexnet", "image_size": 64, "method": "fedavg"},
    ],
    ids=lambda settings: settings["backbone"],
)
def test_whole_backbones_train_and_load(settings, tmp_path):
    x, y = images(12, 0)
    run = train({"a": (x, y)}, tmp_path, rounds=1, local_steps=1, **settings)
    start = load_file(tmp_path / "initial.safetensors")
    name, first_layer = next(run.model("a").named_parameters())
    assert not first_layer.equal(start[name])
    recorded = read_csv((tmp_path / "clients/a/predictions.csv").read_text())[0]
    row = int(recorded["path"].partition("[")[2].removesuffix("]"))
    (predicted,) = unskew.predict(run, x[[row]], client="a")
    assert predicted["p_benign"] == pytest.approx(float(recorded["p_benign"]), abs=1e-4)
    shutil.rmtree(tmp_path)  # AlexNet is large


def test_own_code_is_passed_again_and_never_imported_from_the_folder(tmp_path, monkeypatch):
    (tmp_path / "my_code.py").write_text(
        "import torch, unskew\n"
        "def net(): return torch.nn.Linear(4, 8)\n"
        "class Mine(unskew.Method): pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    x, y = vectors(40, 0)
    np.savez("a.npz", x=x, y=y)
    run = train({"a": (x, y)}, "run", backbone="my_code:net", method="my_code:Mine")
    labels = [row["label"] for row in unskew.predict(run, x)]  # a Run remembers the code
    del sys.modules["my_code"]

    with pytest.raises(InputError, match="pass it again as --method"):
        stdout("predict", "run", "a.npz")
    assert "my_code" not in sys.modules
    code = ["--backbone", "my_code:net", "--method", "my_code:Mine"]
    stdout("adapt", "run", "a.npz", "--site", "b", "--out", "new", "--rounds", 1, *code)
    assert [row["label"] for row in read_csv(stdout("predict", "new", "a.npz", *code))] == labels
    np.savez("later.npz", x=x + 1, y=y)
    assert "the model of b" in stdout("evaluate", "new", "later.npz", "--site", "b", *code)
    del sys.modules["my_code"]
