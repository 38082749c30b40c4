"""Named sets of settings. Each is the closed form on several layers of a frozen backbone."""

from collections.abc import Mapping
from typing import Any

from unskew.config.files import Values

_SHARED = {"method": "dfl-linear", "freeze": True}
SOLVED_VALIDATION_SHARE = 0.05
"""The closed form chooses nothing on validation data, so more of it can be trained on."""
PRESETS: dict[str, Values] = {
    "quick": {"backbone": "resnet18.a1_in1k", "layers": (3, 4), "image_size": 128},
    "accurate": {"backbone": "hf:facebook/dinov2-small", "layers": (6, 9), "image_size": 168},
}
_MEASURED_SAFE = {"feature_precision": "bfloat16"}
"""For the presets' own backbones. Another may lose more by it."""


def with_preset(values: Mapping[str, Any]) -> Values:
    """The preset's settings under the user's. Its layers and size go with its own backbone."""
    name = values.get("preset")
    if not isinstance(name, str) or name not in PRESETS:
        return dict(values)
    own = PRESETS[name]
    keeps_backbone = values.get("backbone", own["backbone"]) == own["backbone"]
    preset = _SHARED | (own | _MEASURED_SAFE if keeps_backbone else {})
    if values.get("task", "classification") == "classification":
        preset["metric"] = "balanced-accuracy"
    is_linear = (preset | dict(values))["method"] in ("dfl-linear", "local-linear")
    if is_linear and values.get("freeze", True) and not values.keys() & {"unfreeze", "lora"}:
        preset["validation_share"] = SOLVED_VALIDATION_SHARE
    return preset | dict(values)
