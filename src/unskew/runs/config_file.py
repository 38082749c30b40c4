"""Telling a run's config.toml from one that was cut short, damaged or edited."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unskew.config.layers import Values, read_toml
from unskew.config.settings import MACHINE_SETTINGS
from unskew.errors import InputError
from unskew.runs import migrate

# `pretrained` has done its work once the folder holds the starting weights.
_FREE_TO_CHANGE = MACHINE_SETTINGS | {"pretrained"}


def checksum(values: Values) -> str:
    """Of the values and not the text, which an editor may save in another way."""
    decisive = {key: values[key] for key in values.keys() - _FREE_TO_CHANGE}
    return hashlib.sha256(json.dumps(decisive, sort_keys=True, default=str).encode()).hexdigest()


def read_config(path: Path, manifest: Mapping[str, Any]) -> Values:
    values = read_toml(path)
    if manifest.get("migrated_from") == 1:
        _check_complete(path, values)
    elif checksum(values) != manifest.get("config"):
        raise InputError(
            f"{path} is not as the run wrote it: it was cut short, damaged or edited. Put it "
            f"back, or start a new run. Only {', '.join(sorted(MACHINE_SETTINGS))} may change."
        )
    return migrate.stored_settings(values)


def _check_complete(path: Path, values: Values) -> None:
    if key := migrate.lacking_in_format_1(values):
        raise InputError(
            f"{path} is cut short or damaged: it lacks `{key}`. Put it back, or start a new run."
        )
    if path.read_bytes()[-1:].isdigit():
        raise InputError(
            f"{path} ends without a line end, so its last number may be cut short. Put the file "
            "back, or add the line end if the number is right."
        )
