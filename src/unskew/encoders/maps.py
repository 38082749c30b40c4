"""For segmentation: a frozen backbone's maps of features, and the light decoder that reads them."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unskew.encoders.layers import has_channels_last, places_of, stages_of
from unskew.errors import InputError

CELL, FINE_CELL = 14, 4
"""The pixels to a side of one of the backbone's vectors, and of one of the decoder's."""
USUAL_MAPS = 3
DROPPED = 0.4
"""The share of the features that a step does without. A site has few patients to learn from."""
PER_PIXEL = 4


class FeatureMaps(nn.Module):
    """Some stages' maps and the picture itself, as one vector of values from 0 to 255.

    They are cached as bytes. Unless `layers` names the stages, they are the last that give maps.
    """

    def __init__(self, backbone: nn.Module, layers: Sequence[int] | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.places = places_of(backbone, layers) if layers else None
        self.channels_last = has_channels_last(backbone)

    def forward(self, x: Tensor) -> Tensor:
        found: list[Tensor] = []
        stages = stages_of(self.backbone)
        with ExitStack() as hooks:
            for place in self.places or range(len(stages)):
                hook = stages[place].register_forward_hook(
                    lambda _, __, out: found.append(out if isinstance(out, Tensor) else out[0])
                )
                hooks.enter_context(hook)
            self.backbone(x)
        maps = [each for each in found if each.ndim > 2][None if self.places else -USUAL_MAPS :]
        if not maps:
            raise InputError("No stage of this backbone gives a map. Choose others with `layers`.")
        cells = torch.cat([self._cells(each.float(), x.shape[-1] // CELL) for each in maps], -1)
        return 255 * torch.cat([cells.flatten(1), x.movedim(1, -1).flatten(1)], 1)

    def _cells(self, values: Tensor, grid: int) -> Tensor:
        """As (picture, row, column, feature), between 0 and 1."""
        if values.ndim == 3:  # a transformer's other tokens come before those of the patches
            side = isqrt(values.shape[1])
            values = values[:, -side * side :].unflatten(1, (side, side))
        elif not self.channels_last:
            values = values.movedim(1, -1)
        if values.shape[1] != grid:
            values = F.interpolate(values.movedim(-1, 1), (grid, grid), mode="bilinear")
            values = values.movedim(1, -1)
        return (F.layer_norm(values, values.shape[-1:]) / 1.5).sigmoid()


class Decoder(nn.Module):
    """From `FeatureMaps` to a few features for each pixel, as (picture, row, column, feature).

    The coarse path finds the structures in the maps. The fine one draws their edges, and what is
    thinner than a cell, from the picture.
    """

    def __init__(self, length: int, side: int, outputs: int, width: float) -> None:
        super().__init__()
        self.side, self.grid = side, side // CELL
        self.channels = (length - 3 * side**2) // self.grid**2
        coarse, fine = (4 * max(1, round(size * width / 4)) for size in (64, 24))
        self.first = nn.Sequential(nn.Dropout2d(DROPPED), _block(self.channels, coarse, 1))
        self.context = nn.ModuleList(_block(coarse, coarse, 3, reach) for reach in (1, 2))
        self.narrow = nn.Conv2d(coarse, fine, 1)
        self.pixels = nn.Conv2d(3 * FINE_CELL**2, fine, 1)
        self.detail = nn.Sequential(_block(fine, fine, 3), _block(fine, fine, 3))
        self.last = nn.Conv2d(fine, FINE_CELL**2 * max(PER_PIXEL, outputs), 1)
        with torch.no_grad():  # the pixels of a cell start alike
            for weight in self.last.parameters():
                weight.unflatten(0, (FINE_CELL**2, -1))[1:] = weight[: len(weight) // FINE_CELL**2]

    def forward(self, x: Tensor) -> Tensor:
        cells, side = self.side // FINE_CELL, (FINE_CELL, FINE_CELL)
        maps, pixels = x.split([self.channels * self.grid**2, 3 * self.side**2], 1)
        maps = (maps.unflatten(1, (self.grid, self.grid, -1)) - 127.5) / 40
        pixels = pixels.unflatten(1, (cells, FINE_CELL, cells, -1)).transpose(2, 3).flatten(3)
        h = self.first(maps.movedim(-1, 1))
        for block in self.context:
            h = h + block(h)
        h = F.interpolate(self.narrow(h).float(), (cells, cells), mode="bilinear")
        h = h + self.detail(h + self.pixels(((pixels - 110) / 64).movedim(-1, 1)))
        found: Tensor = self.last(h).movedim(1, -1).unflatten(-1, (*side, -1)).transpose(2, 3)
        return found.flatten(1, 2).flatten(2, 3)


def _block(inputs: int, outputs: int, kernel: int, reach: int = 1) -> nn.Module:
    """GroupNorm keeps no statistics of a site, and takes out some of each picture's look."""
    layer = nn.Conv2d(inputs, outputs, kernel, 1, reach * (kernel // 2), reach, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(4, outputs), nn.ReLU())
