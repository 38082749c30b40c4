import math

import pytest
import torch

from unskew.methods.information import ESTIMATORS

SIZE, FEATURES = 32, 8


def gaussians(correlation, classes=1):
    """Their true MI is -FEATURES / 2 * log(1 - correlation^2)."""
    a, noise = torch.randn(2, SIZE, FEATURES)
    b = correlation * a + (1 - correlation**2) ** 0.5 * noise
    return a, b, torch.randint(classes, (SIZE,))


def reading(name, correlation, classes=1):
    estimator = ESTIMATORS[name](FEATURES)
    if weights := list(estimator.parameters()):
        optimiser = torch.optim.Adam(weights, 0.01)
        for _ in range(300):
            optimiser.zero_grad()
            estimator.penalty(*gaussians(correlation), weight=1.0).backward()
            optimiser.step()
    with torch.no_grad():
        return float(sum(estimator(*gaussians(correlation, classes)) for _ in range(200))) / 200


@pytest.mark.parametrize("name", ESTIMATORS)
def test_reads_independence_as_independence_and_rises_with_correlation(name):
    none, some, much = (reading(name, correlation) for correlation in (0, 0.5, 0.9))
    # InfoNCE is a lower bound with a fixed critic, so it lies a little below 0.
    assert (-0.3 if name == "infonce" else -0.05) < none < 0.05
    assert none + 0.1 < some < much - 0.1


@pytest.mark.parametrize("classes", [1, 10, 345])
def test_hsic_is_unbiased_for_any_number_of_classes(classes):
    assert reading("hsic", 0, classes) == pytest.approx(0, abs=0.1)
    assert reading("hsic", 0.5, classes) == pytest.approx(FEATURES * 0.5**2, rel=0.1)


@pytest.mark.parametrize("name", ["hsic", "cka"])
def test_dependence_through_the_label_is_not_counted(name):
    a, b, labels = gaussians(0, classes=3)
    centres = 10 * torch.randn(3, FEATURES)[labels]
    estimator = ESTIMATORS[name](FEATURES)
    torch.testing.assert_close(
        estimator(a + centres, b + centres, labels), estimator(a, b, labels), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_optimising_moves_the_true_information_the_intended_way(name, weight):
    estimator = ESTIMATORS[name](FEATURES)
    angle = torch.tensor(math.atanh(0.7), requires_grad=True)
    groups = [{"params": [angle], "lr": 0.004}, {"params": list(estimator.parameters())}]
    optimiser = torch.optim.Adam(groups, 0.01)
    for _ in range(250):
        optimiser.zero_grad()
        estimator.penalty(*gaussians(angle.tanh()), weight=weight).backward()
        optimiser.step()
    correlation = abs(angle.tanh().item())
    assert correlation < 0.5 if weight > 0 else correlation > 0.8


@pytest.mark.parametrize("name", ESTIMATORS)
def test_gradient_is_not_zero_when_every_example_has_its_own_class(name):
    a, b, _ = gaussians(0.5)
    labels = torch.randperm(345)[:SIZE]
    ESTIMATORS[name](FEATURES).penalty(a.requires_grad_(), b, labels, 1.0).backward()
    assert a.grad.norm(dim=1).min() > 1e-5


@pytest.mark.parametrize("name", ESTIMATORS)
def test_identical_examples_give_a_finite_gradient(name):
    a = torch.ones(2, FEATURES, requires_grad=True)
    ESTIMATORS[name](FEATURES).penalty(a, a.detach(), torch.tensor([0, 0]), 1.0).backward()
    assert a.grad.isfinite().all()
