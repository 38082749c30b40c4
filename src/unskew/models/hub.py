"""Vision models of timm and transformers, from a hub repository or a folder of the same form.

Only JSON and safetensors files are read, so no repository's code runs and nothing is unpickled.
"""

import inspect
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from safetensors.torch import load_file
from torch import Tensor, nn

from unskew.config.base import Options
from unskew.config.plugins import hub_location
from unskew.errors import InputError, UnskewError
from unskew.models.pretrained import Standardised, timm_backbone
from unskew.progress import log
from unskew.tensors import Tensors

_BICUBIC = 3  # as Pillow numbers it
# Through these, a configuration could name code or further files to load. Labels are only bulk.
_UNWANTED = re.compile(r"^_|auto_map|implementation|quantiz|pretrained|_path$|id2label|label2id")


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

    @classmethod
    def of(cls, name: str, stored: str | None = None) -> "HubModel":
        """From the JSON in `stored` if that is of this model, and else from the repository."""
        try:
            if stored and (model := cls.model_validate_json(stored)).name == name:
                return model
            return cls(name=name, **_describe(_files(name, "config.json")))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else repr(error)
            raise InputError(
                f"{name!r} has no config.json of a timm or transformers model: {reason}."
            ) from None

    def backbone(self, side: int, download: bool, weights: Tensors | None) -> Standardised:
        """With the repository's weights, those given, or random ones."""
        weights = weights or (self._weights() if download else None)
        arguments = _wanted(self.arguments)
        if self.library == "timm":
            network = timm_backbone(self.architecture, side, False, weights, **arguments).network
        else:
            network = _transformers_network(self.name, self.architecture, arguments, weights)
        return Standardised(network, self.mean, self.deviation)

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
        output = self.model(pixel_values=x, **self.options)
        pooled: Tensor | None = output.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        last: Tensor = output.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        return last[:, 0] if self.has_class_token else last.mean(1)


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
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    log.info("Fetching %s of %s", pattern, repository)
    try:
        with disable_progress_bars():
            patterns = [pattern, "preprocessor_config.json"]
            return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises many unrelated types
        raise UnskewError(
            f"Cannot download {repository}: {str(error).strip().splitlines()[0]}\nCheck the name. "
            "Without a network, copy the model's folder here and pass it as --backbone hf:./FOLDER."
        ) from error


def _describe(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    if "architecture" in config:
        inputs = config.get("pretrained_cfg", config)
        return {
            "library": "timm",
            "architecture": config["architecture"],
            "arguments": _wanted(config.get("model_args", {})),
            "side": inputs["input_size"][-1],
            "interpolation": "bicubic" if inputs["interpolation"] == "bicubic" else "bilinear",
            "mean": inputs["mean"],
            "deviation": inputs["std"],
        }
    preprocessor = folder / "preprocessor_config.json"
    inputs = json.loads(preprocessor.read_bytes()) if preprocessor.exists() else {}
    side = inputs.get("crop_size") or inputs.get("size") or config.get("image_size", 224)
    scales = inputs.get("do_normalize", True)
    return {
        "library": "transformers",
        "architecture": config.pop("model_type"),
        "arguments": _wanted(config),
        "side": min(filter(None, side.values())) if isinstance(side, dict) else side,
        "interpolation": "bicubic" if inputs.get("resample") == _BICUBIC else "bilinear",
        "mean": inputs.get("image_mean", [0.485, 0.456, 0.406]) if scales else [0] * 3,
        "deviation": inputs.get("image_std", [0.229, 0.224, 0.225]) if scales else [1] * 3,
    }


def _wanted(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _wanted(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _UNWANTED.search(key)
    }


def _transformers_network(
    name: str, architecture: str, arguments: dict[str, Any], weights: Tensors | None
) -> nn.Module:
    import transformers

    if architecture not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name!r} is a model of the kind {architecture!r}, which transformers "
            f"{transformers.__version__} does not have. A repository's own code is never run."
        )
    config = transformers.AutoConfig.for_model(architecture, **arguments)
    config = getattr(config, "vision_config", config)  # of a model of images and text
    kind: Any = transformers.MODEL_MAPPING.get(type(config), None)
    if kind is None or "pixel_values" not in inspect.signature(kind.forward).parameters:
        raise InputError(f"{name!r} is not a model of images. Choose one that is.")
    # A classifier's file has no weights for ViT's pooling layer, which would then be random.
    has_option = "add_pooling_layer" in inspect.signature(kind).parameters
    options = {"add_pooling_layer": False} if has_option else {}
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
