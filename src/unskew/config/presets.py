"""Named sets of settings. Each is the closed form on several layers of a frozen backbone."""

from collections.abc import Mapping
from typing import Any

from unskew.config.layers import Values
from unskew.config.plugins import is_published

PRESETS: dict[str, Values] = {
    "quick": {
        "backbone": "resnet18.tv_in1k",
        "layers": (2, 3, 4),
        "deviations": True,
        "image_size": 128,
    },
    "accurate": {
        "backbone": "hf:facebook/dinov2-small",
        "layers": (6, 9),
        "deviations": True,
        "image_size": 168,
    },
}
PRESET_BACKBONES = {preset["backbone"] for preset in PRESETS.values()} | {"resnet18.a1_in1k"}
"""With the one that the stored studies of format 2 name."""
DEFAULT_PRESET, TRAINED_METHOD = "quick", "dfl"
SOLVED_VALIDATION_SHARE = 0.05
"""The closed form chooses nothing on validation data, so more of it can be trained on."""
TRAINING_SETTINGS = frozenset(
    {"method", "methods", "init", "unfreeze", "lora", "width", "rounds", "patience", "select"}
    | {"local_epochs", "local_steps", "batch_size", "clients_per_round", "evaluate_every"}
    | {"optimizer", "lr", "momentum", "weight_decay", "clip_norm", "schedule"}
    | {"augment", "transform", "restyle", "reestimate"}
)
"""Whoever sets one of these has not asked for the default preset."""

_LINEAR = ("dfl-linear", "local-linear")
_SHARED = {"method": "dfl-linear", "freeze": True}
_MEASURED_SAFE = {"feature_precision": "bfloat16"}
"""For the presets' own backbones. Another may lose more by it."""


def with_preset(values: Mapping[str, Any]) -> Values:
    """The preset's settings under the user's. Its layers and size go with its own backbone."""
    name = values.get("preset") or (None if _asks_for_training(values) else DEFAULT_PRESET)
    if not isinstance(name, str) or name not in PRESETS:
        return {"method": TRAINED_METHOD, **values}
    own = PRESETS[name]
    keeps_backbone = values.get("backbone", own["backbone"]) == own["backbone"]
    preset = _SHARED | (own | _MEASURED_SAFE if keeps_backbone else {})
    if "layers" in values:  # whoever chooses the layers chooses what they give
        preset.pop("deviations", None)
    is_linear = (preset | dict(values))["method"] in _LINEAR
    if is_linear and values.get("freeze", True) and not values.keys() & {"unfreeze", "lora"}:
        preset["validation_share"] = SOLVED_VALIDATION_SHARE
    return preset | dict(values) | {"preset": name}


def was_solved(stored: Mapping[str, Any]) -> bool:
    """Whether a run with this config.toml is the closed form. Only one on images has a size."""
    has_no_rounds = stored.get("freeze") or "image_size" not in stored
    return stored["method"] in _LINEAR and bool(has_no_rounds)


def solved_again(values: Mapping[str, Any], stored: Mapping[str, Any]) -> Values:
    """What `init` takes over from the closed form, unless the user asks for something else."""
    trains = values.keys() & TRAINING_SETTINGS - {"init"}
    if not was_solved(stored) or values.get("preset") or trains:
        return {}
    kept = ["method", "methods", "feature_precision", "sensitivity"]
    kept += [] if "metric" in values else ["metric", "class_weights"]  # which follow the metric
    return {key: stored[key] for key in kept if key in stored}


def _asks_for_training(values: Mapping[str, Any]) -> bool:
    """A network of the user's or of ours is taken to be untrained, unless it is to be frozen."""
    backbone = values.get("backbone")
    is_trained = backbone is None or (isinstance(backbone, str) and is_published(backbone))
    is_frozen = values.get("freeze", is_trained and values.get("pretrained", True))
    return bool(values.keys() & TRAINING_SETTINGS) or not is_frozen or values.get("edition") == 1
