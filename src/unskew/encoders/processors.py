"""What the image processor of a transformers model does to pixels, found by running it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unskew.errors import InputError

FILES = ["preprocessor_config.json", "processor_config.json"]
_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (230, 120, 20), (60, 10, 170)])


def scaling_of(name: str, folder: Path, config: Any) -> dict[str, Any]:
    """As fields of `HubModel`. Unlike the processor, numbers can be stored and exported to ONNX."""
    processor = _processor(name, folder, config)
    size = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    side = size if isinstance(size, int) else min(size)
    swatches = [Image.new("RGB", (side, side), tuple(colour)) for colour in _COLOURS.tolist()]
    refusal = InputError(
        f"The image processor of {name!r}, {type(processor).__name__}, does more than resize an "
        "image and scale each colour, which is not supported. Choose another model."
    )
    try:
        pixels = np.asarray(processor(images=swatches, return_tensors="pt")["pixel_values"])
        _, _, height, width = pixels.shape
        given = pixels[:, :, height // 2, width // 2].astype(float).reshape(_COLOURS.shape)
    except Exception:  # it wants other inputs, or gives tiles, patches or tokens
        raise refusal from None
    black, span = given[0], given[1] - given[0]
    for is_bgr in (False, True):
        colours = (_COLOURS[:, ::-1] if is_bgr else _COLOURS) / 255
        if (np.abs(black + span * colours - given) < 1e-3 * np.abs(span)).all():
            is_bicubic = getattr(processor, "resample", None) == Image.Resampling.BICUBIC
            return {
                "side": min(height, width),
                "interpolation": "bicubic" if is_bicubic else "bilinear",
                "mean": _tidied(-black / span),
                "deviation": _tidied(1 / span),
                "is_bgr": is_bgr,
            }
    raise refusal


def _processor(name: str, folder: Path, config: Any) -> Any:
    from transformers import AutoImageProcessor

    if not any((folder / file).exists() for file in FILES):
        raise InputError(
            f"{name!r} has no {' or '.join(FILES)}, so the scaling of its pixels is unknown. Save "
            "its image processor into the model's folder, with `processor.save_pretrained(FOLDER)`."
        )
    try:
        processor = AutoImageProcessor.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    except Exception as error:
        said = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load the image processor of {name!r}: {said}. Choose another model."
        ) from None
    # transformers would put its usual processor in the place of one that it does not have.
    if "AutoImageProcessor" in getattr(processor, "auto_map", {}):
        raise InputError(
            f"{name!r} has an image processor of its own, and a repository's own code is never "
            "run. Choose another model."
        )
    return processor


def _tidied(values: Any) -> list[float]:
    """Without the noise of float32, which may differ between machines."""
    return [float(f"{value:.6g}") + 0 for value in values]
