"""Diversity transferring: a site's inputs, as they would look at other sites.

A style is the mean of a site's inputs and the root of their covariance. For images that is a
3x3 matrix over the colours, and for vectors a deviation per column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.methods.exchange import Exchange, LocalResult, Part, Update, nothing
from unskew.methods.phase import Batch
from unskew.tensors import Tensors, prefixed, section

STYLE = "styles/"
MOST_STYLES = 16
"""Styles in a message, so that traffic does not grow with the number of sites."""
STYLE_FLOOR = 0.02
"""Added to each deviation, so that the noise of a flat channel is not blown up."""
NOISE = 2
"""The random values that `restyled` needs for each example."""


def exchange() -> Exchange:
    """Each site keeps its own style, and the server those that it is given."""
    parts = {STYLE: Part("each", "statistics", optional=True)}
    return Exchange("styles", parts, nothing, _measure, _reply, gather_styles)


def some_styles(server: Tensors, rng: np.random.Generator) -> Tensors:
    styles = section(server, STYLE)
    picks = rng.permutation(len(next(iter(styles.values()), ())))[:MOST_STYLES]
    return {STYLE + name: values[picks] for name, values in styles.items()}


def restyled(batch: Batch, share: float) -> tuple[Tensor, Tensor | None]:
    """The inputs, with a share of them in a random site's style, and a vector for each style.

    Without styles to draw from, the inputs stay as they are.
    """
    own, others = section(batch.private, STYLE), section(batch.message, STYLE)
    if not (own and others and share):
        return batch.x, None
    means, roots = (torch.cat([own[name][None], others[name]]) for name in ("mean", "root"))
    pick, coin = torch.special.ndtr(batch.noise).unbind(1)
    drawn = (1 + (pick * (len(means) - 1)).long()).clamp(max=len(means) - 1) * (coin <= share)
    if own["root"].ndim == 1:
        x = torch.addcmul(means[drawn], batch.x - own["mean"], (roots / own["root"])[drawn])
        return x, means[drawn]
    maps = roots @ own["inverse"]
    places = (..., *[None] * (batch.x.ndim - 2))
    x = (means - maps @ own["mean"])[drawn][places]
    # Channel by channel, which keeps the images' layout in memory.
    for channel, column in zip(batch.x.split(1, 1), maps[drawn].unbind(2), strict=True):
        x = torch.addcmul(x, channel, column[places])
    return x, F.normalize(roots, dim=2).flatten(1)[drawn]


def _measure(model: Any, batch: Batch) -> Tensors:
    x = batch.x.double().movedim(1, -1).flatten(0, -2)
    squares = x.T @ x if batch.x.shape[2:] else x.square().sum(0)
    return {"count": torch.tensor(len(x)), "sum": x.sum(0), "squares": squares}


def _reply(result: LocalResult) -> tuple[Tensors, Tensors]:
    mean, squares = (result.measured[k] / result.measured["count"] for k in ("sum", "squares"))
    if squares.ndim == 1:
        style = {"mean": mean, "root": (squares - mean.square()).clamp(min=0).sqrt() + STYLE_FLOOR}
    else:
        variances, axes = torch.linalg.eigh(squares - mean.outer(mean))
        style = {
            "mean": mean,
            "root": axes * (variances.clamp(min=0).sqrt() + STYLE_FLOOR) @ axes.T,
        }
    inverse = {"inverse": style["root"].inverse().contiguous()} if squares.ndim == 2 else {}
    kept, sent = ({n: v.float() for n, v in each.items()} for each in (style | inverse, style))
    return prefixed(kept, STYLE), prefixed(sent, STYLE)


def gather_styles(
    server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
) -> Tensors:
    given = [update.tensors for update in each if update.tensors]
    names = given[0] if given else ()
    return server | {name: torch.stack([style[name] for style in given]) for name in names}
