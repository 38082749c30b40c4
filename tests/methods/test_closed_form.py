"""The sums that a site sends, and the heads that are solved from them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from unskew.heads.discriminants import Discriminants
from unskew.heads.gaussians import shared_head
from unskew.heads.moments import Moments, Totals
from unskew.heads.stacking import LocalData, deal
from unskew.tasks import TASKS

CLASSES, FEATURES = 3, 8


def site(size, seed, shift=0.0, labels=(0, 1, 2), signal=2.0):
    """Each class raises one column. `labels` says which class is given to which column."""
    rng = np.random.default_rng(seed)
    columns = np.arange(size) % len(labels)
    x = rng.normal(size=(size, FEATURES)) + signal * np.eye(FEATURES)[columns] + shift
    return torch.tensor(x), torch.tensor(labels)[columns]


def sent(*sites):
    each = [Moments.of(x, y, CLASSES).contribution() for x, y in sites]
    return {name: sum(one[name] for one in each) for name in each[0]}


def fitted(x, y, classes):
    data = LocalData(lambda rows: [x[rows]], y, None, torch.arange(len(y)), torch.ones(classes))
    return Discriminants(TASKS["classification"], classes, is_balanced=True).personalise(data)


def own_head(own, *others):
    x, y = own
    fit = fitted(x, y, CLASSES)
    return fit.head(Totals(sent(*others)) if others else None)


def logits(head, x):
    return x @ head[:, :-1].T + head[:, -1]


def accuracy(head, x, y):
    return float((logits(head, x).argmax(1) == y).double().mean())


def test_moments_of_four_points():
    x, y = torch.tensor([[0.0, 0], [2, 0], [1, 1], [1, 5]]), torch.tensor([0, 0, 2, 2])
    moments = Moments.of(x, y, CLASSES)
    assert moments.counts.tolist() == [2, 0, 2] and moments.freedom == 2
    assert moments.means.tolist() == [[1, 0], [0, 0], [1, 3]]
    assert moments.scatter.tolist() == [[2, 0], [0, 8]]


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(0, 99))
def test_totals_hold_the_pooled_scatter_and_lose_a_site_exactly(sizes, seed):
    sites = [site(size, seed + index, shift=index) for index, size in enumerate(sizes)]
    pooled = Moments.of(*map(torch.cat, zip(*sites, strict=True)), CLASSES)
    totals = Totals(sent(*sites))
    assert_close(totals.means, pooled.means)
    assert_close(totals.scatter + totals.between_sites, pooled.scatter)

    rest, direct = Totals.of_others(sent(*sites), sent(sites[0])), Totals(sent(*sites[1:]))
    assert_close(rest.scatter, direct.scatter)
    assert_close(rest.invariant, direct.invariant)


def test_invariant_means_leave_out_the_offset_that_pooling_mistakes_for_a_class():
    """The shifted site has class 2 alone besides class 1, so pooling puts class 2 far off."""
    means = 2 * torch.eye(FEATURES)[:CLASSES].double()

    def exact(labels, shift):
        y = torch.tensor(labels).repeat(500)
        return means[y] + shift, y

    totals = Totals(sent(exact([0, 1], 0.0), exact([1, 2], 10.0)))
    invariant, _ = totals.invariant
    assert_close(totals.means[2] - totals.means[0], means[2] - means[0] + 10)
    assert_close(invariant[2] - invariant[0], means[2] - means[0], atol=0.25, rtol=0)


def test_a_small_site_borrows_from_shifted_ones():
    own, test = site(6, 0, shift=5), site(3000, 9, shift=5)
    joined = own_head(own, site(300, 1), site(300, 2, shift=-3))
    assert accuracy(joined, *test) > accuracy(own_head(own), *test) + 0.05
    assert accuracy(joined, *test) > 0.8  # the best possible is 0.866


def test_a_site_ignores_others_whose_classes_mean_something_else():
    own, test = site(150, 0), site(3000, 9)
    joined = own_head(own, site(3000, 1, labels=(1, 2, 0)), site(3000, 2, labels=(1, 2, 0)))
    assert accuracy(joined, *test) == pytest.approx(accuracy(own_head(own), *test), abs=0.015)


def test_a_class_that_a_site_lacks_is_found_at_the_sites_offset():
    x, y = site(900, 9, shift=5, signal=5)
    own = site(60, 0, shift=5, labels=(0, 1), signal=5)
    assert accuracy(own_head(own, site(300, 1, signal=5)), x[y == 2], y[y == 2]) > 0.95
    assert logits(own_head(own), x).softmax(1)[:, 2].max() < 1e-9


def test_the_units_of_a_column_do_not_matter():
    sites, x = [site(60, 0), site(90, 1, shift=1)], site(200, 9)[0]
    scale = torch.logspace(-3, 4, FEATURES).double()

    def probabilities(factor, offset):
        own, other = ((each * factor + offset, y) for each, y in sites)
        return logits(own_head(own, other), x * factor + offset).softmax(1)

    assert_close(
        probabilities(scale, 100 * scale), probabilities(scale.flip(0), 0), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("signal", [0.5, 1, 3])
def test_confidence_matches_accuracy(signal):
    x, y = site(6000, 9, signal=signal)
    head = own_head(site(600, 0, signal=signal), site(600, 1, shift=2, signal=signal))
    confidence = logits(head, x).softmax(1).max(1).values.mean()
    assert float(confidence) == pytest.approx(accuracy(head, x, y), abs=0.03)


def test_the_shared_head_is_unsure_of_random_labels_on_many_correlated_features():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(200, 800)) / np.arange(1, 201)[:, None] ** 0.5
    x, y = torch.tensor(rng.normal(size=(445, 200)) @ mixing), torch.arange(445) % CLASSES
    head = shared_head(Totals(sent(*((x[k : k + 15], y[k : k + 15]) for k in (0, 15, 30)))), True)
    assert torch.nn.functional.cross_entropy(logits(head, x[45:]), y[45:]) < np.log(3) + 0.2


def test_the_shared_head_discounts_a_column_in_which_sites_differ():
    """Columns 0 and 3 tell class 0 equally well within a site, but sites shift column 3."""
    sites = [site(300, seed) for seed in range(4)]
    for index, (x, y) in enumerate(sites):
        x[:, 3] += 2 * (y == 0) + 4 * index
    head = shared_head(Totals(sent(*sites)), balanced=True)
    assert 0 < head[0, 3] < head[0, 0] / 10


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12)), min_size=1), st.integers(0, 9))
def test_folds_keep_groups_whole_and_are_even(examples, seed):
    labels, groups = torch.tensor(examples).T
    folds = deal(labels, groups, 3, seed)
    fold_of = dict(zip(groups.tolist(), folds.tolist(), strict=True))
    assert [fold_of[group] for group in groups.tolist()] == folds.tolist()
    assert np.ptp(np.bincount(list(fold_of.values()), minlength=3)) <= 1


def test_every_fold_gets_one_of_a_class_of_three():
    labels = torch.tensor([0] * 50 + [1] * 3)
    assert sorted(deal(labels, torch.arange(53), 3)[50:].tolist()) == [0, 1, 2]


@pytest.mark.parametrize("examples", [2, 3, 4])
def test_a_fold_of_one_example_has_no_spread(examples):
    scales = torch.logspace(-6, 3, 300)
    for seed in range(20):
        x = torch.randn(examples, 300, generator=torch.Generator().manual_seed(seed)) * scales
        x[0] /= 1e6
        rows = torch.arange(examples)
        fit = fitted(x, rows * 0, 2)
        assert fit.head(None).isfinite().all()
