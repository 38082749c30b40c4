"""A trunk in bfloat16, which doubles its speed on hardware that has instructions for it."""

import copy

import torch
from torch import Tensor, nn

from unskew.config.settings import Settings
from unskew.tasks import TASKS


def has_bfloat16(device: torch.device) -> bool:
    """Elsewhere PyTorch imitates the instructions, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def tunes_in_bfloat16(settings: Settings, device: torch.device) -> bool:
    is_asked = settings.feature_precision == "bfloat16" and settings.precision != "float64"
    is_heavy = settings.trains_part or TASKS[settings.task].has_masks
    return is_heavy and is_asked and has_bfloat16(device)


class InBfloat16(nn.Module):
    """Only products are rounded. Folding BatchNorm into them would more than double the error."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = copy.deepcopy(trunk)
        for parent in list(self.trunk.modules()):
            for name, layer in parent.named_children():
                if type(layer) in (nn.Conv2d, nn.Linear):  # or autocast would do so for each batch
                    layer.to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
                elif _halves(layer):
                    setattr(parent, name, HalvingMaxPool())

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            features: Tensor = self.trunk(x)
        return features.float()


class HalvingMaxPool(nn.Module):
    """`nn.MaxPool2d(3, 2, 1)`, which on a CPU spends most of its time on the maxima's places."""

    def forward(self, x: Tensor) -> Tensor:
        for dim in (2, 3):
            lines = x.movedim(dim, 0)
            most, between = lines[::2].clone(), lines[1::2]
            most[: len(between)].clamp_min_(between)
            most[1:].clamp_min_(between[: len(most) - 1])
            x = most.movedim(0, dim)
        return x


def _halves(layer: nn.Module) -> bool:
    usual = nn.MaxPool2d(3, 2, 1)
    return type(layer) is type(usual) and all(
        getattr(layer, name) == getattr(usual, name) for name in usual.__constants__
    )
