"""The settings that a deployment's members agree on. Each side trusts only its own copy."""

import warnings
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from unskew.config.data import NAMING_SETTINGS
from unskew.config.layers import Values, merge, read_toml, validate
from unskew.config.plugins import is_plugin, is_published
from unskew.config.presets import PRESETS
from unskew.config.settings import MACHINE_SETTINGS, Settings
from unskew.deploy.protocol.packets import Terms
from unskew.deploy.protocol.wire import ProtocolError, quoted
from unskew.errors import InputError, UnskewWarning
from unskew.inputs import InputSpec
from unskew.inputs.images import Images
from unskew.runs import migrate
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.workflows.choose_settings import (
    TRAINING_SETTINGS,
    choose_settings,
    is_solved,
)
from unskew.workflows.preparation import FEWEST_IN_A_SUM, check_secure_sum

OWN_SETTINGS = MACHINE_SETTINGS | NAMING_SETTINGS
"""Each member may have its own."""
AUTO = "auto"
"""Of `secure_sum`. Each member settles it by the sites in its own keys.toml."""
_FOR_SIMULATIONS = frozenset(
    {
        "domainnet_classes",
        "domainnet_cache_gb",
        "hold_out",
        "diagnostics",
        "show_images",
        "executor",
        "threads",
    }
)


def draft(values: Mapping[str, Any]) -> str:
    """The text of a settings file, presets expanded. It holds only what applies to the study."""
    run_config = _deployable({"secure_sum": AUTO, **values, "device": "cpu"})
    # The file may hold `rounds`, so its default is settled now, before any data is seen.
    settings = run_config.settings
    usual_backbone = PRESETS.get(settings.preset or "", {}).get("backbone")
    takes_images = is_published(settings.backbone) and settings.backbone != usual_backbone
    takes_images |= settings.trains_part
    spec = InputSpec((1, 1, 3), kind=Images.name) if takes_images else InputSpec((1,))
    rounds = choose_settings(run_config.given, spec).settings.rounds
    drafted = run_config.with_settings(rounds=rounds).values()
    usual = Settings(**run_config.method.defaults, executor="clients", threads=1).model_dump(
        mode="json"
    )
    idle = _FOR_SIMULATIONS | (
        {"pretrained"} if not is_published(drafted.get("backbone")) else set()
    )
    if settings.preset and is_solved(drafted):
        idle |= TRAINING_SETTINGS - {"method", "methods"}
        drafted["rounds"] = settings.rounds
    unused = MACHINE_SETTINGS | {key for key in idle if drafted.get(key) == usual[key]}
    return tomli_w.dumps({key: value for key, value in drafted.items() if key not in unused})


def read_study(path: Path, own: Mapping[str, Any], sites: int = 0) -> RunConfig:
    """`own` holds this machine's settings, and any method or backbone that the user passed."""
    values = migrate.stored_settings(read_toml(path))
    for key in ("method", "backbone"):
        named = str(values.get(key))
        if is_plugin(named) and own.get(key) != named:
            raise InputError(
                f"{path} names your own {key}, {named}. A settings file never imports code: "
                f"if you trust it, pass it again as --{key}."
            )
        if own.get(key) not in (None, named):
            raise InputError(f"--{key} is {own[key]}, but {path} has {named}. Leave the flag out.")
    for name, table in validate(Settings, values).methods.items():
        if "method" in table:  # it would name code in place of the method above
            raise InputError(f"{path} must not set methods.{name}.method. Remove that line.")
    everyone = (values.get("clients_per_round") or sites) == sites
    if values.get("secure_sum") == AUTO and not (sites >= FEWEST_IN_A_SUM and everyone):
        del values["secure_sum"]
    machine = {key: value for key, value in own.items() if key in OWN_SETTINGS}
    # A round costs far more than a checkpoint, so every one is saved.
    return _deployable(
        merge(values, validate(Settings, machine).model_dump(include=set(machine)))
    ).with_settings(checkpoint_seconds=0)


def check_masking(settings: Settings, sites: int) -> None:
    if (settings.trusted_sites or 1) > 1 and not settings.secure_sum:
        raise InputError(
            f"Sites can share their noise only in a secure sum, which takes {FEWEST_IN_A_SUM} or "
            "more of them. Make the study without --trusted-sites."
        )
    check_secure_sum(settings, sites)


def agreed_values(run_config: RunConfig) -> Values:
    return {key: value for key, value in run_config.values().items() if key not in OWN_SETTINGS}


def terms_of(run_config: RunConfig, site: str = "") -> Terms:
    return Terms(
        site=site,
        version=version("unskew"),
        code=run_config.portable_code_hash(),
        settings=agreed_values(run_config),
    )


def stored_terms(folder: RunFolder, run_config: RunConfig) -> Terms:
    """The terms that a run began under, to hold today's against.

    Only the user's own code must be as it was, so that a run outlasts an upgrade. Its hash covers
    what it takes from unskew, so it cannot be compared across one.
    """
    manifest, today = folder.read_manifest(), terms_of(run_config)
    terms = Terms.of(manifest["data"]["deployment"]["terms"])
    if not run_config.same_code_as(manifest):
        if "migrated_from" not in manifest and terms.version == today.version:
            return terms
        message = f"It cannot be told whether your code has changed since {folder.path} began."
        warnings.warn(message, UnskewWarning, stacklevel=1)
    return today.model_copy(update={"site": terms.site, "settings": terms.settings})


def check_terms(ours: Terms, theirs: Terms, where: str = "at the coordinator") -> None:
    def sides(here: object, there: object) -> str:
        return f"{here!r} at the site and {quoted(repr(there))} {where}"

    if ours.version != theirs.version:
        raise ProtocolError(f"the version of unskew is {sides(ours.version, theirs.version)}")
    if ours.site != theirs.site:
        raise ProtocolError(f"the name of the site is {sides(ours.site, theirs.site)}")
    if differences := [
        f"{quoted(key)} is {sides(here, there)}"
        for key, here, there in differing(ours.settings, theirs.settings)
    ]:
        is_stale = {ours.settings.get("secure_sum"), theirs.settings.get("secure_sum")} == {
            AUTO,
            None,
        }
        hint = "; the site may lack the coordinator's latest keys.toml" * is_stale
        raise ProtocolError(f"the settings differ: {'; '.join(differences[:3])}{hint}")
    if ours.code != theirs.code:
        raise ProtocolError(
            f"the code of the method, the backbone or unskew is not the same at the site as {where}"
        )


def differing(ours: Values, theirs: Values, table: str = "") -> Iterator[tuple[str, Any, Any]]:
    """(key, our value, their value), general settings first."""
    for key in dict.fromkeys([*ours, *theirs]):
        here, there = ours.get(key), theirs.get(key)
        if isinstance(here, dict) and isinstance(there, dict):
            yield from differing(here, there, f"{table}{key}.")
        elif here != there:
            yield table + key, here, there


def _deployable(values: Mapping[str, Any]) -> RunConfig:
    for key in (key for key in ("transform", "deal") if values.get(key) is not None):
        raise InputError(f"`{key}` is for simulations. Leave it out of a deployment.")
    if values.get("init"):
        raise InputError("A deployment cannot start from an earlier run. Use --weights instead.")
    run_config = choose_settings(values)
    settings = run_config.settings
    if run_config.method.pools_data:
        raise InputError(
            f"The method {settings.method} puts all data in one place, so it cannot run across "
            "sites. Use a federated method, such as dfl or fedavg."
        )
    if settings.init:
        raise InputError(f"A deployment takes no `init`, also under [methods.{settings.method}].")
    if settings.hold_out:
        raise InputError(
            "A deployment cannot hold out a site. Leave the site out, and afterwards run "
            "`unskew evaluate` there on a copy of the coordinator's run folder."
        )

    if settings.executor == "stacked":
        raise InputError("Each site trains alone, so leave out --executor stacked.")
    # Left to `auto`, these would depend on each machine.
    return run_config.with_settings(executor="clients", threads=settings.threads or 1)
