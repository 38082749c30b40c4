"""Telling a run's config.toml from one that was cut short, damaged or edited."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unskew.config.layers import Values, read_toml
from unskew.config.settings import MACHINE_SETTINGS
from unskew.errors import InputError

# `pretrained` has done its work once the folder holds the starting weights.
_FREE_TO_CHANGE = MACHINE_SETTINGS | {"pretrained"}

_ALWAYS_IN_FORMAT_1 = (
    *("validation_share", "test_share", "split_seed", "skip_unreadable", "method", "backbone"),
    *("width", "freeze", "rounds", "local_epochs", "batch_size", "optimizer", "lr", "momentum"),
    *("weight_decay", "schedule", "class_weights", "augment", "restyle", "reestimate", "metric"),
    *("select", "evaluate_every", "hold_out", "seed", "executor", "precision", "methods"),
)


def checksum(values: Values) -> str:
    """Of the values and not the text, which an editor may save in another way."""
    decisive = {key: values[key] for key in values.keys() - _FREE_TO_CHANGE}
    return hashlib.sha256(json.dumps(decisive, sort_keys=True, default=str).encode()).hexdigest()


def read_config(path: Path, manifest: Mapping[str, Any]) -> Values:
    values = read_toml(path)
    if manifest["format"] == 1:
        _check_complete(path, values)
        return {"edition": 1} | values  # there was only one, so the file names none
    if checksum(values) != manifest.get("config"):
        raise InputError(
            f"{path} is not as the run wrote it: it was cut short, damaged or edited. Put it "
            f"back, or start a new run. Only {', '.join(sorted(MACHINE_SETTINGS))} may change."
        )
    return values


def incomplete(path: Path, key: str) -> InputError:
    return InputError(
        f"{path} is cut short or damaged: it lacks `{key}`. Put it back, or start a new run."
    )


def _check_complete(path: Path, values: Values) -> None:
    """Format 1 has no checksum."""
    for key in _ALWAYS_IN_FORMAT_1:
        if key not in values:
            raise incomplete(path, key)
    if path.read_bytes()[-1:].isdigit():
        raise InputError(
            f"{path} ends without a line end, so its last number may be cut short. Put the file "
            "back, or add the line end if the number is right."
        )
