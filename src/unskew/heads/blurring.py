"""Second moments that do not tell who took part. It is no formal guarantee.

With few patients for each feature, exact ones span just those patients' vectors, and a site sends
only the strong directions of a noisy copy. With more, it sends those of made-up patients who
resemble its own. Its class sums stay exact.
"""

import hashlib
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from unskew.heads.moments import MOST_EXACT, Moments, positive_power
from unskew.privacy.floor import Floor
from unskew.privacy.frame import Sample
from unskew.privacy.gaussian import clipped
from unskew.tensors import Tensors

SIGNAL = 0.55
"""In deviations of the best test, which then has an AUROC of 0.65 on Gaussian data."""
EDGE = 22.0
"""The variance that a direction needs to show through the noise, in patients' worth."""
MOST_NOISE = 1.5
"""Beside a patient's part of 1. With few features, it hides them before it reaches that edge."""
SPREAD_NOISE = 2.0
"""On the logarithm of each deviation, times the root of the features over the patients."""
MOST_FOR_A_MEAN = 50
"""A mean that `between` tells needs a quarter as many patients as features, and at most these."""


def discreet_contribution(moments: Moments, sample: Sample, side: int, floor: Floor) -> Tensors:
    """`sample` holds the examples of `moments`, whose first `side` columns are features."""
    if floor.patients <= 1 or not (sample.size and _are_telling(moments, sample, floor)):
        return moments.contribution()
    merged = _merged_classes(moments, sample)
    count, rng = _made_up_patients(sample.size, len(moments.squares)), _secret_generator(sample)
    if count >= 2 * len(moments.squares):
        within = _resampled(moments, sample, count, rng)
    else:
        within = _strong_directions(moments, sample, side, rng)
    return moments.contribution(within, merged.sums.T @ merged.means)


def curved_contribution(moments: Moments, sample: Sample, floor: Floor) -> Tensors:
    """Sums of many curves of a few patients could be solved for their rows, so they stay here.

    So do second moments that would have to be blurred past all use.
    """
    side, classes = len(moments.squares), len(moments.counts)
    if floor.patients <= 1:
        return moments.contribution() | {"patients": torch.tensor(sample.size).double()}
    is_large = _patients_by_class(sample, classes) >= max(side / 2, floor.patients)
    kept = is_large[sample.labels]
    size = len(sample.units[kept].unique())
    if not size or _made_up_patients(size, side) < 2 * side:
        sent = {name: 0 * value for name, value in moments.contribution().items()}
        return sent | {"patients": torch.tensor(0).double()}
    if not kept.all():
        whole = sample
        sample = Sample(
            lambda: (x[is_large[y]] for x, y, _ in whole), whole.labels[kept], whole.units[kept]
        )
        moments = reduce(add, (Moments.of(x, y, classes) for x, y, _ in sample))
    # Were they exact, the difference from the straight ones would be those of the small classes.
    sent = discreet_contribution(moments, sample, side, replace(floor, is_repeat=True))
    return sent | {"patients": torch.tensor(size).double()}


def _patients_by_class(sample: Sample, classes: int) -> Tensor:
    pairs = (sample.units * classes + sample.labels).unique()
    return torch.bincount(pairs % classes, minlength=classes)


def _secret_generator(sample: Sample) -> np.random.Generator:
    """It follows from the data, in any order, so a repeated request gives nothing to average."""
    traces = torch.cat([x.float().view(torch.int32).sum(1) for x, _, _ in sample])
    secret = hashlib.sha256(traces.sort().values.numpy().tobytes()).digest()
    return np.random.default_rng(int.from_bytes(secret))


def _made_up_patients(size: int, side: int) -> int:
    """The most for which a patient moves the moments by no more than `SIGNAL`."""
    return int(size**2 / max(side**2 / 2 / SIGNAL**2 - size, size))


def _resampled(moments: Moments, sample: Sample, count: int, rng: np.random.Generator) -> Tensor:
    """The scatter of Gaussian draws. Its errors are those of a smaller site, in every direction."""
    from scipy.stats import wishart

    scale, side = _inverse_lengths(moments), len(moments.squares)
    fourth = sum((((x - moments.means[y]) * scale) ** 4).sum(0) for x, y, _ in sample)
    # A rare finding varies too little to hide one patient, so the draws get more of it for a while.
    excess = (fourth * moments.counts.sum() - 3).clamp(min=0)
    jitter = (MOST_NOISE * excess / sample.size**0.5).diag()
    root = positive_power(moments.scatter * scale.outer(scale) + jitter, 0.5)
    drawn = torch.tensor(wishart.rvs(count, np.eye(side), random_state=rng)).reshape(side, side)
    lengths = (1 / scale).nan_to_num(posinf=0)
    # As much stays as the draws may err by, or a direction with no variance would seem a sure sign.
    taken = jitter * (1 - (side / count) ** 0.5) ** 2
    return positive_power(root @ drawn @ root / count - taken, 1) * lengths.outer(lengths)


def _are_telling(moments: Moments, sample: Sample, floor: Floor) -> bool:
    """Whether exact second moments would say something of fewer patients than the floor."""
    if floor.is_repeat or sample.size < len(moments.squares) ** 2:
        return True
    scale = _inverse_lengths(moments)
    inverse = torch.linalg.pinv(moments.scatter * scale.outer(scale), rtol=1e-9, hermitian=True)
    first = next(iter(sample))[0]
    usual = first.median(0).values
    has_cells = (first == usual).double().mean(0) >= 0.5
    leverages, both = [], torch.zeros(2 * [2 * int(has_cells.sum())]).double()
    for x, y, weights in sample:
        z = (x - moments.means[y]) * scale
        leverages.append((z @ inverse * z).sum(1))
        is_usual = (x == usual)[:, has_cells]
        cells = torch.cat([is_usual, ~is_usual], 1).double()
        both += cells.T * weights @ cells
    # Where some sum of features is zero for all but k patients, each has a leverage of 1/k or more.
    leverage = float(sample.units.bincount(torch.cat(leverages)).max())
    is_small = (both > 0) & (both < floor.patients - 1e-6)
    return leverage >= 1 / floor.patients or bool(is_small.any())


def _strong_directions(
    moments: Moments, sample: Sample, side: int, rng: np.random.Generator
) -> Tensor:
    """Of the first `side` columns. The rest are targets, whose products are like class sums."""
    scatter, size = moments.scatter, sample.size
    scale = _inverse_lengths(moments)[:side] * float(moments.freedom) ** 0.5
    noise = min(MOST_NOISE, EDGE / (2 * side) ** 0.5)
    squares, radius = torch.zeros(side, side).double(), (0.8 * side) ** 0.5
    for x, y, weights in sample:
        z = clipped((x - moments.means[y])[:, :side] * scale / radius).float()
        squares += z.T * weights.float() @ z
    drawn = noise * torch.from_numpy(rng.standard_normal((side, side)))
    shape = denoised(squares + (drawn + drawn.T) / 2, noise, 0.1 * size)
    lengths = _noisy_lengths(moments, side, size, rng) / shape.diag().sqrt()
    blurred = scatter.clone()
    blurred[side:, side:] = scatter.diag()[side:].diag()
    blurred[:side, :side] = shape * lengths.outer(lengths)
    return blurred


def _merged_classes(moments: Moments, sample: Sample) -> Moments:
    """With the smallest classes as one, since a site's means can be told from the total."""
    fewest = min(MOST_FOR_A_MEAN, len(moments.squares) / 4)
    patients, order = _patients_by_class(sample, len(moments.counts)).sort(stable=True)
    is_short = patients.cumsum(0) - patients < fewest
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order)) * ~((patients < fewest) | is_short)
    counts, sums = (0 * each for each in (moments.counts, moments.sums))
    counts, sums = (
        counts.index_add(0, places, moments.counts),
        sums.index_add(0, places, moments.sums),
    )
    return Moments(counts, sums, moments.squares)


def edge_of(noise: float, side: int) -> float:
    """The largest eigenvalue of noise of this deviation, once it is made symmetric."""
    return float(noise * (2 * side) ** 0.5)


def denoised(
    noisy: Tensor, noise: float, least_trace: float, usual: Tensor | None = None
) -> Tensor:
    """Directions that stand out keep what is not noise (Gavish and Donoho, 2017).

    The rest of the variance is spread evenly, or as in the correlations that are `usual`.
    """
    side = len(noisy)
    edge, trace = edge_of(noise, side), max(float(noisy.trace()), least_trace)
    precise = noisy if side <= MOST_EXACT else noisy.float()
    values, vectors = torch.linalg.eigh(precise)
    gaps = values - trace / side
    strong = gaps.sign() * (gaps**2 - edge**2).clamp(min=0).sqrt()
    least = 0.05 * min(trace / side, edge)
    rest = max((trace - float(strong.sum())) / side, least)
    found: Tensor = (vectors * (strong + rest).clamp(min=least) @ vectors.T).double()
    if usual is None or (strong < 0).any():  # the data can then speak for itself
        return found
    return found + rest * (usual - torch.eye(side)) * 0.75


def _noisy_lengths(moments: Moments, side: int, size: int, rng: np.random.Generator) -> Tensor:
    """The roots of the scatter's diagonal. What the noise hides is guessed from the means."""
    varies = _inverse_lengths(moments)[:side] > 0
    count, noise = int(varies.sum()), SPREAD_NOISE * side**0.5 / size
    logs = moments.scatter.diag()[:side][varies].log().numpy() / 2 + rng.normal(0, noise, count)
    if count > 10:
        sizes = moments.sums.sum(0)[:side][varies].abs().log().clamp(min=-50).numpy()
        basis = np.column_stack([np.ones(count), sizes])
        guess = basis @ np.linalg.lstsq(basis, logs, rcond=None)[0]
        logs = guess + (logs - guess) * max(0, 1 - noise**2 / max((logs - guess).var(), 1e-12))
    return torch.zeros(side).double().masked_scatter(varies, torch.from_numpy(logs).exp())


def _inverse_lengths(moments: Moments) -> Tensor:
    """0 for a feature that is constant within classes, whatever the rounding."""
    squares = moments.scatter.diag()
    return squares.rsqrt().where(squares > 1e-12 * moments.squares.diag(), 0)
