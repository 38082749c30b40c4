"""Backbones from timm, each with the pixel scaling that it was trained with."""

from typing import Any

import torch
from torch import Tensor, nn

from unskew.config.files import suggest
from unskew.errors import InputError, UnskewError
from unskew.models.backbones import BACKBONES
from unskew.tensors import Tensors


class Standardised(nn.Module):
    """Takes pixels in [0, 1], like every backbone here."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, mean: list[float], deviation: list[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.network((x - self.mean) / self.deviation)
        return features


def timm_config(name: str) -> Any:
    import timm
    from timm.models import PretrainedCfg

    if ":" in name or not timm.is_model(name):
        raise InputError(
            f"Unknown backbone {name!r}.{suggest(name, [*BACKBONES, *timm.list_models()])} "
            f"Use one of {', '.join(BACKBONES)}, the name of a timm model, hf:OWNER/NAME, or "
            "module:name."
        )
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"Unknown backbone {name!r}: {error}") from None


def timm_backbone(
    name: str, side: int, download: bool, weights: Tensors | None, **options: Any
) -> Standardised:
    """`weights` go the way of a download, on which timm resizes position embeddings."""
    import timm

    config = timm_config(name)
    options |= {"num_classes": 0} | ({"img_size": side} if config.fixed_input_size else {})
    if weights:
        options["pretrained_cfg_overlay"] = {"state_dict": dict(weights)}
    try:
        network = timm.create_model(name, download or bool(weights), **options)
    except Exception as error:  # the hub's client raises many unrelated types
        if weights:
            raise InputError(f"The file of weights is not for {name!r}: {error}") from None
        raise UnskewError(
            f"Cannot load {name!r}: {error}\nWithout a network, pass a safetensors file as "
            "--weights, or start from random weights with --set pretrained=false."
        ) from error
    return Standardised(network, list(config.mean), list(config.std))
