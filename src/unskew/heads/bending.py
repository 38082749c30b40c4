"""Whether a head should bend, judged from the totals alone."""

import torch
from torch import Tensor

from unskew.heads.gaussians import standardising
from unskew.heads.moments import Totals

MARGIN = 1.15
"""Curves also fit the flattening of a probability, which changes no answer."""
RIDGE = 1e-3


def curves_pay(totals: Totals, inputs: int, targets: int) -> bool:
    """The first `inputs` columns are the table's own, and the last ones any `targets`."""
    curved = totals.curved
    if curved is None or curved.known.sum() < min(2, int(totals.known.sum())):
        return False
    features = len(curved.scatter) - targets
    if curved.patients < 2 * features or 2 * curved.counts.sum() < totals.counts.sum():
        return False
    return _gain(curved, features, targets) > MARGIN * _gain(curved, inputs, targets) + 1


def tell_classes(totals: Totals) -> bool:
    """Whether these columns do, by five standard errors or more."""
    return bool(totals.known.sum() > 1) and _gain(totals, len(totals.scatter), 0) > 5**2


def _gain(totals: Totals, side: int, targets: int) -> float:
    """The squared signal, in standard errors, that a head on `side` features keeps on new data."""
    size, scatter = float(totals.counts.sum()), totals.scatter
    scale = standardising(scatter.diag()[:side] / size, torch.zeros(side), size)
    covariance = scatter[:side, :side] * scale.outer(scale) / size
    inverse = torch.linalg.inv(covariance + RIDGE * torch.eye(side))
    if targets:
        spreads = (scatter.diag()[-targets:] / size).clamp(min=1e-12).sqrt()
        signals = scatter[-targets:, :side] * scale / size / spreads[:, None]
        explained = _lengths(signals, inverse).clamp(max=0.999)
        ratio, directions = float((explained / (1 - explained)).sum()), targets
    else:
        means, shares = totals.invariant[0][:, :side] * scale, totals.counts / size
        ratio = float(shares @ _lengths(means - shares @ means, inverse))
        directions = int(totals.known.sum()) - 1
    # A patient's rows are no independent evidence.
    dimensions = float((inverse * covariance).sum())
    chance = dimensions * directions
    signal = max(ratio * (totals.patients - dimensions) - chance, 0)
    return signal**2 / (signal + chance + 1e-9) / (1 + dimensions / totals.patients * (not targets))


def _lengths(rows: Tensor, inverse: Tensor) -> Tensor:
    return (rows @ inverse * rows).sum(1)
