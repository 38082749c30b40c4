"""Real sites: a simulation's stages, on Flower or over files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unskew.deploy.members import Progress as Progress
    from unskew.deploy.members import assess as assess
    from unskew.deploy.members import coordinate as coordinate
    from unskew.deploy.members import rehearse as rehearse
    from unskew.deploy.members import review as review
    from unskew.deploy.members import take_part as take_part
    from unskew.deploy.setting_up import add as add
    from unskew.deploy.setting_up import fingerprint as fingerprint
    from unskew.deploy.setting_up import init as init
    from unskew.deploy.setting_up import keygen as keygen
    from unskew.deploy.setting_up import revoke as revoke
    from unskew.deploy.setting_up import rotate as rotate
    from unskew.deploy.site.review import Review as Review

# Imported on first use, because Flower's processes import this package and need no PyTorch.
_HOMES = dict.fromkeys(
    ["Progress", "assess", "coordinate", "rehearse", "review", "take_part"], "members"
)
_HOMES["Review"] = "site.review"
_HOMES |= dict.fromkeys(["add", "fingerprint", "init", "keygen", "revoke", "rotate"], "setting_up")

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unskew.deploy' has no attribute {name!r}")
    return getattr(import_module(f"unskew.deploy.{_HOMES[name]}"), name)
