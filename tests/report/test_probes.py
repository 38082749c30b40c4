"""Probes and attribution, on features whose content is known."""

import numpy as np
import pytest
import torch
from torch import nn

from unskew.analysis.attribution import grad_cam
from unskew.analysis.branches import dependence
from unskew.analysis.probes import effective_dimensions, principal_components, probe, variance_share

SHAPE, COLOUR = np.arange(600) % 4, np.arange(600) // 4 % 5


def dataset(*factors, size=16, seed=0):
    """Each factor moves the features in random directions, well clear of their noise."""
    rng = np.random.default_rng(seed)
    return rng.normal(0, 0.1, (600, size)) + sum(rng.normal(size=(5, size))[f] for f in factors)


@pytest.mark.parametrize("size", [16, 700])
def test_disentangled_features_give_away_only_their_own_factor(size):
    features = dataset(SHAPE, size=size)
    assert probe(features, SHAPE) == {"accuracy": 1.0, "chance": 0.25}
    assert probe(features, COLOUR) == {"accuracy": pytest.approx(0.2, abs=0.06), "chance": 0.2}
    assert variance_share(features, SHAPE) > 0.97
    assert variance_share(features, COLOUR) < 0.001


def test_entangled_features_give_away_both():
    features = dataset(SHAPE, COLOUR)
    assert probe(features, SHAPE)["accuracy"] == probe(features, COLOUR, SHAPE)["accuracy"] == 1


def test_a_colour_that_goes_with_the_shape_is_not_read_from_the_shape():
    colour = np.where(np.random.default_rng(1).random(600) < 0.7, SHAPE, COLOUR % 4)
    assert probe(dataset(SHAPE), colour)["accuracy"] > 0.7
    assert probe(dataset(SHAPE), colour, SHAPE)["accuracy"] < 0.3
    assert probe(dataset(colour), colour, SHAPE)["accuracy"] > 0.9


def test_a_common_value_earns_nothing_and_rare_ones_are_left_out():
    targets = np.array([0] * 90 + [1] * 10 + [2] * 4)
    assert probe(np.ones((104, 3)), targets) == {"accuracy": 0.5, "chance": 0.5}
    assert probe(np.ones((14, 3)), targets[90:]) is None


def test_variance_is_shared_out_exactly():
    first, second = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    features = np.stack([2.0 * first, second], axis=1)
    assert variance_share(features, first) == pytest.approx(0.8)
    assert variance_share(features, second, first) == pytest.approx(0.2)


def test_dependence_does_not_count_the_label():
    assert abs(dependence(dataset(SHAPE), dataset(SHAPE, COLOUR, seed=1), SHAPE)) < 0.02
    assert dependence(dataset(COLOUR, SHAPE), dataset(COLOUR)[:, ::-1].copy(), SHAPE) > 0.99


def test_effective_dimensions_count_directions():
    assert effective_dimensions(np.concatenate([np.eye(3), -np.eye(3)])) == pytest.approx(3)
    assert effective_dimensions(np.outer([1.0, 2, 3], np.ones(9))) == pytest.approx(1)
    assert effective_dimensions(np.full((5, 4), 0.3)) == 0


@pytest.mark.parametrize("size", [1, 3, 9])
def test_principal_components_keep_distances_along_a_line(size):
    points = principal_components(np.outer([0.0, 1, 5], np.ones(size) / size**0.5), 2)
    np.testing.assert_allclose(abs(points), [[2, 0], [1, 0], [3, 0]], atol=1e-6)


def test_grad_cam_ignores_a_feature_map_that_the_logits_do_not_use():
    class Distracted(nn.Sequential):
        def forward(self, x):
            logits = super().forward(x)
            self[0](x.flip(-1))
            return logits

    network = Distracted(nn.ReLU(), nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[2].weight.data = torch.tensor([[4.0, 2, 0, 1], [0, 0, 3, 1]])
    heat = grad_cam(network, torch.ones(1, 1, 2, 2), torch.tensor([0]))
    assert heat.tolist() == [[[1, 0.5], [0, 0]]]


def test_grad_cam_points_at_the_pixels_that_the_class_reads():
    network = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(4, 2, bias=False))
    network[2].weight.data = torch.tensor([[4.0, 2, 0, 1], [0, 0, 3, 1]])
    heat = grad_cam(network, torch.ones(2, 1, 2, 2), torch.tensor([0, 1]))
    assert heat.tolist() == [[[1, 0.5], [0, 0]], [[0, 0], [1, 0]]]
    assert grad_cam(network[2], torch.ones(1, 4), torch.tensor([0])) is None
