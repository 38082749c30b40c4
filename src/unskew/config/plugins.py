"""A user's own method or backbone, named as module:name."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from unskew.errors import InputError

NATIVE = "native"
"""The backbone that a kind of input brings along."""
BUILT_IN_BACKBONES = ("small", "tiny", "cnn", "alexnet", "mlp")


def hub_location(name: str) -> str | None:
    """The repository or folder that a backbone's name stands for, if it does."""
    if prefixed := re.fullmatch(r"(?:hf-hub|local-dir):(.*)|(?:hf|hf_hub):(.*[/\\].*)", name):
        return prefixed[1] or prefixed[2] or "?"
    return name if "/" in name and ":" not in name else None


def is_plugin(name: str) -> bool:
    """A name on a model hub has a colon too."""
    return ":" in name and not hub_location(name)


def is_published(backbone: str | None) -> bool:
    """Whether it is a model of timm or of a hub."""
    return backbone not in (None, NATIVE, *BUILT_IN_BACKBONES) and not is_plugin(str(backbone))


def import_plugin(name: str) -> Any:
    """Call this only with a name that the user passed, never with one read from a run folder."""
    module, _, attribute = name.partition(":")
    # An installed command, unlike `python`, does not look in the working folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name!r}: {error}.") from error


def plugin_name(plugin: Any) -> str:
    """The name under which a class, function or instance is recorded."""
    if isinstance(plugin, str):
        return plugin
    named = plugin if hasattr(plugin, "__qualname__") else type(plugin)
    return f"{named.__module__}:{named.__qualname__}"
