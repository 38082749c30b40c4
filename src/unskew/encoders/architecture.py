"""From the backbone settings to the extractors that methods build their networks from."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from unskew.config.plugins import NATIVE, hub_location, is_plugin, is_published
from unskew.config.presets import PRESETS
from unskew.config.settings import Settings
from unskew.encoders.adapters import Adapted
from unskew.encoders.backbones import BACKBONES, mlp
from unskew.encoders.checks import check_sees_all
from unskew.encoders.hub import HubModel
from unskew.encoders.layers import SeveralLayers
from unskew.encoders.maps import PER_PIXEL, Decoder, FeatureMaps
from unskew.encoders.networks import Standardise
from unskew.encoders.pretrained import (
    Standardised,
    check_complete,
    published_file,
    timm_backbone,
    timm_config,
)
from unskew.errors import InputError
from unskew.inputs import INPUTS, Input, InputSpec
from unskew.inputs.vectors import Vectors
from unskew.tensors import Tensors

OwnBackbone = nn.Module | Callable[[], nn.Module]


def starts_trained(settings: Settings) -> bool:
    if settings.weights or settings.init or is_plugin(settings.backbone or ""):
        return True
    return is_published(settings.backbone) and settings.pretrained


def hub_model(settings: Settings) -> HubModel | None:
    name = settings.backbone or ""
    return HubModel.of(name, settings.backbone_config) if hub_location(name) else None


def fetch_weights(settings: Settings) -> None:
    """Download those that a new run on images will start from, if any."""
    is_due = settings.pretrained and not (settings.weights or settings.init)
    if not is_due or not is_published(settings.backbone):
        return
    if hub := hub_model(settings):
        hub.weight_files()
    else:
        published_file(str(settings.backbone))


def preferred_input(settings: Settings) -> tuple[int | None, Literal["bilinear", "bicubic"]]:
    """The image side and interpolation that a backbone was made for, if any."""
    backbone = settings.backbone
    if hub := hub_model(settings):
        return hub.side, hub.interpolation
    preset = PRESETS.get(settings.preset or "", {})
    if backbone and backbone == preset.get("backbone"):  # a table need not wait for timm's import
        return preset["image_size"], "bicubic"
    if backbone and is_published(backbone):
        config = timm_config(backbone)
        return config.input_size[-1], "bicubic" if config.interpolation == "bicubic" else "bilinear"
    return (256 if backbone == "alexnet" else None), "bilinear"


@dataclass
class Architecture:
    """Makes the extractors of one run.

    Under `freeze` they are small networks on a trunk's features. Under `unfreeze` or `lora` they
    are changes to the trunk.
    """

    settings: Settings
    spec: InputSpec
    own: OwnBackbone | None = None
    load_weights: bool = True
    """False where a run folder holds the weights, so that no file or network is needed."""
    is_new: bool = False
    """Whether a run is about to start. One that exists must open even if it cuts off an edge."""
    outputs: int = 1

    def extractor(self) -> nn.Module:
        if self.settings.epsilon:  # a linear head learns most from noisy gradients
            return Standardise(self.input_shape[0])
        if self.spec.has_masks:
            length, side = self._backbone_features, self.spec.shape[0]
            return Decoder(length, side, self.outputs, self.settings.width)
        if self.settings.freeze:
            return mlp((self._backbone_features,), self.settings.width)
        if self.trunk is not None:
            return Adapted(self.trunk, self.settings.unfreeze, self.settings.lora)
        return self._backbone()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of one input to an extractor."""
        shape = (self._backbone_features,) if self.settings.freeze else self.spec.network_shape
        return (shape[0] + len(self.spec.beside), *shape[1:])

    @property
    def input(self) -> Input:
        """What an extractor takes."""
        return INPUTS[Vectors.name] if self.settings.freeze else self.spec.input

    @cached_property
    def features(self) -> int:
        """The length of an extractor's output."""
        if self.spec.has_masks:
            return max(PER_PIXEL, self.outputs)
        if self.spec.beside:  # only a linear head takes those
            return self.input_shape[0]
        if self.settings.freeze or self.settings.epsilon:
            return _output_length(self.extractor(), self.input_shape)
        return self._backbone_features

    @cached_property
    def trunk(self) -> nn.Module | None:
        return self._backbone().eval().requires_grad_(False) if self.settings.has_trunk else None

    @cached_property
    def _backbone_features(self) -> int:
        shape = self.spec.shape
        backbone = self._backbone() if self.trunk is None else self.trunk
        try:
            length = _output_length(backbone, self.spec.network_shape)
            if (
                (self.is_new or self.load_weights)
                and self.spec.input.has_pixels
                and not (self.own is not None or self.spec.has_masks)
            ):
                check_sees_all(backbone, str(self.settings.backbone), shape[0])
            return length
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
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
        elif not (kind := self.spec.input).takes(name):
            raise InputError(
                f"Backbone {name!r} cannot take {kind.name}. Use --backbone {kind.backbone}."
            )
        elif name == NATIVE:
            backbone = kind.network(self.spec.shape, settings.width)
        elif name in BACKBONES:
            backbone = BACKBONES[name](self.spec.shape, settings.width)
        else:
            download = self.load_weights and settings.pretrained and not settings.weights
            hub = hub_model(settings)
            make = hub.backbone if hub else partial(timm_backbone, name)
            backbone = make(self.spec.shape[0], download, weights)
            weights = None if hub else weights  # their libraries check them
        if weights is not None:
            _load(backbone, weights, str(settings.weights))
        if self.spec.has_masks:
            return FeatureMaps(backbone, settings.layers)
        if not settings.layers:
            return backbone
        return SeveralLayers(backbone, settings.layers, bool(settings.deviations))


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
    network = backbone.network if isinstance(backbone, Standardised) else backbone
    check_complete(network, weights, path)
    if network is backbone:  # timm has loaded its own, and fitted them to the image size
        try:
            network.load_state_dict(weights, strict=False)
        except RuntimeError as error:
            raise InputError(f"{path} is not for this backbone: {error}") from None
