"""The noise against an independent accountant, and audits of the real releases with canaries."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, get_sigma_gaussian
from dp_accounting.pld import PLDAccountant
from hypothesis import given
from hypothesis import strategies as st
from patients import solve, table
from safetensors.torch import save_file
from toy import QUICK, changed, images, stored_weights, train, vectors

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.data.noisy_sums import noisy_sums_of
from unskew.encoders.backbones import BACKBONES
from unskew.encoders.reference import usual_correlations
from unskew.heads.noisy_moments import noisy_release
from unskew.inputs import InputSpec
from unskew.methods import METHODS
from unskew.names import likeness
from unskew.privacy import gaussian, sgd
from unskew.privacy.frame import FRAME_SHARE, Frame, Sample
from unskew.privacy.gaussian import Budget, mu_for
from unskew.runs.ledger import Ledger

CLIPPERS = ["privacy.frame", "privacy.sgd", "heads.noisy_moments"]


@pytest.mark.parametrize("epsilon", [0.1, 1, 3, 8])
@pytest.mark.parametrize("delta", [1e-5, 1e-9])
def test_the_gaussian_noise_is_that_of_another_accountant(epsilon, delta):
    assert 1 / mu_for(epsilon, delta) == pytest.approx(get_sigma_gaussian(epsilon, delta), 1e-6)


def test_the_noise_of_sgd_is_that_of_another_accountant():
    accountant, noise = PLDAccountant(), sgd.noise_for(3, 1e-5, 20, 0.3)
    accountant.compose(GaussianDpEvent(1 / 0.3))
    accountant.compose(PoissonSampledDpEvent(sgd.SAMPLING, GaussianDpEvent(noise)), 20)
    assert 2.9 < accountant.get_epsilon(1e-5) <= 3


def sample_of(x, y, units):
    return Sample(lambda: x.split(150), y, units)


def neighbours(canary_rows):
    """A site without and with a group of canaries, which lie far from all else."""
    x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    x = torch.cat([x, torch.tensor([[60.0, 0, 0]] * canary_rows)])
    y, units = torch.arange(len(x)).clamp(max=400) % 2, torch.arange(len(x)).clamp(max=400)
    return sample_of(x[:400], y[:400], units[:400]), sample_of(x, y, units)


def audited_mu(release, runs=1500):
    """How many deviations of the noise lie between the releases without and with the canaries."""
    without, within = (torch.stack([release(each) for _ in range(runs)]) for each in neighbours(3))
    gaps = (within.mean(0) - without.mean(0)) / without.std(0)
    return float(gaps.square().sum() - 2 * gaps.numel() / runs) ** 0.5


@pytest.fixture(params=["sound", "unclipped", "half the noise"])
def is_sound(request, monkeypatch):
    """The audit's noise is seeded, and the product is broken in one of two ways."""
    rng, factor = np.random.default_rng(0), 0.5 if request.param == "half the noise" else 1
    for module in (gaussian, sgd):
        monkeypatch.setattr(module, "normal", lambda s: factor * torch.tensor(rng.normal(size=s)))
    for module in CLIPPERS * (request.param == "unclipped"):
        monkeypatch.setattr(f"unskew.{module}.clipped", lambda rows: rows)
    return request.param == "sound"


@pytest.mark.parametrize("sharers", [1, 3])
def test_an_audit_of_the_moments(is_sound, sharers):
    """Every release is recorded. Each run goes on from the same noisy values, as an adversary who
    has seen them would condition on them. Of shared noise, the adversary sees only the total.
    """
    first = []

    class Recorded(Budget):
        def release(self, total, share):
            others = [Budget(self.mu) for _ in range(self.sharers - 1)]
            for other in others:
                other.sharers = self.sharers
            theirs = sum(other.release(0 * total, share) for other in others)
            self.seen.append(super().release(total, share) + theirs)
            if len(first) < len(self.seen):
                first.append(self.seen[-1])
            return first[len(self.seen) - 1]

    def release(sample):
        budget = Recorded(2.0)
        budget.seen = []
        noisy_release(sample, 2, budget, sharers)
        assert budget.left == pytest.approx(0)
        return torch.cat([each.flatten() for each in budget.seen])

    found = audited_mu(release, 300)
    assert found > 1.6 and (found < 2.3) == is_sound


def test_an_audit_of_a_step_of_sgd(is_sound, monkeypatch):
    monkeypatch.setattr(sgd, "SAMPLING", 1.0)
    frame = Frame(torch.ones(2), torch.zeros(3), torch.ones(3))

    def release(sample):
        descent = sgd.Descent(sample, frame, lambda outputs, _: outputs + 1, noise=0.5)
        return descent.noisy_gradient(torch.zeros(2, 4).double())

    found = audited_mu(release)
    assert found > 1.8 and (found < 2.2) == is_sound


def test_an_audit_of_the_noise_that_sites_share_in_rounds(tmp_path, monkeypatch):
    """The noise that the sites do add, on the scale of one patient's gradient."""
    noises, gradient = [], sgd.Descent.noisy_gradient

    def recording(descent, head):
        noises.append(descent.noise)
        return gradient(descent, head)

    monkeypatch.setattr(sgd.Descent, "noisy_gradient", recording)
    data = vectors((20, 900, 900, 900))  # the first is lost in its own noise, and still adds some
    train(tmp_path, data, method="fedavg", epsilon=3, trusted_sites=3, rounds=6)
    assert len(noises) == 4 * 5 and len(set(noises)) == 1
    accountant = PLDAccountant()
    accountant.compose(GaussianDpEvent(1 / (mu_for(3, 1e-5) * FRAME_SHARE**0.5)))
    accountant.compose(PoissonSampledDpEvent(sgd.SAMPLING, GaussianDpEvent(noises[0] * 3**0.5)), 6)
    assert 2.9 < accountant.get_epsilon(1e-5) <= 3


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg"])
def test_a_model_learns_from_shared_noise(tmp_path, method):
    run = train(tmp_path, vectors((900,) * 4), method=method, epsilon=3, trusted_sites=3, rounds=15)
    assert min(run.results["accuracy"][kind] for kind in ("own", "shared")) > 0.72


def test_delta_follows_the_number_of_patients(tmp_path):
    data = vectors((14_000, 300), features=3)
    assert (
        train(tmp_path / "a", data, preset="quick", epsilon=3).results["privacy"]["delta"] == 1e-6
    )
    with pytest.raises(unskew.InputError, match="promises nothing for 10,"):
        train(tmp_path / "b", data, preset="quick", epsilon=3, delta=1e-3)


def test_made_up_pictures_tell_how_a_backbones_features_go_together():
    twins = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    found = usual_correlations(twins, InputSpec((16, 16, 3), kind="images"), 12)
    assert found.shape == (12, 12) and torch.linalg.eigvalsh(found).min() > 0
    assert found[0, 1] > 0.6  # two quarters of one picture are alike


def test_the_frame_spends_what_sgd_sets_aside_for_it():
    budget = Budget(1.0)
    assert Frame.of(neighbours(1)[0], 2, budget).counts.sum() > 300
    assert budget.left == pytest.approx(1 - FRAME_SHARE)


@given(st.lists(st.floats(), min_size=1, max_size=4))
def test_no_vector_is_longer_than_one_after_clipping(values):
    assert gaussian.clipped(torch.tensor([values], dtype=torch.float64)).norm() <= 1 + 1e-12


def test_a_group_counts_once_in_a_tables_sums():
    frame = table(count=2000, sites="a").assign(group=lambda rows: rows.index.astype(str))
    frame.loc[:499, ["pain", "group"]] = "unheard of", "one patient"
    data = load_federation(frame, DataSettings(test_share=0, validation_share=0))
    sums = noisy_sums_of(data.clients["a"].train, "classification", 0.5, 1e-6)
    assert set(sums.categories["pain"]) == {"none", "mild", "severe"}
    assert sums.rows == pytest.approx(1501, abs=40) and sums.numbers["age"].mean == pytest.approx(
        60, abs=3
    )


def test_no_unit_moves_another_between_splits():
    def trained_on(frame):
        client = load_federation(frame, DataSettings(epsilon=1)).clients["a"]
        return {keys[-1] for keys in client.train.identities}

    frame = table(count=16, sites="a").assign(group=lambda rows: "p" + rows.index.astype(str))
    assert all(
        trained_on(frame.drop(row)) == trained_on(frame) - {f"#{likeness(f'p{row}')}"}
        for row in range(16)
    )


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_row_moves_none_of_its_twins(task):
    def trained_on(frame):
        train = load_federation(frame, DataSettings(epsilon=1, task=task)).clients["a"].train
        return Counter(map(tuple, frame.iloc[train.rows].values.tolist()))

    frame = pd.DataFrame(
        np.random.default_rng(0).integers(2, size=(400, 2)), columns=["x", "label"]
    )
    whole = trained_on(frame := frame.assign(client="a"))
    assert 220 < whole.total() < 300
    for row in range(6):
        rest = trained_on(frame.drop(row))
        assert not rest - whole and (whole - rest).total() <= 1


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg"])
def test_the_noise_is_not_the_seeds_and_the_model_still_learns(tmp_path, method):
    for out in "ab":
        run = train(tmp_path / out, vectors((1500, 1500)), method=method, epsilon=3, delta=1e-6)
        assert run.results["accuracy"]["shared"] > 0.75
    assert run.results["privacy"] == {"epsilon": 3, "delta": 1e-6, "unit": "example"}
    assert "shared.safetensors:head.weight" in changed(
        *(stored_weights(tmp_path / n) for n in "ab")
    )


@pytest.mark.parametrize("method", ["dfl-linear", "fedavg"])
@pytest.mark.parametrize(
    ("label", "task", "metric"),
    [("stay", "regression", "r2"), ("findings", "multi-label", "auroc")],
)
def test_the_other_tasks(tmp_path, method, label, task, metric):
    frame = table(label, count=2000).assign(group=lambda rows: rows.index // 2)
    run = solve(frame, tmp_path, task=task, method=method, epsilon=3, rounds=3)
    assert run.results[metric]["shared"] > 0.7 and run.results["privacy"]["unit"] == "group"


def test_a_site_that_is_too_small_sends_nothing_and_still_gains(tmp_path):
    data = vectors((24, 3000, 3000), features=40)
    data["a"] = {"train": data["a"], "test": vectors((600,), features=40, seed=1)["a"]}
    own = [
        train(tmp_path / name, data, preset="quick", **settings).results["clients"]["a"]["accuracy"]
        for name, settings in {
            "alone": {"method": "local-linear"},
            "joined": {"epsilon": 3},
        }.items()
    ]
    assert own[1] > own[0]
    with pytest.raises(unskew.InputError, match="No site has enough examples"):
        train(tmp_path / "tiny", vectors((20, 20)), preset="quick", epsilon=0.5)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (vectors, {"method": "dfl"}, "not for dfl"),
        (images, {"method": "fedavg"}, "frozen backbone"),
        (vectors, {"method": "fedavg", "restyle": True}, "restyle"),
        (vectors, {"epsilon": None, "delta": 1e-6}, "goes with --epsilon"),
        (vectors, {"method": "fedavg", "trusted_sites": 2}, "below the number of sites"),
    ],
)
def test_what_the_guarantee_cannot_cover_is_refused(tmp_path, source, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        train(tmp_path, source(), **{"epsilon": 1} | settings)


class Twice(METHODS["dfl-linear"]):
    """It releases its moments in two exchanges."""

    takes_epsilon = True

    def exchanges(self):
        first = replace(self.closed_form, name="first ").exchanges()[0]
        return unskew.Exchanges([first, *self.closed_form.exchanges()])


def test_two_releasing_stages_spend_one_budget(tmp_path, monkeypatch):
    spent, release = [], Budget.release

    def counting(budget, total, share):
        spent.append(budget.deviation(share) ** -2)
        return release(budget, total, share)

    monkeypatch.setattr(Budget, "release", counting)
    unskew.train(vectors([2000]), out=tmp_path, method=Twice, epsilon=8, **QUICK)
    assert sum(spent) == pytest.approx(mu_for(8, 1e-5) ** 2)
    ledger = tmp_path / "clients/a/ledger"
    assert len(list(ledger.glob("*/*.safetensors"))) == 2
    assert Ledger(ledger).spent() == 8


class Unnoised(METHODS["dfl-linear"]):
    takes_epsilon = True

    def exchanges(self):
        def reply(result):
            return {}, {"stats/counts": result.class_counts}

        counts = unskew.Exchange("counts", {"stats/": unskew.Part("sum", "stats")}, reply=reply)
        return unskew.Exchanges([counts, *self.closed_form.exchanges()])


class Heir(METHODS["dfl-linear"]):
    pass


@pytest.mark.parametrize(
    ("method", "message"), [(Unnoised, "'counts' adds no noise"), (Heir, "It is for the methods")]
)
def test_nothing_leaves_without_noise(tmp_path, method, message):
    with pytest.raises(unskew.InputError, match=message):
        unskew.train(vectors([300]), out=tmp_path, method=method, epsilon=8, **QUICK)


def test_a_partly_trained_backbone_on_vectors_is_refused(tmp_path):
    save_file(BACKBONES["mlp"]((6,), 1).state_dict(), weights := tmp_path / "mlp.safetensors")
    settings = {"method": "dfl-linear", "backbone": "mlp", "weights": weights, "unfreeze": 1}
    with pytest.raises(unskew.InputError, match="leave out --backbone, --unfreeze"):
        unskew.train(vectors(), out=tmp_path / "run", epsilon=8, **settings)
