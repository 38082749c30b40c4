"""Named sets of settings. Each is the closed form on several layers of a pretrained backbone."""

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
PRESETS["tuned"] = PRESETS["quick"]

TUNING: Values = {
    "method": "dfl",
    "rounds": 4,
    "local_epochs": 2,
    "fewest_steps": 28,
    "optimizer": "adamw",
    "augment": ("shift", "flip", "colour", "grey"),
    "reestimate": False,
    "select": "last",
    "validation_share": 0.1,
}
"""How `tuned` trains, on any backbone. Four rounds keep a study by files to ten exchanges.

Transferring slows learning, so two epochs of a small site would end too soon.
"""
TUNED_STAGES = 3

SEGMENTING: Values = {
    "method": "dfl",
    "freeze": True,
    "rounds": 8,
    "local_steps": 100,
    "batch_size": 8,
    "optimizer": "adamw",
    "lr": 0.003,
    "weight_decay": 0.01,
    "reestimate": False,
    "select": "last",
    "validation_share": 0.1,
    "executor": "clients",
    "feature_precision": "bfloat16",
}
"""How a decoder is trained. Steps are counted, so a small site gets enough and a large one ends."""
SEGMENTING_BACKBONE: Values = {"backbone": PRESETS["accurate"]["backbone"], "layers": (8, 10, 12)}
