"""From the backbone settings to the extractors that methods build their networks from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from unskew.config.plugins import is_plugin
from unskew.config.training import Settings
from unskew.data.federation import InputSpec
from unskew.errors import InputError
from unskew.models.backbones import BACKBONES, mlp
from unskew.models.pretrained import Standardised, timm_backbone, timm_config
from unskew.tensors import Tensors, names_of_weights

OwnBackbone = nn.Module | Callable[[], nn.Module]


def is_timm(backbone: str | None) -> bool:
    return backbone is not None and backbone not in BACKBONES and not is_plugin(backbone)


def preferred_input(backbone: str | None) -> tuple[int | None, Literal["bilinear", "bicubic"]]:
    """The image side and interpolation that a backbone was made for, if any."""
    if backbone and is_timm(backbone):
        config = timm_config(backbone)
        return config.input_size[-1], "bicubic" if config.interpolation == "bicubic" else "bilinear"
    return (256 if backbone == "alexnet" else None), "bilinear"


@dataclass
class Architecture:
    """Makes the extractors of one run. Under `freeze` they are small networks on a trunk."""

    settings: Settings
    spec: InputSpec
    own: OwnBackbone | None = None
    load_weights: bool = True
    """False where a run folder holds the weights, so that no file or network is needed."""

    def extractor(self) -> nn.Module:
        if self.settings.freeze:
            return mlp((self._backbone_features,), self.settings.width)
        return self._backbone()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one input to an extractor."""
        shape = self.spec.shape
        return (self._backbone_features,) if self.settings.freeze else (shape[-1], *shape[:-1])

    @cached_property
    def features(self) -> int:
        """The length of an extractor's output."""
        if self.settings.freeze:
            return _output_length(self.extractor(), (self._backbone_features,))
        return self._backbone_features

    @cached_property
    def trunk(self) -> nn.Module | None:
        return self._backbone().eval().requires_grad_(False) if self.settings.freeze else None

    @cached_property
    def _backbone_features(self) -> int:
        shape = self.spec.shape
        backbone = self._backbone() if self.trunk is None else self.trunk
        try:
            return _output_length(backbone, (shape[-1], *shape[:-1]))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"Backbone {self.settings.backbone!r} cannot take inputs of shape {shape}; "
                f"images may need a larger --image-size. PyTorch said: {error}"
            ) from error

    def _backbone(self) -> nn.Module:
        settings, name = self.settings, self.settings.backbone or ""
        weights = _read(settings.weights) if settings.weights and self.load_weights else None
        if self.own is not None:
            backbone = copy.deepcopy(self.own) if isinstance(self.own, nn.Module) else self.own()
            backbone.register_forward_pre_hook(_contiguous)
        elif self.spec.is_image == (name == "mlp"):
            kind, fit = ("images", "small") if self.spec.is_image else ("vectors", "mlp")
            raise InputError(f"Backbone {name!r} cannot take {kind}. Use --backbone {fit}.")
        elif name in BACKBONES:
            backbone = BACKBONES[name](self.spec.shape, settings.width)
        else:
            download = self.load_weights and settings.pretrained and not settings.weights
            backbone = timm_backbone(name, self.spec.shape[0], download, weights)
        if weights is not None:
            _load(backbone, weights, str(settings.weights))
        return backbone


def _contiguous(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Images travel channels-last, which would break a user's `x.view(...)`."""
    return inputs[0].contiguous()


def _output_length(extractor: nn.Module, shape: tuple[int, ...]) -> int:
    with torch.no_grad():
        output = extractor.eval()(torch.zeros(2, *shape))
    if output.ndim != 2:
        raise InputError(
            f"A backbone must give one vector per example, but gave {tuple(output.shape[1:])}. "
            "End it with pooling or nn.Flatten()."
        )
    return int(output.shape[1])


def _read(path: str) -> Tensors:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot use {path} as the backbone's weights: {error}. It must be a safetensors "
            "file; .pt and .pth files are pickles, which are never opened."
        ) from None


def _load(backbone: nn.Module, weights: Tensors, path: str) -> None:
    """The file may hold more, such as a classifier, and a tied weight under one of its names."""
    network = backbone.network if isinstance(backbone, Standardised) else backbone
    for name, aliases in names_of_weights(network).items():
        if weights.keys().isdisjoint(aliases) and not name.endswith("num_batches_tracked"):
            raise InputError(f"{path} is not for this backbone: it lacks {name!r}.")
    if network is backbone:  # timm has loaded its own, and fitted them to the image size
        try:
            network.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise InputError(f"{path} is not for this backbone: {error}") from None
