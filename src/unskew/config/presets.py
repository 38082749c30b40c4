"""Named sets of settings. Each is the closed form on several layers of a frozen backbone."""

from unskew.config.layers import Values

PRESETS: dict[str, Values] = {
    "quick": {
        "backbone": "resnet18.tv_in1k",
        "layers": (2, 3, 4),
        "deviations": True,
        "feature_precision": "bfloat16",
        "image_size": 128,
    },
    "accurate": {
        "backbone": "hf:facebook/dinov2-small",
        "layers": (6, 9),
        "deviations": True,
        "feature_precision": "bfloat16",
        "image_size": 168,
    },
}
