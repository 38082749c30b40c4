"""A trained model as one ONNX file that says how to feed it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unskew.errors import InputError, explaining_failures
from unskew.runs.storage import check_new, write_new
from unskew.runs.trained import RunOrPath, open_run
from unskew.serving.card import model_card
from unskew.serving.description import metadata
from unskew.serving.graph import Served, convert, verify
from unskew.tensors import size_in_bytes
from unskew.workflows.prediction_checks import operating_rule

MOST_BYTES = 2**31 - 2**24
"""One ONNX file holds under 2 GiB, the graph included."""


@explaining_failures()
def export(
    run: RunOrPath,
    *,
    out: str | os.PathLike[str],
    client: str | None = None,
    sensitivity: Mapping[str, float] | None = None,
    overwrite: bool = False,
    method: Any = None,
    backbone: Any = None,
) -> Path:
    """Write a site's model, or the shared one, as an ONNX file. It needs the `onnx` extra.

    The graph takes uint8 RGB images, float32 vectors, or a table's raw columns. It gives
    `probabilities`, calibrated for the site, `logits`, and the `label` that `predict` gives; for
    a regression it gives only `value`. The metadata describes the preprocessing, the calibration
    and the origin, and so does the model card, `NAME.card.md`. The files appear only if onnxruntime
    agrees with PyTorch.

    Args:
        run: A finished run, or its folder.
        out: The file to write, whose name ends in `.onnx`.
        client: Whose model to write; by default the shared one.
        sensitivity: As for `predict`.
        overwrite: Replace the file and its model card, if they exist.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.

    Returns:
        The path of the file.
    """
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise InputError(f"Export needs {missing[0]}. In unskew's folder: pip install '.[onnx]'")
    path = Path(out)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is not the name of an ONNX file. Give one such as model.onnx.")
    card = path.with_suffix(".card.md")
    check_new([path, card], overwrite)
    stored = open_run(run, method, backbone)
    model, rule = stored.model(client), operating_rule(stored, client, sensitivity)
    if len(rule.thresholds) < len(rule.operating_points):
        raise InputError(
            f"{client} had too few cases for a threshold, so the file would miss the sensitivity "
            "that was asked for. Train again, which gives it a cautious one, or take ordinary "
            "labels with --sensitivity none."
        )
    spec = stored.spec if stored.uses_columns(client) else replace(stored.spec, beside=())
    served = Served(model, spec, rule, len(stored.classes))
    if size_in_bytes(served.eval().state_dict()) > MOST_BYTES:
        raise InputError("The model is past ONNX's 2 GiB for one file. Use a smaller backbone.")

    graph = convert(served)
    for key, value in metadata(stored, client, rule).items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    verify(content, served)
    text = model_card(stored, client, rule, served.output_names)
    write_new({card: text.encode(errors="backslashreplace"), path: content}, overwrite)
    return path
