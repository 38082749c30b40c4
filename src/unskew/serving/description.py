"""What an exported file says of itself: its inputs, its rule and its origin."""

import json
import re
from collections.abc import Iterator
from typing import Any

from unskew.evaluation.rule import Rule
from unskew.inputs.tables.encoding import fields_of
from unskew.runs.trained import StoredRun
from unskew.serving.graph import input_name


def metadata(stored: StoredRun, client: str | None, rule: Rule) -> dict[str, str]:
    spec = stored.spec
    values: dict[str, Any] = {
        "classes": stored.classes,
        "input_shape": spec.shape,
        "client": client,
        "task": spec.task,
        "calibration": {key: getattr(rule, key) for key in ("scale", "shift", "prevalence")},
        "thresholds": {stored.classes[place]: value for place, value in rule.thresholds.items()},
        "preprocessing": list(preprocessing(stored, client)),
        "provenance": provenance(stored),
    }
    if columns := spec.table_columns or spec.columns:
        values["columns"] = columns
    if fields := [field for field in fields_of(spec.table) if field.levels]:
        values["categories"] = {field.column: field.levels for field in fields}
    if ranges := sorted({scale[1:] for _, scale in spec.of_client(client).scales}):
        values["black_and_white"] = ranges
    if spec.window:
        values["window"] = spec.window
    texts = {key: json.dumps(value) for key, value in values.items()}
    return texts | ({"resize": spec.interpolation} if spec.is_image else {})


def preprocessing(stored: StoredRun, client: str | None) -> Iterator[str]:
    spec = stored.spec.of_client(client)
    for field in (fields := fields_of(spec.table)):
        kind = "float32 in raw units, with NaN for a gap"
        if field.levels is not None:
            kind = f"text without padding, with '' for a gap: {', '.join(field.levels)}"
        yield f"The input '{input_name(field, fields)}' has the shape (batch,), and is {kind}."
    if not (spec.table or spec.is_image):
        yield f"The input is float32 of shape (batch, {spec.shape[0]}), in the units of training."
    if not spec.is_image:
        return
    side = spec.shape[0]
    yield "Turn the image upright as its EXIF data says, and lay any transparency over white."
    window = (
        f"the window {spec.window[0]:g}, {spec.window[1]:g}" if spec.window else "its own window"
    )
    yield f"Show a DICOM file as a viewer does: after its modality table, in {window}."
    for black, white in sorted({scale[1:] for _, scale in spec.scales}):
        yield f"In an image of more than 8 bits, take {black:g} for black and {white:g} for white."
    yield f"Resize all of it to {side} by {side} pixels with Pillow's {spec.interpolation} filter."
    yield f"The input is uint8 RGB of shape (batch, {side}, {side}, 3). The graph does the scaling."


def provenance(stored: StoredRun) -> dict[str, Any]:
    settings, manifest = stored.run_config.settings, stored.manifest
    backbone = re.sub(r"^((?:hf|local-dir):)?(?:[/~.]|\w:).*[/\\]", r"\1", settings.backbone or "")
    return {
        **settings.model_dump(include={"method", "metric", "seed", "split_seed"}),
        "backbone": backbone if stored.spec.is_image or stored.results["rounds"] else None,
        "sites": len(manifest["clients"]),
        "data_fingerprint": manifest["data"].get("fingerprint"),
        "settings_checksum": manifest.get("config"),
        **manifest.get("versions", {}),
    }
