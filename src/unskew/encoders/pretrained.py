"""Backbones from timm, each with the pixel scaling that it was trained with."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from unskew.downloads import cannot_download, downloaded
from unskew.encoders.backbones import BACKBONES
from unskew.errors import InputError, UnskewError
from unskew.tensors import Tensors, names_of_weights
from unskew.text import suggest

_FILE = "model.safetensors"


class Standardised(nn.Module):
    """Takes pixels in [0, 1], like every backbone here."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, network: nn.Module, mean: list[float], deviation: list[float], is_bgr: bool = False
    ) -> None:
        super().__init__()
        self.network, self.is_bgr = network, is_bgr
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flip(1) if self.is_bgr else x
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
    is_given = bool(weights)
    if download and not is_given and (file := published_file(name)):
        weights = _read(file)
    if weights:
        options["pretrained_cfg_overlay"] = {"state_dict": dict(weights)}
    try:
        network = timm.create_model(name, download or bool(weights), **options)
    except Exception as error:  # the hub's site raises many unrelated types
        if is_given:
            raise InputError(f"The file of weights is not for {name!r}: {error}") from None
        if weights or not download:
            raise InputError(f"Cannot build {name!r} for {side} px: {error}") from None
        raise cannot_download(name, error, "Pass a safetensors file as --weights FILE.") from error
    return Standardised(network, list(config.mean), list(config.std))


def check_complete(network: nn.Module, weights: Tensors, source: str) -> None:
    """A file may hold more, such as a classifier, and a tied weight under one of its names."""
    for name, aliases in names_of_weights(network).items():
        if weights.keys().isdisjoint(aliases) and not name.endswith("num_batches_tracked"):
            raise InputError(f"{source} is not for this backbone: it lacks {name!r}.")


def published_file(name: str) -> Path | None:
    """timm would ask the hub even for a file that it has, and be slow to give up.

    The few models that others host are left to it.
    """
    config = timm_config(name)
    repository = config.hf_hub_id or ""
    if not repository.startswith("timm/") or config.hf_hub_filename:
        return None
    address = f"https://huggingface.co/{repository}/resolve/main/{_FILE}"
    advice = f"Without a network, fetch {address} elsewhere and pass it as --weights FILE."
    file = downloaded(repository, [_FILE], advice) / _FILE
    return file if file.exists() else None


def _read(file: Path) -> Tensors:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise UnskewError(f"Cannot read {file} ({error}). Delete {file.parents[2]}.") from None
