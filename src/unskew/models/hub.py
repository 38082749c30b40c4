"""Vision models of timm and transformers, from a hub repository or a folder of the same form.

Only JSON and safetensors files are read, so no repository's code runs and nothing is unpickled.
"""

import copy
import inspect
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from torch import Tensor, nn

from unskew.config.base import Options
from unskew.config.plugins import hub_location
from unskew.errors import InputError
from unskew.models import processors
from unskew.models.downloads import downloaded
from unskew.models.pretrained import Standardised, check_complete, timm_backbone
from unskew.tensors import Tensors

# Through these, a configuration could name code or further files to load. Labels are only bulk.
_UNWANTED = re.compile(
    r"^_|auto_map|implementation|quantiz|pretrained(?!_window_size)|_path$|id2label|label2id"
)


class HubModel(Options):
    """All but the weights. A run stores it, so that its models open without the repository."""

    name: str
    library: Literal["timm", "transformers"]
    architecture: str
    arguments: dict[str, Any]
    side: int
    interpolation: Literal["bilinear", "bicubic"]
    mean: list[float]
    deviation: list[float]
    is_bgr: bool = False
    has_pooler: bool = False
    """Whether a transformers model keeps the pooling layer that it can be built without."""

    @classmethod
    def of(cls, name: str, stored: str | None = None) -> "HubModel":
        """From the JSON in `stored` if that is of this model, and else from the repository."""
        try:
            if stored and (model := cls.model_validate_json(stored)).name == name:
                return model
            return cls(name=name, **_describe(name, _files(name, "config.json")))
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
            raise InputError(
                f"{name!r} has no config.json of a timm or transformers model: {reason}."
            ) from None

    def stored(self) -> str:
        """A study's ledger knows it by this text, so a field at its default is left out."""
        return self.model_dump_json(exclude_defaults=True)

    def backbone(self, side: int, download: bool, weights: Tensors | None) -> Standardised:
        """With the repository's weights, those given, or random ones."""
        weights = weights or (self._weights() if download else None)
        arguments = _wanted(self.arguments)
        if self.library == "timm":
            network = timm_backbone(self.architecture, side, False, weights, **arguments).network
            if weights:  # timm would leave a missing one random
                check_complete(network, weights, f"The file of weights of {self.name!r}")
        else:
            config = _transformers_config(self.name, self.architecture, arguments)
            network = _transformers_network(self.name, config, self.has_pooler, weights)
        return Standardised(network, self.mean, self.deviation, self.is_bgr)

    def weight_files(self) -> list[Path]:
        return sorted(_files(self.name, "*.safetensors").glob("model*.safetensors"))

    def _weights(self) -> Tensors:
        files = [f for f in self.weight_files() if re.fullmatch(r"model(-\d+-of-\d+)?", f.stem)]
        if not files:
            raise InputError(
                f"{self.name!r} has no model.safetensors. Files such as pytorch_model.bin are "
                "pickles, which are never opened. Choose another model, or convert this one."
            )
        try:
            return {name: value for file in files for name, value in load_file(file).items()}
        except Exception as error:
            raise InputError(f"Cannot read the weights of {self.name!r}: {error}") from None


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
        pooled: Tensor | None = output.get("pooler_output")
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


def _files(name: str, pattern: str) -> Path:
    """The folder that holds a model's files of that pattern."""
    location = hub_location(name) or name
    if Path(location).expanduser().is_dir():
        return Path(location).expanduser()
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", location):
        raise InputError(f"{location} is neither a folder nor a hub name such as OWNER/NAME.")
    return _downloaded(location, pattern)


@cache
def _downloaded(repository: str, pattern: str) -> Path:
    advice = (
        f"Without a network, run `hf download {repository} --local-dir FOLDER` elsewhere, and pass "
        "that as --backbone hf:./FOLDER."
    )
    return downloaded(repository, [pattern, *processors.FILES], advice)


def _describe(name: str, folder: Path) -> dict[str, Any]:
    stated = json.loads((folder / "config.json").read_bytes())
    if "architecture" in stated:
        return _describe_timm(stated)
    architecture, arguments = stated.pop("model_type"), _wanted(stated)
    if architecture == "vit_mae":  # it hides most patches at random, even in evaluation
        arguments["mask_ratio"] = 0.0
    config = _transformers_config(name, architecture, arguments)
    vision, kind = _vision_part(name, config)
    scaling = processors.scaling_of(name, folder, config)
    if isinstance(patch := getattr(vision, "patch_size", None), int):
        scaling["side"] -= scaling["side"] % patch  # such as 384 px in patches of 14
    return scaling | {
        "library": "transformers",
        "architecture": architecture,
        "arguments": arguments,
        "has_pooler": _needs_pooler(kind, vision),
    }


def _describe_timm(stated: dict[str, Any]) -> dict[str, Any]:
    from timm.data import resolve_data_config  # type: ignore[attr-defined]

    inputs = resolve_data_config(pretrained_cfg=stated.get("pretrained_cfg", stated))
    pooling = {"global_pool": stated["global_pool"]} if stated.get("global_pool") else {}
    return {
        "library": "timm",
        "architecture": stated["architecture"],
        "arguments": _wanted(pooling | (stated.get("model_args") or {})),
        "side": inputs["input_size"][-1],
        "interpolation": "bicubic" if inputs["interpolation"] == "bicubic" else "bilinear",
        "mean": inputs["mean"],
        "deviation": inputs["std"],
    }


def _wanted(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _wanted(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _UNWANTED.search(key)
    }


def _transformers_config(name: str, architecture: str, arguments: dict[str, Any]) -> Any:
    import transformers

    if architecture not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name!r} is a model of the kind {architecture!r}, which transformers "
            f"{transformers.__version__} does not have. A repository's own code is never run."
        )
    return transformers.AutoConfig.for_model(architecture, **copy.deepcopy(arguments))


def _vision_part(name: str, config: Any) -> tuple[Any, Any]:
    """Its configuration and its class."""
    import transformers

    config = getattr(config, "vision_config", config)  # of a model of images and text
    kind: Any = transformers.MODEL_MAPPING.get(type(config), None)
    if kind is None or "pixel_values" not in inspect.signature(kind.forward).parameters:
        raise InputError(f"{name!r} is not a model of images. Choose one that is.")
    return config, kind


def _can_drop_pooler(kind: Any) -> bool:
    return "add_pooling_layer" in inspect.signature(kind).parameters


def _needs_pooler(kind: Any, config: Any) -> bool:
    """BEiT's normalises the mean of the patches, which is what its classifier takes.

    One without weights changes nothing. A dense one, such as ViT's, is left untrained.
    """
    if not _can_drop_pooler(kind):
        return False
    with torch.device("meta"):
        pooler = getattr(kind(config), "pooler", None)
    weights = list(pooler.parameters()) if isinstance(pooler, nn.Module) else []
    return bool(weights) and all(weight.ndim == 1 for weight in weights)


def _transformers_network(
    name: str, config: Any, has_pooler: bool, weights: Tensors | None
) -> nn.Module:
    import transformers

    config, kind = _vision_part(name, config)
    options = {"add_pooling_layer": has_pooler} if _can_drop_pooler(kind) else {}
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
        raise InputError(f"The weights are not for {name!r}: they lack {missing!r}.")
    return PooledOutput(model.float())
