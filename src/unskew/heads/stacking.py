"""A site's own head: the mixture of candidates that predicts its held-out examples best."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.heads.moments import Moments, Totals
from unskew.randomness import generator

if TYPE_CHECKING:
    from unskew.heads.head import Head

FOLDS = 3
MOST_HELD_OUT = 3000
MOST_HELD_OUT_LOGITS = 400_000
DOUBTFUL, SURE = 1.0, 3.0
"""A gain from curves, in standard errors."""
COST_OF_COLUMNS = 1.0
"""They must gain so much more, since whoever uses the model then has to give them."""
EVEN_MIXTURE = 3.0
"""The pull toward an even mixture, in examples. It decides for a site that has almost none."""


@dataclass(frozen=True)
class Mixture:
    """What cross-validation chose."""

    weights: Tensor
    temperature: float
    rows: Tensor | None = None
    outputs: Tensor | None = None
    """For those training examples, what the mixture said while they were held out."""
    losses: Tensor | None = None
    """Of those outputs. Without them, the head never bends."""

    def toward(self, other: Self, share: float) -> Self:
        if not 0 < share < 1 or self.outputs is None or other.outputs is None:
            return other if share >= 1 else self
        return replace(
            self,
            weights=self.weights.lerp(other.weights, share),
            temperature=self.temperature + share * (other.temperature - self.temperature),
            outputs=self.outputs.lerp(other.outputs, share),
        )

    def held_out(self) -> dict[str, Tensor]:
        if self.rows is None or self.outputs is None:
            return {}
        return {"rows": self.rows, "outputs": self.outputs}


class LocalData(NamedTuple):
    """A site's training examples."""

    features: Callable[[Tensor], Iterable[Tensor]]
    """From the numbers of some examples to their features, in batches."""
    labels: Tensor
    targets: Tensor | None
    groups: Tensor
    class_weights: Tensor


class Fold(NamedTuple):
    moments: Moments
    rows: Tensor
    """A sample of the fold's examples."""
    held_out: Tensor
    """Their features."""
    patients: Tensor
    """The number of groups in each class."""


class Trial(NamedTuple):
    """A fold, and the candidates that were solved without it."""

    fold: Fold
    heads: Tensor
    known: Tensor

    def outputs(self) -> Tensor:
        """As (candidate, example, output)."""
        return applied(self.heads, self.fold.held_out[:, : self.heads.shape[-1] - 1])


class LocalFit:
    """A site's training examples, as moments for each fold and a sample of each fold's features."""

    def __init__(self, solver: "Head", data: LocalData, folds: int = FOLDS) -> None:
        self.solver, self.labels, self.class_weights = solver, data.labels, data.class_weights
        self.groups = data.groups
        labels, groups, classes = data.labels, data.groups, solver.classes
        self.dealt, is_sampled = deal(labels, groups, folds), _sample(labels, classes)
        self.folds: list[Fold] = []
        for fold in self.dealt.unique():
            rows = (self.dealt == fold).nonzero()[:, 0]
            moments, held_out, left = None, [], rows
            for x in data.features(rows):
                batch, left = left[: len(x)], left[len(x) :]
                x = solver.columns(x, None if data.targets is None else data.targets[batch])
                measured = Moments.of(x, labels[batch], classes)
                moments = moments + measured if moments else measured
                held_out.append(x[is_sampled[batch]])
            assert moments is not None
            pairs = torch.stack([labels[rows], groups[rows]]).unique(dim=1)
            patients = pairs[0].bincount(minlength=classes)
            self.folds.append(Fold(moments, rows[is_sampled[rows]], torch.cat(held_out), patients))
        self.moments = reduce(add, (fold.moments for fold in self.folds))

    def head(self, others: Totals | None, mixture: Mixture | None = None) -> Tensor:
        """Alone, or with what the other sites know. A given `mixture` saves most of the time."""
        return self.mixed(self._every(others), mixture or self.cross_validate(others), others)

    def cross_validate(self, others: Totals | None) -> Mixture:
        folds = self.folds if len(self.folds) > 1 else ()
        return self._chosen([self._without(fold)._trial(fold, others) for fold in folds], others)

    def fold_heads(self, company: Sequence[Totals | None]) -> list[Tensor]:
        """In each company, the head that the site would have had without each fold.

        Its mixture too is chosen on the other folds, so a fold's outputs can be scored.
        """
        rests, heads = [self._without(fold) for fold in self.folds], []
        for others in company:
            trials = [r._trial(fold, others) for r, fold in zip(rests, self.folds, strict=True)]
            for rest, trial in zip(rests, trials, strict=True):
                mixture = rest._chosen([each for each in trials if each is not trial], others)
                heads.append(rest.mixed(trial.heads, mixture, others))
        return list(torch.stack(heads).split(len(self.folds)))

    def candidates(self, others: Totals | None) -> Tensor:
        """As (candidate, output, feature). By default there is one, from all sites pooled."""
        own = self.moments.contribution()
        totals = own | {
            n: v + own[n] for n, v in (others.tensors() if others else {}).items() if n in own
        }
        return self.solver.solve(Totals(totals))[None]

    def beside(self, straight: Tensor, columns: Tensor, others: Totals | None) -> Tensor:
        """From the candidates of an image's features and of its columns, those that take both."""
        added = columns.mean(0)[:, :-1]
        centre = self.moments.means[0, : added.shape[1]]
        return straight + torch.cat([added, -(added @ centre)[:, None]], 1)

    def choose(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        """From each fold's candidates. By default they count equally."""
        count = len(trials[0].heads if trials else self.candidates(others))
        return Mixture(torch.full([count], 1 / count).double(), 1.0)

    def mixed(self, candidates: Tensor, mixture: Mixture, others: Totals | None) -> Tensor:
        head: Tensor = torch.tensordot(mixture.weights, candidates, 1)
        return head

    def _without(self, fold: Fold) -> Self:
        """Subtracting the fold would leave its rounding, which passes for a constant's spread."""
        rest = copy.copy(self)
        rest.folds = [each for each in self.folds if each is not fold]
        rest.moments = reduce(add, (each.moments for each in rest.folds))
        return rest

    def _trial(self, fold: Fold, others: Totals | None) -> Trial:
        return Trial(fold, self._every(others), known_classes(self.moments, others))

    def _every(self, others: Totals | None) -> Tensor:
        """The straight candidates, and then any that bend."""
        if not self.solver.curves:
            return self.candidates(others)
        plain, second, curved = self.solver.plain, self.solver.second, others and others.curved
        straight = plain.padded(self._as(plain).candidates(others))
        more = second.padded(self._as(second).candidates(curved))
        return torch.cat([straight, self.beside(straight, more, curved) if second.span else more])

    def _as(self, solver: "Head") -> Self:
        part = copy.copy(self)
        part.solver, part.moments = solver, solver.of(self.moments)
        return part

    def _chosen(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        """Curves get a say as their gain grows surer, so no one example tips the choice."""
        if not self.solver.curves:
            return self.choose(trials, others)
        straight = self._as(self.solver.plain)
        count = len(straight.candidates(others))
        plain = straight.choose([t._replace(heads=t.heads[:count]) for t in trials], others)
        every = len(trials[0].heads if trials else self._every(others))
        plain = replace(plain, weights=F.pad(plain.weights, (0, every - count)))
        second = self.solver.second
        if len(trials) < 2 or (second.span and not self._varies(second.span[0])):
            return plain
        bent = self.choose(trials, others)
        lead = self._lead(bent, plain) - COST_OF_COLUMNS * bool(second.span)
        return plain.toward(bent, (lead - DOUBTFUL) / (SURE - DOUBTFUL))

    def _varies(self, features: slice) -> bool:
        squares, sums = self.moments.squares.diag()[features], self.moments.sums.sum(0)[features]
        return bool((squares - sums**2 / self.moments.counts.sum() > 1e-6 * squares).any())

    def _lead(self, first: Mixture, second: Mixture) -> float:
        """In held-out loss, as standard errors over patients."""
        if first.losses is None or second.losses is None or first.rows is None:
            return 0
        patients = self.groups[first.rows].unique(return_inverse=True)[1]
        gains = patients.bincount(second.losses - first.losses)
        error = float(gains.std()) * len(gains) ** 0.5 if len(gains) > 1 else 0
        return float(gains.sum()) / error if error else 0


def applied(heads: Tensor, x: Tensor) -> Tensor:
    """The outputs of one head, or of several stacked ones."""
    flat = heads.flatten(0, -2)
    outputs = torch.addmm(flat[:, -1], x.double(), flat[:, :-1].T)
    return outputs.view(len(x), *heads.shape[:-1]).movedim(0, -2)


def deal(labels: Tensor, groups: Tensor, folds: int, seed: int = 0) -> Tensor:
    """A fold for each example. A group stays whole, and each class is spread evenly."""
    _, groups = groups.unique(return_inverse=True)
    by_rarity = labels.bincount().argsort(stable=True).argsort()[labels]
    count = int(groups.max()) + 1
    rarest = by_rarity.new_zeros(count).scatter_reduce(
        0, groups, by_rarity, "amin", include_self=False
    )
    shuffled = torch.from_numpy(generator(seed, "folds").permutation(count))
    places = shuffled[rarest[shuffled].argsort(stable=True)].argsort()
    return places[groups] % folds


def known_classes(own: Moments, others: Totals | None) -> Tensor:
    return (own.counts > 0) | (others.known if others else False)


def _sample(labels: Tensor, classes: int) -> Tensor:
    """Which examples are scored when held out. Only common classes are thinned."""
    shuffled = torch.from_numpy(generator(0, "held out").permutation(len(labels)))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    most = min(MOST_HELD_OUT, MOST_HELD_OUT_LOGITS // classes)
    is_sampled = torch.zeros(len(labels), dtype=torch.bool)
    is_sampled[by_class[ranks.argsort(stable=True)[:most]]] = True
    return is_sampled
