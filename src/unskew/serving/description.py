"""What an exported file says of itself: its inputs, its rule and its origin."""

import json
import re
from collections.abc import Iterator
from typing import Any

from unskew.evaluation.rule import Rule
from unskew.runs.trained import StoredRun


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
    return stored.spec.input.preprocessing(stored.spec.of_client(client))


def provenance(stored: StoredRun) -> dict[str, Any]:
    settings, manifest = stored.run_config.settings, stored.manifest
    backbone = re.sub(r"^((?:hf|local-dir):)?(?:[/~.]|\w:).*[/\\]", r"\1", settings.backbone or "")
    is_used = not stored.spec.input.is_features or stored.results["rounds"]
    return {
        **settings.model_dump(include={"method", "metric", "seed", "split_seed"}),
        "backbone": backbone if is_used else None,
        "sites": len(manifest["clients"]),
        "data_fingerprint": manifest["data"].get("fingerprint"),
        "settings_checksum": manifest.get("config"),
        **manifest.get("versions", {}),
    }
