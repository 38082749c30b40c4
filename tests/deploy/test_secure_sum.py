"""The coordinator learns totals, and nothing of one site's part."""

import json
import shutil

import numpy as np
import pytest
import torch
from deploy.consortium import assert_equal
from deploy.post import Study, quiet
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from toy import save_npz, train, vectors

import unskew
from unskew import deploy
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.deploy.site.masks import Masks
from unskew.deploy.study.keys import read_site_key
from unskew.deploy.study.public_keys import PublicKeys
from unskew.privacy import fixed_point

pytestmark = quiet
TRAINED = {"rounds": 1, "width": 0.05}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("unskew.deploy.launch.leave_report", lambda _: None)


@pytest.mark.parametrize("method", ["dfl-linear", "dfl", "fedavg", "fedbn", "scaffold", "fedproto"])
def test_it_equals_the_simulator_and_is_within_rounding_of_a_plain_sum(tmp_path, method):
    study = Study(tmp_path, method=method, secure_sum=True, **TRAINED).run()
    assert_equal(study.weights(), study.simulated())
    no_styles = {"methods": {"dfl": {"transfer": 0}}}
    plain = study.simulated(secure_sum=False, **no_styles)
    torch.testing.assert_close(study.weights()["shared"], plain["shared"], rtol=0, atol=1e-6)
    assert "styles/" not in (study.kits["a"] / "sent.jsonl").read_text()


def test_what_the_coordinator_holds_is_uniform_until_the_last_site_has_answered(tmp_path):
    study = Study(tmp_path, vectors((60, 70, 80), features=100), preset="quick")
    study.trip()
    study.names.remove("c")
    study.trip()
    assert "Waiting for c." in study.coordinator().remaining

    def held(site):
        files = study.folder.glob(f"records/*/site-{site}/answers/{'?' * 64}")
        tensors = [
            t for f in files for _, t in sorted(Packet.decode(f.read_bytes()).tensors.items())
        ]
        return torch.cat([tensor.flatten() for tensor in tensors]).numpy()

    def chance_of(values):
        """Each of a value's eight bytes must be uniform."""
        return min(
            chisquare(np.bincount(each, minlength=256)).pvalue
            for each in values.view(np.uint8).reshape(-1, 8).T
        )

    study.carry_down("c"), study.site("c"), study.carry_up("c"), study.coordinator()
    a, b, c = map(held, "abc")
    assert len(a) > 10_000 and min(chance_of(a), chance_of(a + b)) > 1e-8 > chance_of(a + b + c)


def masks_of(study, name):
    kit, roster = study.kits[name], PublicKeys.read(study.folder / "keys.toml")
    return Masks(name, read_site_key(kit / "site.key"), roster, kit / "masking.key", kit / "used")


def test_a_mask_covers_only_one_value_and_one_list_of_sites(tmp_path):
    study = Study(tmp_path, names="abcd", preset="quick")
    offers = {name: masks_of(study, name).offer() for name in "abcd"}

    def covered(value, round, names="abc"):
        roster = {name: offers[name] for name in names}
        return masks_of(study, "a").cover(roster, {"x": torch.tensor(value)}, "run", round)["x"]

    assert covered(5, 1) == covered(5, 1) != covered(5, 2)
    with pytest.raises(ProtocolError, match="other values"):
        covered(6, 1)
    with pytest.raises(ProtocolError, match="other sites"):
        covered(5, 1, "abcd")


def test_the_masks_come_from_keys_that_the_coordinator_never_held(tmp_path):
    study = Study(tmp_path, preset="quick")
    as_issued = {
        name: shutil.copytree(kit, tmp_path / f"{name}2") for name, kit in study.kits.items()
    }
    study.run()
    assert study.commands["a"] == 3
    own = {name: masks_of(study, name).offer() for name in "abc"}
    study.kits = as_issued
    assert all(masks_of(study, name).offer().public != own[name].public for name in "abc")
    with pytest.raises(ProtocolError, match="another masking"):
        masks_of(study, "a").check(own)
    forged = {name: masks_of(study, name).offer() for name in "abc"}
    with pytest.raises(ProtocolError, match="'b' is forged"):
        masks_of(study, "a").check(forged | {"b": forged["c"]})


def test_by_default_only_what_a_method_needs_site_by_site_is_unmasked(tmp_path):
    study = Study(tmp_path, method="dfl", **TRAINED).run()
    lines = (study.kits["a"] / "sent.jsonl").read_text().splitlines()
    sent = {name for line in lines for name in json.loads(line)["tensors"]}
    in_the_clear = {name.split("/")[0] for name in sent} - {"fixed-point"}
    assert "fixed-point/float32/head.weight" in sent and in_the_clear <= {"styles", "offer"}
    assert_equal(study.weights(), study.simulated(), 1e-6)


def test_a_site_refuses_a_sum_of_two(tmp_path):
    study = Study(tmp_path, preset="quick", secure_sum=True)
    deploy.revoke(study.folder, "c")
    shutil.copy(study.folder / "keys.toml", study.kits["a"])
    for command in (lambda: study.site("a"), study.coordinator):
        with pytest.raises(unskew.InputError, match="at least 3 sites, and there are 2"):
            command()


def test_keys_that_the_coordinator_swaps_are_refused(tmp_path):
    study = Study(tmp_path, preset="quick")
    shutil.copytree(deploy.rotate(study.folder, "c"), study.kits["c"], dirs_exist_ok=True)
    with pytest.raises(unskew.InputError, match=r"keys\.toml is not the coordinator's"):
        study.run()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "fedgen"}, "needs each site's own"), ({"clients_per_round": 2}, "every site")],
)
def test_what_needs_single_sites_is_refused(tmp_path, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, vectors((30, 30, 30)), secure_sum=True, **settings)


@given(st.integers(-20, 20), st.integers(0, 99))
def test_a_sum_keeps_its_precision_at_any_scale(power, seed):
    parts = torch.from_numpy(np.random.default_rng(seed).normal(size=(3, 9)) * 10.0**power)
    encoded = [fixed_point.encode("x", part, 1, 3, False) for part in parts]
    (name,) = encoded[0]
    total = fixed_point.decode(name, sum(each[name] for each in encoded), 1)["x"]
    torch.testing.assert_close(total, parts.sum(0), rtol=0, atol=10.0 ** (power - 11))


def test_the_units_of_a_feature_do_not_matter_until_they_overflow(tmp_path):
    def weight(unit, secure_sum):
        units = np.float32([unit, 1, 1, 1, 1, 1])
        data = {name: (x * units, y) for name, (x, y) in vectors((90, 90, 90)).items()}
        run = train(tmp_path, data, preset="quick", secure_sum=secure_sum, overwrite=True)
        return run.model().head.weight * torch.from_numpy(units)

    for unit in (1e-7, 1e7):
        torch.testing.assert_close(weight(unit, True), weight(unit, False))
    with pytest.raises(unskew.InputError, match="A secure sum cannot hold"):
        weight(1e15, True)


def test_changed_data_needs_a_new_run_even_from_a_fresh_copy_of_the_kit(tmp_path):
    study = Study(tmp_path, preset="quick", secure_sum=True)
    study.trip(), study.carry_down("a")
    fresh = shutil.copytree(study.kits["a"], tmp_path / "fresh")
    study.site("a"), study.carry_up("a"), study.coordinator()
    first = (fresh / "mailbox/from-a.unskew").read_bytes()
    save_npz(study.source, vectors((59, 70, 80)))
    study.kits["a"], used = fresh, study.kits["a"]
    with pytest.raises(unskew.InputError, match="with other values"):
        study.site("a")
    assert (fresh / "mailbox/from-a.unskew").read_bytes() == first

    study.kits["a"] = used
    with pytest.warns(match="another run"):
        study.coordinator(out=study.folder / "new")
    for _ in range(3):
        for name in study.names:
            (
                study.carry_down(name),
                study.site(name, out=tmp_path / f"new-{name}"),
                study.carry_up(name),
            )
        progress = study.coordinator(out=study.folder / "new")
    assert not progress.remaining
