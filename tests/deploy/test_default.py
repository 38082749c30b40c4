"""A study that names no method is the closed form, from `init` to a model at each site."""

import tomllib

import pytest
import timm
import torch
from deploy.consortium import assert_equal
from deploy.post import Study, quiet
from patients import table
from safetensors.torch import load_file
from toy import images

import unskew

pytestmark = quiet


def test_images_get_the_closed_form_on_a_pretrained_encoder(tmp_path, monkeypatch):
    create, published = timm.create_model, timm.create_model("resnet18").state_dict()

    def offline(name, pretrained=False, **options):
        model = create(name, False, **options)
        model.load_state_dict(published if pretrained else {}, strict=False)
        return model

    monkeypatch.setattr(timm, "create_model", offline)
    study = Study(tmp_path, images((30, 30, 30), 32), image_size=32)
    for _ in range(3):
        is_done = study.trip()
        largest = max(file.stat().st_size for file in tmp_path.rglob("*.unskew"))
        assert largest < 2e7  # the encoder's 45 MB do not travel
    assert is_done
    assert_equal(study.weights(), study.simulated(preset="quick", secure_sum=True))
    plain = study.simulated(preset="quick")["shared"]
    torch.testing.assert_close(study.weights()["shared"], plain, rtol=0.05, atol=0.05)
    run = unskew.load(study.kits["a"] / "run")
    assert (run.results["method"], run.results["metric"]) == ("dfl-linear", "balanced-accuracy")
    trunk = load_file(run.path / "trunk.safetensors").values()
    assert any(torch.equal(weight, published["conv1.weight"]) for weight in trunk)
    assert len(list(unskew.predict(run, study.data["a"][0][:3], client="a", device="cpu"))) == 3


def test_a_table_gets_the_closed_form_and_the_coordinator_each_sites_estimate(tmp_path):
    table().to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv").run(min_count=5)
    assert_equal(study.weights(), study.simulated(preset="quick"), 0.3)  # a few cells are small
    own, gathered = (unskew.load(f / "run").results for f in (study.kits["a"], study.folder))
    assert own["method"] == gathered["method"] == "dfl-linear"
    estimate = own["clients"]["a"]["estimate"]
    assert estimate["by"] == "cross-validation"
    assert estimate["interval"][0] > estimate["constant"]
    sent = gathered["clients"]["a"]["estimate"]
    assert (sent["score"], sent["alone"]) == tuple(
        round(estimate[k], 2) for k in ("score", "alone")
    )


def test_an_estimate_that_rests_on_a_few_cases_stays_at_the_site(tmp_path):
    frame = table().assign(patient_id=range(450))
    cases = frame.index[(frame.client == "a") & (frame.label == "ill")]
    frame.loc[cases, "patient_id"] = 1000 + cases % 4  # many rows, of four patients
    frame.to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv").run(min_count=5)
    own, gathered = (unskew.load(f / "run").results for f in (study.kits["a"], study.folder))
    assert own["clients"]["a"]["estimate"] and gathered["clients"]["b"]["estimate"]
    assert not gathered["clients"]["a"].get("estimate")


@pytest.mark.parametrize("settings", [{"rounds": 3}, {"method": "dfl"}], ids=str)
def test_a_study_that_asks_for_training_still_trains(tmp_path, settings):
    unskew.deploy.init(tmp_path, sites=["a"], transport="files", **settings)
    assert 'method = "dfl"\n' in (tmp_path / "settings.toml").read_text()


def test_a_kit_holds_only_the_settings_that_apply(tmp_path):
    def settings_of(name, **given):
        kit = unskew.deploy.init(tmp_path / name, sites=["a"], **given)["a"]
        return tomllib.loads((kit / "settings.toml").read_text())

    assert set(settings_of("solved")) == {
        *("task", "validation_share", "test_share", "split_seed", "skip_unreadable", "image_size"),
        *("preset", "method", "backbone", "layers", "deviations", "pretrained", "freeze"),
        *("metric", "seed", "precision", "feature_precision", "secure_sum", "methods"),
    }
    trained = settings_of("trained", method="fedavg")
    assert (trained["rounds"], trained["batch_size"]) == (30, 32)
    assert not trained.keys() & {"domainnet_classes", "hold_out", "executor"}


def test_a_kit_for_another_backbone_is_drafted_for_images(tmp_path):
    given = {"preset": "quick", "backbone": "resnet18", "method": "fedavg"}
    for name, more, rounds in [("frozen", {}, 10), ("tuned", {"unfreeze": 1}, 30)]:
        unskew.deploy.init(tmp_path / name, **given, **more)
        assert tomllib.loads((tmp_path / name / "settings.toml").read_text())["rounds"] == rounds


@pytest.mark.parametrize("part", [{"unfreeze": 1}, {"lora": 2}], ids=str)
def test_so_is_one_that_trains_a_part_of_the_presets_backbone(tmp_path, part):
    unskew.deploy.init(tmp_path, preset="quick", **part)
    assert tomllib.loads((tmp_path / "settings.toml").read_text()).items() >= part.items()


def test_a_kit_for_the_preset_tuned_holds_its_recipe(tmp_path):
    unskew.deploy.init(tmp_path, preset="tuned")
    drafted = tomllib.loads((tmp_path / "settings.toml").read_text())
    recipe = {"backbone": "resnet18.tv_in1k", "unfreeze": 3, "rounds": 4, "fewest_steps": 28}
    assert drafted.items() >= recipe.items()
