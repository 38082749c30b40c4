"""Vision models of timm and transformers, from a hub repository or a folder of the same form.

Only JSON and safetensors files are read, so no repository's code runs and nothing is unpickled.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from safetensors.torch import load_file

from unskew.config.base import Options
from unskew.config.plugins import hub_location
from unskew.downloads import downloaded, harmless
from unskew.encoders import processors, vision_models
from unskew.encoders.pretrained import Standardised, check_complete, timm_backbone
from unskew.errors import InputError
from unskew.tensors import Tensors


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
    pooling: vision_models.Pooling = "output"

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
        arguments = harmless(self.arguments)
        if self.library == "timm":
            network = timm_backbone(self.architecture, side, False, weights, **arguments).network
            if weights:  # timm would leave a missing one random
                check_complete(network, weights, f"The file of weights of {self.name!r}")
        else:
            config = vision_models.config_of(self.name, self.architecture, arguments)
            network = vision_models.network_of(self.name, config, self.pooling, weights)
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
    architecture, arguments = stated.pop("model_type"), harmless(stated)
    if architecture == "vit_mae":  # it hides most patches at random, even in evaluation
        arguments["mask_ratio"] = 0.0
    config = vision_models.config_of(name, architecture, arguments)
    vision, _ = vision_models.vision_part(name, config)
    scaling = processors.scaling_of(name, folder, config)
    if isinstance(patch := getattr(vision, "patch_size", None), int):
        scaling["side"] -= scaling["side"] % patch  # such as 384 px in patches of 14
    return scaling | {
        "library": "transformers",
        "architecture": architecture,
        "arguments": arguments,
        "pooling": vision_models.pooling_of(name, config),
    }


def _describe_timm(stated: dict[str, Any]) -> dict[str, Any]:
    from timm.data import resolve_data_config  # type: ignore[attr-defined]

    inputs = resolve_data_config(pretrained_cfg=stated.get("pretrained_cfg", stated))
    pooling = {"global_pool": stated["global_pool"]} if stated.get("global_pool") else {}
    return {
        "library": "timm",
        "architecture": stated["architecture"],
        "arguments": harmless(pooling | (stated.get("model_args") or {})),
        "side": inputs["input_size"][-1],
        "interpolation": "bicubic" if inputs["interpolation"] == "bicubic" else "bilinear",
        "mean": inputs["mean"],
        "deviation": inputs["std"],
    }
