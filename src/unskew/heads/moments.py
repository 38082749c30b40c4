"""All that the closed form needs of some examples, and the sums that a site sends of it."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.tensors import Tensors, section

TYPICAL_TRUST = 50.0
"""The examples at which a site's class mean says as much as the others' do. It only weighs the
sites in the invariant means. Each site finds its own value."""
OFFSET_VARIANCE = 1.0
"""Of a whole site's shift, in units of the variance within a class."""
DEAD = 1e-5
"""The mean square of a channel that barely fires, beside the median one's."""
CURVED = "curved/"
MOST_EXACT = 512
"""With more features than this, the large tensors travel in single precision."""


@dataclass(frozen=True)
class Moments:
    """Sums over examples, in double precision. They can be added."""

    counts: Tensor
    sums: Tensor
    """A row per class."""
    squares: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, classes: int) -> "Moments":
        x, members = x.double(), F.one_hot(y, classes).double()
        return cls(members.sum(0), members.T @ x, _products(x))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.counts + other.counts, self.sums + other.sums, self.squares + other.squares
        )

    @cached_property
    def means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)[:, None]

    @cached_property
    def scatter(self) -> Tensor:
        """About the class means."""
        return torch.addmm(self.squares, self.sums.T, self.means, alpha=-1)

    @property
    def freedom(self) -> Tensor:
        """The degrees of freedom of `scatter`."""
        return (self.counts - 1).clamp(min=0).sum()

    def narrowed(self, columns: Tensor) -> "Moments":
        return Moments(self.counts, self.sums[:, columns], self.squares[columns][:, columns])

    def without_dead(self, features: int) -> "Moments":
        """A backbone's channel that barely fires would be lost in the rounding of a secure sum."""
        energies = self.squares.diag()
        is_live = energies >= DEAD * energies[:features].median()
        is_live[features:] = True
        return Moments(self.counts, self.sums * is_live, self.squares * is_live.outer(is_live))

    def contribution(self, within: Tensor | None = None, between: Tensor | None = None) -> Tensors:
        """The site's terms in the sums that the server forms.

        `precision` and `evidence` are its part of the normal equations for the invariant means,
        from which its own offset is eliminated. `noise` tells how uncertain that leaves them.
        `within` and `between` stand in for the exact scatter and squares of the class means.
        """
        weights = self.counts * TYPICAL_TRUST / (self.counts + TYPICAL_TRUST)
        precision = weights.diag() - weights.outer(weights) / (weights.sum() + 1 / OFFSET_VARIANCE)
        side = len(self.squares)
        bulk = {
            "sums": self.sums,
            "evidence": precision @ self.means,
            "within": triangle(self.scatter if within is None else within),
            "between": triangle(self.sums.T @ self.means if between is None else between),
        }
        return {
            "counts": self.counts,
            "freedom": self.freedom,
            "precision": precision,
            "noise": precision / self.counts.clamp(min=1) @ precision,
            **{name: v if side <= MOST_EXACT else v.float() for name, v in bulk.items()},
        }


class Totals:
    """The contributions of some sites, added up."""

    def __init__(self, total: Tensors) -> None:
        self._total = {name: value.double() for name, value in total.items()}
        self.counts = self._total["counts"]
        self.examples = self._total.get("examples", self.counts)
        """More than `counts` where there is noise, which makes each example worth less."""
        self.patients = float(self._total.get("patients", self.counts.sum()))
        self.curved = Totals.of_others(section(self._total, CURVED))
        """Those over a table's curves too, from the sites with enough patients to send them."""
        self.freedom = float(self._total["freedom"])
        self.means = self._total["sums"] / self.counts.clamp(min=1)[:, None] * self.known[:, None]

    @classmethod
    def of_others(cls, total: Tensors, *without: Tensors) -> "Totals | None":
        """Less some sites' contributions. None if nothing is left."""
        rest = {name: v.double() - sum(c[name] for c in without) for name, v in total.items()}
        return cls(rest) if rest and (rest["counts"] > 0.5).any() else None

    def tensors(self) -> Tensors:
        """In the precision in which they travel."""
        is_exact = self.means.shape[1] <= MOST_EXACT
        bulk = () if is_exact else ("within", "between")
        return {name: v.float() if name in bulk else v for name, v in self._total.items()}

    @property
    def known(self) -> Tensor:
        return self.counts > 0.5

    @cached_property
    def scatter(self) -> Tensor:
        """About each site's own class means."""
        return symmetric(self._total["within"])

    @cached_property
    def between_sites(self) -> Tensor:
        """The scatter of the sites' class means about the pooled ones."""
        return symmetric(self._total["between"]) - self.means.T * self.counts @ self.means

    @property
    def covariance(self) -> Tensor:
        """Of all examples, whatever their class and site."""
        centre = self.counts @ self.means / self.counts.sum()
        return (
            self.scatter + symmetric(self._total["between"])
        ) / self.counts.sum() - centre.outer(centre)

    @cached_property
    def invariant(self) -> tuple[Tensor, Tensor]:
        """The class means without the sites' offsets, and the covariance of their errors."""
        both = self.known.outer(self.known)
        inverse = torch.linalg.inv(self._total["precision"] * both + (~self.known).diag()) * both
        return inverse @ self._total["evidence"], inverse @ self._total["noise"] @ inverse


def positive_power(matrix: Tensor, power: float) -> Tensor:
    """Of a symmetric matrix's positive part."""
    # LAPACK can fail on the many equal eigenvalues of a low rank, so they are nudged apart.
    nudges = torch.linspace(0, 1e-13, len(matrix)).double() * matrix.abs().max()
    values, vectors = torch.linalg.eigh(matrix.double() + nudges.diag())
    found: Tensor = vectors * values.clamp(min=0) ** power @ vectors.T
    return found.to(matrix.dtype)


def triangle(matrix: Tensor) -> Tensor:
    return matrix[_upper(len(matrix))]


def symmetric(values: Tensor) -> Tensor:
    """The reverse of `triangle`."""
    side = int((2 * len(values)) ** 0.5)
    upper = values.new_zeros(side, side).masked_scatter_(_upper(side), values)
    return upper + upper.triu(1).T


def _upper(side: int) -> Tensor:
    return torch.ones(side, side, dtype=torch.bool).triu_()


def _products(x: Tensor) -> Tensor:
    """`x.T @ x` with little more than half the work, since it is symmetric."""
    if x.shape[1] < 128:
        return x.T @ x
    left, right = x.chunk(2, 1)
    cross = left.T @ right
    rows = [_products(left), cross], [cross.T, _products(right)]
    return torch.cat([torch.cat(row, 1) for row in rows])
