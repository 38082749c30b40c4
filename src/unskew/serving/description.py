"""What travels with an exported model: the metadata in its file, and its model card."""

import json
import re
from collections.abc import Iterator
from typing import Any

from unskew.data.encoding import fields_of
from unskew.objectives import OBJECTIVES
from unskew.reporting.blocks import Table
from unskew.reporting.disclosure import FEWEST_SHOWN, shown_answers
from unskew.reporting.formats import markdown
from unskew.reporting.sections.answers import rates_table
from unskew.runs.answers_file import read_answers, unkept_promises
from unskew.runs.trained import StoredRun
from unskew.serving.graph import input_name


def metadata(stored: StoredRun, client: str | None) -> dict[str, str]:
    spec, rule = stored.spec, stored.rule(client)
    values: dict[str, Any] = {
        "classes": stored.classes,
        "input_shape": spec.shape,
        "client": client,
        "task": spec.task,
        "calibration": {key: getattr(rule, key) for key in ("scale", "shift", "prevalence")},
        "thresholds": {stored.classes[place]: value for place, value in rule.thresholds.items()},
        "preprocessing": list(_preprocessing(stored, client)),
        "provenance": _provenance(stored),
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


def model_card(stored: StoredRun, client: str | None, outputs: list[str]) -> str:
    """Like a report, it says nothing of a group of fewer than five examples."""
    whose = "The shared model" if client is None else f"The model of {client}"
    origin = [[key.replace("_", " "), str(value)] for key, value in _provenance(stored).items()]
    parts = [
        f"# {_plain(whose)}",
        _plain(f"Its task is {stored.spec.task}, with the outputs {', '.join(stored.classes)}."),
        "## Input",
        "\n".join(f"- {_plain(step)}" for step in _preprocessing(stored, client)),
        "## Output",
        "\n".join(f"- `{name}`: {_plain(_meaning(name, stored, client))}" for name in outputs),
        "## Performance on test data",
        *_performance(stored, client),
        "## Origin",
        markdown(Table("How it was made", ["what", "value"], origin)),
        "## Limits",
        "These figures come from one split of the sites' own data. They do not hold for another "
        "population, device or prevalence, and the file does not warn of unfamiliar inputs as "
        "`unskew predict` does. The model has not been validated for clinical use.",
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _preprocessing(stored: StoredRun, client: str | None) -> Iterator[str]:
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


def _meaning(output: str, stored: StoredRun, client: str | None) -> str:
    rule = stored.rule(client)
    if output == "probabilities":
        is_calibrated = rule.strangeness is not None
        return "They are calibrated for the site." if is_calibrated else "They are not calibrated."
    if output == "label":
        form = (
            "The number of the class." if rule.task == "classification" else "True for each label."
        )
        points = (
            f"{stored.classes[c]} is named from a probability of {t:.4g} on."
            for c, t in rule.thresholds.items()
        )
        return " ".join([form, *points])
    if output == "logits":
        is_label = rule.task == "classification" and not rule.thresholds
        return "The highest is the label." if is_label else "The scores before any threshold."
    return "The prediction, in the label's units."


def _performance(stored: StoredRun, client: str | None) -> Iterator[str]:
    results = stored.results
    if client is None:
        scores = {name: results[name]["shared"] for name in OBJECTIVES[stored.spec.task].shown}
        rows = [[name.replace("_", " "), f"{v:.4g}"] for name, v in scores.items() if v is not None]
        yield markdown(Table("Mean over the sites that trained", ["metric", "score"], rows))
        return
    answers = read_answers(stored.folder.client(client)) or {}
    if shown := shown_answers(answers):
        rows = [
            [name.replace("_", " "), f"{value:.4g}", f"{shown['always'][name] or 0:.4g}"]
            for name, value in shown["scores"].items()
            if value is not None
        ]
        title = f"On {shown['examples']:,} examples"
        yield markdown(Table(title, ["metric", "the model", "a constant answer"], rows))
        yield from map(markdown, rates_table("By class", shown))
    else:
        yield "This run has no test figures for the site."
    yield from map(_plain, unkept_promises(client, answers, FEWEST_SHOWN))


def _provenance(stored: StoredRun) -> dict[str, Any]:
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


def _plain(text: str) -> str:
    """Users' names stay text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>&|#~$])", r"\\\1", text)
