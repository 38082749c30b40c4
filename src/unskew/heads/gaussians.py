"""From moments to linear heads, for a range of beliefs about how far the sites are alike.

A class is a Gaussian. Its mean at a site is `invariant[class] + offset[site] + residual`, and
variances of offsets and residuals are in units of the variance within a class. A head has a row
per class, whose last value is the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.errors import Diverged
from unskew.heads.moments import Moments, Totals, positive_power
from unskew.randomness import generator

RESIDUAL_SHARES = (1.0, 0.1)
"""Of the residual variance that is measured. Much of it lies where it says nothing of the class."""
COVARIANCES = ((0.0, 0.5), (0.5, 0.0), (1.0, 0.5), (1.0, 1.0))
"""How far each goes from the measured blend toward pooling, and from light to heavy shrinkage."""
COVARIANCES_ALONE = ((0.0, 0.0), (0.0, 0.5), (0.0, 1.0))
HEAVY_SHRINKAGE = 3.0
DIVERSITY = 3.0
"""How much the shared model discounts the directions in which sites differ. Pooling has 1."""
MODESTY = 0.4
"""The usual factor that calibrates logits. A Gaussian model is surer than it should be."""
SHARED_MODESTY = 0.5
"""The same for the shared model, before what it allows for few examples and for strangers."""
MOST_SURPRISE = 30.0
UNKNOWN = 1e6
"""The variance of a mean of which nothing is known."""
NEVER = -30.0
"""The logit of a class that nobody holds, where the others average 0."""
ESTABLISHED = 5
"""A class with fewer patients in the whole federation may be a slip of the pen."""
PROBES = 16
MOST_RIDGES = 30


@dataclass(frozen=True)
class Means:
    """Class means in standardised features, and the variance of each one's error."""

    values: Tensor
    noise: Tensor


def own_heads(own: Moments, others: Totals | None) -> Tensor:
    """The candidates for a site's model, as (candidate, class, feature)."""
    size, freedom = float(own.counts.sum()), float(own.freedom)
    centre = own.sums.sum(0) / max(size, 1)
    spread = _spread(own.scatter, own.counts, own.means)
    if others is None:
        scale = standardising(spread / size, centre, size)
        values = (own.means - centre) * scale * (own.counts > 0)[:, None]
        means = [Means(values, 1 / own.counts.clamp(min=1))]
        alone = _standardised(own.scatter, freedom, scale)
        heads = [_heads(means, alone, freedom, weight)[0] for _, weight in COVARIANCES_ALONE]
        return _in_raw_units(torch.cat(heads), centre, scale, own.counts > 0)

    everyone = size + float(others.counts.sum())
    spread = spread + _spread(others.scatter, others.counts, others.means)
    scale = standardising(spread / everyone, centre, everyone)
    ours = _standardised(own.scatter, freedom, scale)
    theirs = _standardised(others.scatter, others.freedom, scale)
    pooled_share = freedom / max(freedom + others.freedom, 1)
    pooled = theirs.lerp(ours, pooled_share)
    measured_share = _own_share(ours, freedom, theirs, others.freedom, pooled)
    means = _blended_means(own, others, centre, scale, float(pooled.trace()))
    heads = []
    for pooling, weight in COVARIANCES:
        share = measured_share + pooling * (pooled_share - measured_share)
        worth = 1 / (share**2 / max(freedom, 1) + (1 - share) ** 2 / max(others.freedom, 1))
        heads.append(_heads(means, theirs.lerp(ours, share), worth, weight)[0])
    return _in_raw_units(torch.cat(heads), centre, scale, (own.counts > 0) | others.known)


def shared_head(totals: Totals, balanced: bool) -> Tensor:
    """For a stranger, whose offset is unknown. Its temperature is a rule of thumb from the sums."""
    size, known = float(totals.counts.sum()), totals.known
    centre = totals.counts @ totals.means / size
    spread = _spread(totals.scatter + totals.between_sites, totals.counts, totals.means)
    scale = standardising(spread / size, centre, size)
    within = _standardised(totals.scatter, totals.freedom, scale)
    between = _positive_part(_standardised(totals.between_sites, size, scale))
    invariant, noise = totals.invariant
    means = Means((invariant - centre) * scale * known[:, None], noise.diag())
    covariance = within + DIVERSITY * between
    (head,), (shrunk,) = _heads([means], covariance, totals.freedom, 0.5)
    (naive,), _ = _heads([means], within, totals.freedom, 0.5)
    weights, naive = ((each - each[known].mean(0))[known, :-1] for each in (head, naive))
    # Calibrated logits vary about as far as the true class is ahead.
    lead = ((weights * shrunk[known]).sum() / _variance(weights, covariance)).nan_to_num(1.0)
    # New examples vary more, the more features there are for each one that was fitted.
    overfit = 1 + len(within) / max(totals.freedom, 1)
    # The head avoids the differences that it saw. A naive one shows what unseen ones would do.
    surprise = (1 + _variance(naive, between) / _variance(naive, within)).nan_to_num(1.0)
    doubt = overfit * surprise.clamp(1, MOST_SURPRISE) ** (1 / 3)
    temperature = SHARED_MODESTY * lead.clamp(0.1, 1 + HEAVY_SHRINKAGE) / doubt
    head = _in_raw_units(temperature * head[None], centre, scale, known)[0]
    prior = balanced_prior(totals.examples) if balanced else totals.examples / totals.examples.max()
    prior = prior.where(known, 1).log()
    head[:, -1] += prior.where(known, NEVER + prior.min())
    return head


def _positive_part(between: Tensor) -> Tensor:
    """Sites that merge their small classes leave it negative along the classes' differences."""
    is_negative = torch.linalg.cholesky_ex(between + 1e-2 * torch.eye(len(between))).info
    return positive_power(between.nan_to_num(), 1) if is_negative else between


def _variance(weights: Tensor, covariance: Tensor) -> Tensor:
    return (weights @ covariance * weights).sum()


def balanced_prior(examples: Tensor) -> Tensor:
    """Equal for all classes, but one of a row or two would take its neighbours' answers."""
    weights = (examples.clamp(1, ESTABLISHED) / ESTABLISHED) ** 3
    return weights / weights.max()


def _blended_means(
    own: Moments, others: Totals, centre: Tensor, scale: Tensor, variance: float
) -> list[Means]:
    """The posterior of the site's means: the others' are the prior, and its own the evidence."""
    counts, identity = own.counts, torch.eye(len(own.counts))
    ours = (own.means - centre) * scale * (counts > 0)[:, None]
    pooled = (others.means - centre) * scale * others.known[:, None]
    offset, residual = _variance_components(ours - pooled, counts, others.counts, variance)
    invariant, errors = others.invariant
    invariant = (invariant - centre) * scale * others.known[:, None]
    # Sites that differ count about equally. Sites that do not are best counted by their examples.
    alike = 1 / (1 + (offset + residual) * float(others.counts[others.known].mean()))
    prior = invariant.lerp(pooled, alike)
    errors = errors.lerp((others.known / others.counts.clamp(min=1)).diag(), alike)
    errors = errors + (UNKNOWN * ~others.known).diag()
    blends = []
    for share in RESIDUAL_SHARES:
        theirs = torch.linalg.inv(
            (errors + offset + share * residual * identity) * counts + identity
        )
        mine = identity - theirs
        noise = (theirs @ errors * theirs).sum(1) + (mine**2 / counts.clamp(min=1)).sum(1)
        blends.append(Means(theirs @ prior + mine @ ours, noise))
    return blends


def _variance_components(
    differences: Tensor, ours: Tensor, theirs: Tensor, variance: float
) -> tuple[float, float]:
    """The offset is what all classes' differences have in common, and the residual is the rest."""
    both = (ours > 0) & (theirs > 0)
    if not (both.any() and variance > 0):
        return 1.0, 1.0
    chance = 1 / ours[both] + 1 / theirs[both]
    products = differences[both] @ differences[both].T / variance - chance.diag()
    total = max(0.0, float((products.diag() / chance).sum() / (1 / chance).sum()))
    pairs = (1 / chance.outer(chance)).fill_diagonal_(0)
    common = float((pairs * products).sum() / pairs.sum()) if len(pairs) > 1 else total / 2
    offset = min(max(common, 0.0), total)
    return offset, total - offset


def _own_share(
    ours: Tensor, our_freedom: float, theirs: Tensor, their_freedom: float, pooled: Tensor
) -> float:
    """The weight of the site's own covariance that gives the least squared error."""
    if not (our_freedom and their_freedom):
        return float(bool(our_freedom))
    unit = float(pooled.trace() ** 2 + pooled.square().sum()) or 1.0
    our_noise, their_noise = unit / our_freedom, unit / their_freedom
    return 1 - our_noise / max(float((ours - theirs).square().sum()), our_noise + their_noise)


def _heads(
    means: Sequence[Means], covariance: Tensor, freedom: float, weight: float
) -> tuple[Tensor, Tensor]:
    """A discriminant for each set of means, and the means as it believes them.

    The covariance's shrinkage goes from light at a `weight` of 0 to heavy at 1.
    """
    side, light = len(covariance), _light_shrinkage(covariance, max(freedom, 1))
    shrinkage = light ** (1 - weight) * max(HEAVY_SHRINKAGE, 2 * light) ** weight
    factor, shrinkage = factorised(covariance, shrinkage)
    values = torch.stack([each.values for each in means]).float()
    probes = torch.from_numpy(generator(0, "probes").choice([-1, 1], (PROBES, side))).float()
    solved = torch.cholesky_solve(torch.cat([probes, values.flatten(0, 1)]).T, factor).T
    weights = solved[PROBES:].reshape(values.shape)
    # Noise lengthens a mean, and most of all a rare class's. The probes say how far.
    dimensions = (side - shrinkage * (probes * solved[:PROBES]).sum() / PROBES).clamp(min=1)
    noise = dimensions * torch.stack([each.noise for each in means]).float()
    lengths = (weights * values).sum(2)
    trust = _reliability(lengths, noise, dimensions)
    heads = torch.cat([weights * trust[..., None], (-(trust**2) * lengths / 2)[..., None]], 2)
    # Shrinkage flattens the logits. Undoing most of that puts all candidates on a like scale.
    return heads * (1 + shrinkage) ** 0.75, values * trust[..., None]


def _reliability(lengths: Tensor, noise: Tensor, dimensions: Tensor) -> Tensor:
    """The share of each mean's squared length that is signal, as in James and Stein's estimator.

    The classes share one estimate of the signal, which is no less than its own standard error.
    """
    is_held = lengths > 0
    typical = lengths.where(is_held, torch.nan).nanmedian(1, keepdim=True).values
    weights = (1 / (noise + typical)).where(is_held, 0)
    shares = F.normalize(weights, 1, 1)
    length, chance = ((shares * each).sum(1, keepdim=True) for each in (lengths, noise))
    signal = (length - chance).maximum(chance * (2 / dimensions).sqrt())
    return (signal / (signal + noise)).nan_to_num(1.0)


def factorised(covariance: Tensor, ridge: float) -> tuple[Tensor, float]:
    """Cholesky's factor, with a ridge that grows until it outweighs the rounding in the sums."""
    identity = torch.eye(len(covariance))
    for _ in range(MOST_RIDGES):
        factor, failure = torch.linalg.cholesky_ex(covariance + ridge * identity)
        if not failure:
            return factor, ridge
        ridge *= 4
    raise Diverged("The closed form has no solution, because some features are not finite.")


def _light_shrinkage(covariance: Tensor, freedom: float) -> float:
    """The odds that an entry off the diagonal is noise, as Ledoit and Wolf (2004) weigh them."""
    diagonal = covariance.diag().double()
    noise = float(diagonal.sum() ** 2 - diagonal.square().sum()) / freedom
    signal = float(covariance.square().sum() - diagonal.square().sum()) - noise
    odds = noise / signal if signal > noise / 10 else 10.0 * (noise > 0)
    # A few strong directions make those odds low, while the many weak ones are still noisy.
    return max(odds, min(0.3 * len(covariance) / freedom, 0.5), 1e-4 + 1e-6 * len(covariance))


def _spread(scatter: Tensor, counts: Tensor, means: Tensor) -> Tensor:
    """Each feature's sum of squares about its overall mean."""
    return scatter.diag() + counts @ (means - counts @ means / counts.sum().clamp(min=1)) ** 2


def standardising(variances: Tensor, centre: Tensor, examples: float) -> Tensor:
    """What standardises each feature, so that units do not matter. A constant one is ignored."""
    varies = variances > 1e-12 * centre**2
    logs = variances.where(varies, 1).log()
    if varies.sum() > 2:  # variances that differ only by chance are drawn together
        chance = min(1.0, 2 / examples / max(float(logs[varies].var()), 1e-12))
        logs = logs.lerp(logs[varies].mean(), chance)
    return (-logs / 2).exp() * varies


def _standardised(scatter: Tensor, freedom: float, scale: Tensor) -> Tensor:
    return (scatter * (scale / max(freedom, 1)) * scale[:, None]).float()


def _in_raw_units(heads: Tensor, centre: Tensor, scale: Tensor, known: Tensor) -> Tensor:
    """With logits that average 0 over the known classes."""
    heads = (heads - heads[:, known].mean(1, keepdim=True)).double() * known[:, None]
    weights = heads[..., :-1] * scale
    return torch.cat([weights, (heads[..., -1] - weights @ centre)[..., None]], 2)
