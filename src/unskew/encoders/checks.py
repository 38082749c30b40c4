"""A trial of a backbone before it is used: it must see the whole image, and alike each time."""

from bisect import bisect_left

import torch
from torch import nn

from unskew.errors import InputError


@torch.no_grad()
def check_sees_all(backbone: nn.Module, name: str, side: int) -> None:
    """Strides and patches drop what is left over at the bottom and the right, without a word."""
    image = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    features = backbone.eval()(image)

    def differs(x: torch.Tensor) -> bool:
        return not (backbone(x) - features).norm() <= 1e-5 * features.norm()

    def reads_corner(pixels: int) -> bool:
        """NaN reaches the features from any pixel that is read, whatever the weights are."""
        x = image.clone()
        x[..., -pixels:, -pixels:] = torch.nan
        return differs(x)

    if not features.isfinite().all():
        return  # there is nothing to compare, and training will say so
    if differs(image):
        raise InputError(
            f"Backbone {name!r} gives other features each time it sees the same image, so its "
            "answers would be random. Choose another."
        )
    if not reads_corner(1):
        lost = bisect_left(range(1, side), True, key=reads_corner)
        raise InputError(
            f"At {side} px, backbone {name!r} would cut {lost} px off the bottom and the right of "
            f"each image. Use --image-size {side - lost}, or another that its patches or strides "
            "fit."
        )
