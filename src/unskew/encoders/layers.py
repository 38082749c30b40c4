"""A backbone as a row of stages, and features from several of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unskew.errors import InputError


def stages_of(backbone: nn.Module) -> list[nn.Module]:
    """Those that timm names. In any other network, the members of its largest list of layers."""
    for network in backbone.modules():
        info: Any = getattr(network, "feature_info", None)
        if info:
            return [network.get_submodule(each["module"]) for each in getattr(info, "info", info)]

    def size(module: nn.Module) -> int:
        return sum(weight.numel() for weight in module.parameters())

    lists = [m for m in backbone.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    largest = max(lists, key=size, default=[backbone])
    return [stage for stage in largest if size(stage)]


def places_of(backbone: nn.Module, layers: Sequence[int]) -> list[int]:
    count = len(stages_of(backbone))
    for layer in (layer for layer in layers if not 1 <= abs(layer) <= count):
        raise InputError(
            f"The backbone has {count} stages, so `layers` cannot name stage {layer}. Count "
            f"from 1 to {count}, or back from -1."
        )
    return sorted({layer - 1 if layer > 0 else count + layer for layer in layers})


def has_channels_last(backbone: nn.Module) -> bool:
    return any(getattr(module, "output_fmt", None) == "NHWC" for module in backbone.modules())


class SeveralLayers(nn.Module):
    """Joins the backbone's output with some stages' outputs, each averaged over the image.

    Early stages see texture and colour, which the last has learned to ignore. With `deviations`,
    each also says how much it varies over the image. Each vector is scaled to a mean square of 1,
    so that no stage drowns out another.
    """

    def __init__(
        self, backbone: nn.Module, layers: Sequence[int], deviations: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.deviations = backbone, deviations
        self.places = places_of(backbone, layers)
        self.channels_last = has_channels_last(backbone)

    def forward(self, x: Tensor) -> Tensor:
        vectors: list[Tensor] = []
        stages = stages_of(self.backbone)
        with ExitStack() as hooks:
            for place in self.places:
                hook = stages[place].register_forward_hook(
                    lambda _, __, output: vectors.extend(self._pooled(output))
                )
                hooks.enter_context(hook)
            vectors.append(self.backbone(x))
        return torch.cat([F.normalize(v, dim=1) * v.shape[1] ** 0.5 for v in vectors], dim=1)

    def _pooled(self, output: Tensor | Sequence[Tensor]) -> list[Tensor]:
        values = output if isinstance(output, Tensor) else output[0]
        if values.ndim < 3:
            return [values]
        places: tuple[int, ...] = (1, 2) if self.channels_last else (2, 3)
        if values.ndim == 3:  # a few of a transformer's tokens are far longer than the rest
            values, places = F.layer_norm(values, values.shape[2:]), (1,)
        if not self.deviations:
            return [values.mean(places)]
        mean = values.mean(places, keepdim=True)
        # Several times quicker than `std`. The floor keeps the root's gradient finite.
        variance = (values - mean).square().mean(places).clamp(min=1e-12)
        return [mean.flatten(1), variance.sqrt()]
