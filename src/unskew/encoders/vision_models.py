"""A model of transformers as a backbone, pooled as the library pools it."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unskew.errors import InputError
from unskew.tensors import Tensors

Pooling = Literal["output", "pooler", "classifier"]
"""What gives the features: the bare model, its optional pooler, or a classifier of no classes."""


class PooledOutput(nn.Module):
    """A transformers model as a function from pixels to one vector per image."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x, **self.options, **self._in_order(x))
        pooled: Tensor | None = output.get("pooler_output", output.get("logits"))
        if pooled is not None:
            return pooled.flatten(1)
        last: Tensor = output.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.has_class_token else last.mean(1)

    def _in_order(self, x: Tensor) -> dict[str, Tensor]:
        """Even where it hides none, MAE shuffles the patches, by noise that it can be given."""
        config: Any = self.model.config
        if config.model_type != "vit_mae" or config.mask_ratio:
            return {}
        patches = (x.shape[2] // config.patch_size) * (x.shape[3] // config.patch_size)
        return {"noise": torch.arange(patches, device=x.device).float().expand(x.shape[0], -1)}


def config_of(name: str, architecture: str, arguments: dict[str, Any]) -> Any:
    import transformers

    if architecture not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name!r} is a model of the kind {architecture!r}, which transformers "
            f"{transformers.__version__} does not have. A repository's own code is never run."
        )
    return transformers.AutoConfig.for_model(architecture, **copy.deepcopy(arguments))


def vision_part(name: str, config: Any) -> tuple[Any, Any]:
    """Its configuration and its class."""
    import transformers

    config = getattr(config, "vision_config", config)  # of a model of images and text
    kind: Any = transformers.MODEL_MAPPING.get(type(config), None)
    if kind is None or "pixel_values" not in inspect.signature(kind.forward).parameters:
        raise InputError(f"{name!r} is not a model of images. Choose one that is.")
    return config, kind


def pooling_of(name: str, config: Any) -> Pooling:
    """The last normalisation lies in BEiT's pooler, and in CvT's classifier.

    A pooler without weights changes nothing. A dense one, such as ViT's, is left untrained.
    """
    config, kind = vision_part(name, config)
    with torch.device("meta"):
        if _can_drop_pooler(kind):
            pooler = getattr(kind(config, add_pooling_layer=True), "pooler", None)
            if isinstance(pooler, nn.Module) and _only_normalise(pooler.parameters()):
                return "pooler"
        classifier, classless = _classifier(config)
        if classifier and classifier.__name__ in (config.architectures or ()):
            model = classifier(classless)
            if _only_normalise(set(model.parameters()) - set(model.base_model.parameters())):
                return "classifier"
    return "output"


def network_of(name: str, config: Any, pooling: Pooling, weights: Tensors | None) -> nn.Module:
    import transformers

    config, kind = vision_part(name, config)
    if pooling == "classifier":
        kind, config = _classifier(config)
    options = {"add_pooling_layer": pooling == "pooler"} if _can_drop_pooler(kind) else {}
    if weights is None:
        return PooledOutput(kind(config, **options).float())
    transformers.logging.disable_progress_bar()
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it lists the weights that a backbone leaves out
    try:
        model, loading = kind.from_pretrained(
            None, config=config, state_dict=weights, output_loading_info=True, **options
        )
    except RuntimeError as error:
        raise InputError(f"The weights are not for {name!r}: {error}") from None
    finally:
        transformers.logging.set_verbosity(before)
    for missing in sorted(loading["missing_keys"]):
        # A BEiT that never classified has no pooler. It starts as a plain norm, not at random.
        if not (pooling == "pooler" and missing.startswith("pooler.")):
            raise InputError(f"The weights are not for {name!r}: they lack {missing!r}.")
    return PooledOutput(model.float())


def _classifier(config: Any) -> tuple[Any, Any]:
    """Its class, if any, and a configuration under which its logits are its features."""
    import transformers

    kinds: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    classless = copy.deepcopy(config)
    classless.num_labels = 0
    return kinds[0] if isinstance(kinds, tuple) else kinds, classless


def _can_drop_pooler(kind: Any) -> bool:
    return "add_pooling_layer" in inspect.signature(kind).parameters


def _only_normalise(weights: Iterable[Tensor]) -> bool:
    return {weight.ndim for weight in weights} == {1}
