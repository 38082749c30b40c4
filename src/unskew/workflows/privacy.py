"""Differential privacy for a run: what it can be given to, and what is set up before it starts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Literal

from unskew.config.settings import Settings
from unskew.data import Federation
from unskew.data.federation import Client
from unskew.data.identities import has_groups, units_of
from unskew.data.noisy_sums import noisy_sums_of
from unskew.data.scaling import Sums, agreed
from unskew.engine.client.private import PrivateRuntime, Releases
from unskew.engine.client.runtime import ClientRuntime
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.methods import METHODS
from unskew.methods.contract import Method
from unskew.privacy.floor import Floor
from unskew.privacy.gaussian import Guarantee
from unskew.runs import migrate
from unskew.runs.folder import RunFolder
from unskew.runs.ledger import Account, Ledger
from unskew.runs.run_config import InitialModel, RunConfig
from unskew.tasks import TASKS
from unskew.tensors import fingerprint
from unskew.text import short_hash


def check(settings: Settings, method: type[Method], spec: InputSpec) -> None:
    """Refuse whatever would let one example change what the others release."""
    if settings.epsilon is None:
        for flag in (key for key in ("delta", "trusted_sites") if getattr(settings, key)):
            raise InputError(
                f"--{flag.replace('_', '-')} goes with --epsilon. Give both, or neither."
            )
        return
    able = ", ".join(name for name, each in METHODS.items() if _takes_epsilon(each))
    reasons = {
        f"It is for the methods {able}, and not for {settings.method}.": not _takes_epsilon(method),
        f"The task {settings.task} has no private training.": not TASKS[
            settings.task
        ].private_descent,
        f"{spec.kind.capitalize()} need a frozen backbone, as with --preset quick.": (
            not spec.input.is_features and not settings.freeze
        ),
        "It trains a linear head, so leave out --backbone, --unfreeze and --lora.": (
            spec.input.is_features
            and (settings.backbone != spec.input.backbone or settings.trains_part)
        ),
        "The range of these images is read off all of them. Save them with 8 bits.": spec.scales,
        "Sites that share their noise all take one step a round. Leave out --local-steps and "
        "--clients-per-round.": (settings.trusted_sites or 1) > 1
        and (settings.local_steps or settings.clients_per_round),
        "Leave out --init, whose weights it would not cover.": settings.init,
        "Leave out restyle and examples_per_client.": (
            settings.restyle or settings.examples_per_client
        ),
    }
    for reason in filter(reasons.get, reasons):
        raise InputError(f"--epsilon cannot be used here. {reason}")


def _takes_epsilon(method: type[Method]) -> bool:
    return bool(vars(method).get("takes_epsilon"))


def with_delta_for(run_config: RunConfig, clients: Iterable[Client]) -> RunConfig:
    """A guarantee with a delta of one over the patients would allow publishing one of them."""
    settings = run_config.settings
    if settings.epsilon is None:
        return run_config
    patients = max(int(units_of(client.train).max()) + 1 for client in clients)
    fitting = float(f"1e-{math.ceil(math.log10(patients)) + 1}")
    if settings.delta and settings.delta * patients >= 1:
        raise InputError(
            f"A delta of {settings.delta:g} promises nothing for {patients:,} patients. "
            f"Give --delta {fitting:g}, or none."
        )
    is_open = settings.delta is None and fitting < settings.delta_or_usual
    return run_config.with_settings(delta=fitting) if is_open else run_config


def guarantee_of(settings: Settings, spec: InputSpec) -> Guarantee:
    assert settings.epsilon is not None
    return Guarantee(settings.epsilon, settings.delta_or_usual, spec.needs_sums)


def unit_of(federation: Federation) -> Literal["example", "group"]:
    is_grouped = any(has_groups(client.train) for client in federation.clients.values())
    return "group" if is_grouped else "example"


def sums_of(federation: Federation, client: str, settings: Settings) -> Sums:
    guarantee, train = guarantee_of(settings, federation.spec), federation.clients[client].train
    return noisy_sums_of(train, settings.task, guarantee.scaling_mu, guarantee.delta / 2)


def scaled(federation: Federation, settings: Settings) -> InputSpec:
    """The spec of a simulated run, with a table's scale agreed from noisy sums."""
    spec = federation.spec
    if settings.epsilon is None or not guarantee_of(settings, spec).scales:
        return spec
    members = [name for name in federation.clients if name not in settings.hold_out]
    return agreed(spec, [sums_of(federation, name, settings) for name in members], bool(spec.table))


def account_in(ledger: Ledger, study: Any, settings: Settings) -> Account:
    """`study` is all that makes a request the same as an earlier one."""
    return Account(ledger, short_hash(study), settings.epsilon or 0, settings.delta_or_usual)


def runtime_for(
    model: InitialModel,
    federation: Federation,
    folder: RunFolder,
    as_read: Federation,
    floor: Floor,
    accounts: Mapping[str, Account] | None = None,
) -> ClientRuntime:
    """A private one under `epsilon`. Without `accounts`, each site has a ledger in the run."""
    manifest, settings = folder.read_manifest(), model.method.task.settings
    arguments = model, federation, settings, folder, floor, as_read
    if settings.epsilon is None:
        return ClientRuntime(*arguments)
    spec = InputSpec.in_manifest(manifest)
    accounts = accounts or {
        name: account_in(Ledger(folder.client(name) / "ledger"), name, settings)
        for name in manifest["clients"]
    }
    trunk = model.trunk is not None and fingerprint(model.trunk)
    form = [manifest["classes"], migrate.input_in_ledgers(asdict(spec)), trunk]
    sites = manifest["data"].get("deployment", {}).get("sites", manifest["clients"])
    releases = Releases(guarantee_of(settings, spec), accounts, ascii(form), len(sites))
    return PrivateRuntime(releases, *arguments)
