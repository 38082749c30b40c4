"""The coordinator learns totals, and nothing of one site's part."""

import shutil

import numpy as np
import pytest
import torch
from deploy.consortium import assert_equal
from deploy.post import Study, quiet
from scipy.stats import chisquare
from toy import save_npz, train, vectors

import unskew
from unskew import deploy
from unskew.deploy.protocol.wire import Packet, ProtocolError
from unskew.deploy.site.masks import Masks
from unskew.deploy.study.keys import read_site_key
from unskew.deploy.study.public_keys import PublicKeys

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
    study = Study(tmp_path, vectors((60, 70, 80), features=100), preset="quick", secure_sum=True)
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

    study.site("c"), study.carry_up("c"), study.coordinator()
    a, b, c = map(held, "abc")
    assert len(a) > 10_000 and min(chance_of(a), chance_of(a + b)) > 1e-8 > chance_of(a + b + c)


def test_a_mask_covers_only_one_value_and_one_list_of_sites(tmp_path):
    study = Study(tmp_path, preset="quick")
    kit = study.kits["a"]

    def covered(value, round):
        roster = PublicKeys.read(study.folder / "keys.toml")
        masks = Masks("a", read_site_key(kit / "site.key"), roster, tmp_path / "used")
        return masks.cover({"x": torch.tensor(value)}, "run", round)["x"]

    assert covered(5, 1) == covered(5, 1) != covered(5, 2)
    with pytest.raises(ProtocolError, match="other values"):
        covered(6, 1)
    deploy.add(study.folder, "d")
    with pytest.raises(ProtocolError, match="other sites"):
        covered(5, 1)


def test_a_site_refuses_a_sum_of_two(tmp_path):
    study = Study(tmp_path, preset="quick", secure_sum=True)
    deploy.revoke(study.folder, "c")
    shutil.copy(study.folder / "keys.toml", study.kits["a"])
    for command in (lambda: study.site("a"), study.coordinator):
        with pytest.raises(unskew.InputError, match="at least 3 sites, and there are 2"):
            command()


def test_keys_that_the_coordinator_swaps_spoil_the_sum_and_are_named(tmp_path):
    study = Study(tmp_path, preset="quick", secure_sum=True)
    shutil.copytree(deploy.rotate(study.folder, "c"), study.kits["c"], dirs_exist_ok=True)
    with pytest.raises(
        unskew.UnskewError, match=r"Site 'a' .* keys\.toml is not the coordinator's"
    ):
        study.trip()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"method": "fedgen"}, "needs each site's own"), ({"clients_per_round": 2}, "every site")],
)
def test_what_needs_single_sites_is_refused(tmp_path, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, vectors((30, 30, 30)), secure_sum=True, **settings)


def test_a_value_that_would_overflow_is_refused(tmp_path):
    data = {name: (x * 1e5, y) for name, (x, y) in vectors((30, 30, 30)).items()}
    with pytest.raises(unskew.InputError, match="too large for a secure sum"):
        train(tmp_path, data, preset="quick", secure_sum=True)


def test_changed_data_needs_a_new_run_even_from_a_fresh_copy_of_the_kit(tmp_path):
    study = Study(tmp_path, preset="quick", secure_sum=True)
    fresh = shutil.copytree(study.kits["a"], tmp_path / "fresh")
    study.site("a"), study.carry_up("a"), study.coordinator()
    save_npz(study.source, vectors((59, 70, 80)))
    study.kits["a"], used = fresh, study.kits["a"]
    with pytest.raises(unskew.InputError, match="with other values"):
        study.site("a")
    assert not list(fresh.glob("mailbox/*"))

    study.kits["a"] = used
    with pytest.warns(match="another run"):
        study.coordinator(out=study.folder / "new")
    for _ in range(2):
        for name in study.names:
            (
                study.carry_down(name),
                study.site(name, out=tmp_path / f"new-{name}"),
                study.carry_up(name),
            )
        progress = study.coordinator(out=study.folder / "new")
    assert not progress.remaining
