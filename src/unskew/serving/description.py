"""What an exported file says of itself: its inputs, its rule and its origin."""

import json
import re
from collections.abc import Iterator
from typing import Any

from unskew.config.plugins import hub_location, is_published
from unskew.config.settings import Settings
from unskew.data.sources.raw import Naming
from unskew.encoders.pretrained import timm_config
from unskew.engine.client.pictures import MOST_PICTURES
from unskew.evaluation.rule import Rule
from unskew.runs.trained import StoredRun

_HUB_LICENCES = {"facebook/dinov2-small": "apache-2.0"}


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
    texts = {key: json.dumps(value) for key, value in values.items()}
    return texts | spec.input.metadata(spec.of_client(client))


def preprocessing(stored: StoredRun, client: str | None) -> Iterator[str]:
    spec = stored.spec.of_client(client)
    yield from spec.input.preprocessing(spec)
    if spec.is_pooled:
        yield (
            f"A batch is one example's inputs, and gets one answer. Of more than {MOST_PICTURES}, "
            "`unskew predict` takes so many at even steps."
        )
    if stored.uses_columns(client):
        lines = spec.of_columns.input.preprocessing(spec.of_columns)
        yield from (line.replace("(batch,)", "(1,)") if spec.is_pooled else line for line in lines)


def provenance(stored: StoredRun) -> dict[str, Any]:
    settings, manifest = stored.run_config.settings, stored.manifest
    backbone = re.sub(r"^((?:hf|local-dir):)?(?:[/~.]|\w:).*[/\\]", r"\1", settings.backbone or "")
    text_model = Naming.of(settings).text_model.rstrip("/").rpartition("/")[2]
    is_used = not stored.spec.input.is_features or stored.results["rounds"]
    return {
        **settings.model_dump(include={"method", "metric", "seed", "split_seed"}),
        "backbone": backbone if is_used else None,
        "backbone_licence": _licence(settings) if is_used else None,
        **({"text_model": text_model} if stored.spec.input.is_in_tables else {}),
        "sites": len(manifest["clients"]),
        "data_fingerprint": manifest["data"].get("fingerprint"),
        "settings_checksum": manifest.get("config"),
        **manifest.get("versions", {}),
    }


def _licence(settings: Settings) -> str | None:
    """Of the pretrained weights that the file holds. Nothing is looked up over the network."""
    name = settings.backbone or ""
    if not (is_published(name) or settings.weights):
        return None
    if location := hub_location(name):
        stated = _HUB_LICENCES.get(location)
    else:
        stated = timm_config(name).license if is_published(name) else None
    is_own = settings.weights or not stated
    return "unknown; ask whoever published the weights" if is_own else str(stated)
