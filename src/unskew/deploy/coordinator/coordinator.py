"""The coordinator's side of a run: the handshake, the stages, and the farewell."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unskew.data.declared import declared
from unskew.data.disagreements import disagreements, refusal, without_disputed
from unskew.data.scaling import agreed
from unskew.data.sources.raw import Naming
from unskew.deploy.coordinator.handshake import agree, describe_sites
from unskew.deploy.coordinator.remote import Quorum, RemoteSites
from unskew.deploy.coordinator.transport import Dialogue, Transport, send_and_receive
from unskew.deploy.protocol.invitation import invitation, is_public
from unskew.deploy.protocol.packets import Close, Description, Terms
from unskew.deploy.protocol.reply_schema import ReplySchema
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.study.settings import check_masking, differing, stored_terms, terms_of
from unskew.encoders.architecture import preferred_input
from unskew.engine.server import Callback, Server
from unskew.engine.stages import Outcome
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.tables import Tables
from unskew.progress import log
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.runs.storage import read_json, read_tensors, write_json
from unskew.tasks import TASKS
from unskew.text import some
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.lifecycle import finish_run, restore_initial_model, start_run
from unskew.workflows.preparation import check_classes

FAREWELL_SECONDS = 120


@dataclass(frozen=True)
class Coordinator:
    study: RunConfig
    sites: Sequence[str]
    folder: RunFolder
    quorum: Quorum
    classes: Sequence[str] = ()
    keys: str | None = None
    """The fingerprint of the sites' keys, for a secure sum."""
    new_run: Callable[[Terms], str] = lambda _: secrets.token_hex(16)
    sends_trunk: bool = True

    def run(
        self,
        connect: Callable[[], AbstractContextManager[Transport]],
        overwrite: bool = False,
        callback: Callback | None = None,
    ) -> None:
        """Start a run, or go on from wherever an earlier call stopped."""
        terms = terms_of(self.study)
        self._check_arguments()
        with self.folder.locked():
            latest = self._at_latest()
            is_over = latest.folder.finished and not latest._farewell.exists()
            if change := latest._change_of_members():
                log.warning(
                    "%s, so the run starts again. Every site needs the new keys.toml.", change
                )
            resumes = (
                not change
                and latest.folder.started
                and (not overwrite or (not is_over and latest._is_repeat(terms)))
            )
            if resumes:
                latest._check_unchanged(terms)
            else:
                self.folder.check_vacant(overwrite or bool(change))

            if resumes and is_over:
                return
            if self.folder.finished and not resumes:
                log.info(
                    "A new run is to replace the one in %s, which answers meanwhile.",
                    self.folder.path,
                )
            with connect() as transport:
                gone = frozenset() if resumes else self._begin(transport, terms, overwrite)
                self._at_latest()._finish(transport, terms, gone, callback)
                self.folder.take_over()
                if untold := self._close(transport, read_json(self._farewell)):
                    write_json(self._farewell, untold)
                else:
                    self._farewell.unlink()

    def _at_latest(self) -> "Coordinator":
        return replace(self, folder=self.folder.latest())

    def _finish(
        self, transport: Transport, terms: Terms, gone: frozenset[str], callback: Callback | None
    ) -> None:
        if self.folder.finished:
            return
        spec = InputSpec.in_manifest(self.folder.read_manifest())
        run_config = choose_settings(self.study.given, spec, len(self.sites))
        outcome = self._train(transport, run_config, terms, gone, callback)
        # Sites keep their snapshots until they hear that the run is safely over.
        write_json(self._farewell, self._farewells(outcome))
        finish_run(self.folder, run_config.settings, outcome, {})

    def _check_arguments(self) -> None:
        count, quorum = len(self.sites), self.quorum.sites
        if not count:
            raise InputError("There are no sites. Add them with `unskew deploy keys add`.")
        if not 1 <= quorum <= count:
            raise InputError(f"--quorum must be between 1 and the number of sites, {count}.")
        per_round = self.study.settings.clients_per_round or count
        if not count - quorum < per_round <= count:
            raise InputError(
                f"With {count} sites and a quorum of {quorum}, clients_per_round must be between "
                f"{count - quorum + 1} and {count}, so that some site trains in every round."
            )
        check_masking(self.study.settings, count)
        if self.study.settings.secure_sum and quorum < count:
            raise InputError(
                "A secure sum needs every site. Leave out --quorum, or give every member a "
                "settings.toml with `secure_sum = false`, which lets you see each site's part."
            )
        if len(set(self.classes)) < len(self.classes) or not all(self.classes):
            raise InputError("Name each class once with --class, and none with empty text.")

    def _change_of_members(self) -> str | None:
        """What keeps an unfinished run from going on. A revoked site's part cannot be taken out."""
        if self.folder.finished or not self.folder.started:
            return None
        try:
            manifest = self.folder.read_manifest()
        except InputError:  # a damaged run is refused or replaced later
            return None
        if (deployment := manifest["data"].get("deployment")) is None:
            return None
        if revoked := sorted(set(manifest["clients"]) - set(self.sites)):
            return f"The study no longer has {some(revoked)}"
        if self.keys and deployment.get("keys") != self.keys:
            return "The keys of the secure sum have changed"
        return None

    def _is_repeat(self, terms: Terms) -> bool:
        """Whether this `--overwrite` is the very command that began the run, and was cut short."""
        try:
            if not self.folder.read_manifest()["data"].get("overwrite") or self._changes(terms):
                return False
        except InputError:  # a damaged run is there to be replaced
            return False
        log.info("Going on with the run that this command began. For a new one, change --out.")
        return True

    def _check_unchanged(self, terms: Terms) -> None:
        if "deployment" not in self.folder.read_manifest()["data"]:
            self.folder.check_vacant(overwrite=False)
        for key, new, old in self._changes(terms):
            raise InputError(
                f"{self.folder.path} holds a run in which {key} was {old!r}, not {new!r}. "
                "Put that back, or start anew with another --out or with --overwrite."
            )

    def _changes(self, terms: Terms) -> list[tuple[str, Any, Any]]:
        classes = self.folder.read_manifest()["classes"]
        now = terms.model_dump() | {"classes": list(self.classes or classes)}
        then = stored_terms(self.folder, self.study).model_dump() | {"classes": classes}
        return list(differing(now, then))

    def _begin(self, transport: Transport, terms: Terms, overwrite: bool) -> frozenset[str]:
        """Returns the sites that did not come."""
        settings, run = self.study.settings, self.new_run(terms)
        descriptions = describe_sites(transport, run, terms, self.quorum, self.keys)
        data = agree(descriptions, self.classes, TASKS[settings.task])
        check_classes(settings, data.classes)
        spec = InputSpec(
            data.shape,
            preferred_input(settings)[1],
            data.kind,
            columns=data.columns,
            window=settings.window,
            task=settings.task,
            dictionary=settings.dictionary,
            per_group=settings.per == "group",
        )
        sums = {site: each.sums for site, each in descriptions.items() if each.sums}
        found = {} if settings.epsilon else disagreements(sums, Naming.of(settings).settled)
        if found and spec.kind == Tables.name:
            raise InputError(
                f"{refusal(found)} A site that has corrected its table repeats its command."
            )
        own = spec.kind == Tables.name and declared(spec, settings)
        spec = own or agreed(spec, [*sums.values()], is_table=data.shape == (0,))
        spec = without_disputed(spec, found)
        origin = {
            **dict.fromkeys(["source", "fingerprint", "benchmark"]),
            "skipped": 0,
            "deployment": {"run": run, "terms": terms.model_dump()} | self._masking(descriptions),
            "overwrite": overwrite,
        }
        if settings.epsilon:
            units = {each.unit for each in descriptions.values()}
            origin["unit"] = "group" if "group" in units else "example"
        run_config = choose_settings(self.study.given, spec, len(self.sites))
        start_run(self.folder.for_new_run(), run_config, spec, data.classes, self.sites, origin)
        return frozenset(self.sites) - descriptions.keys()

    def _masking(self, descriptions: Mapping[str, Description]) -> dict[str, Any]:
        if not self.keys:
            return {}
        offered = {s: d.masking_key.model_dump() for s, d in descriptions.items() if d.masking_key}
        return {"keys": self.keys, "masking_keys": offered}

    def _train(
        self,
        transport: Transport,
        run_config: RunConfig,
        terms: Terms,
        gone: frozenset[str],
        callback: Callback | None,
    ) -> Outcome:
        folder, settings = self.folder, run_config.settings
        manifest: dict[str, Any] = folder.read_manifest() | {"clients": list(self.sites)}
        write_json(folder.manifest, manifest)  # sites may have been added or revoked
        spec, classes = InputSpec.in_manifest(manifest), manifest["classes"]
        initial_model = restore_initial_model(folder, run_config)
        schema = ReplySchema.of(initial_model, settings, spec, len(classes))

        initial = read_tensors(folder.initial)
        trunk = None if initial_model.trunk is None else read_tensors(folder.trunk)
        sends_trunk = self.sends_trunk or not is_public(settings)
        invitations = {
            site: invitation(
                self._run_id,
                terms.model_copy(update={"site": site}),
                *(spec, classes, self.sites, initial, trunk, sends_trunk),
                manifest["data"]["deployment"].get("masking_keys"),
            )
            for site in self.sites
        }
        sites = RemoteSites(
            transport,
            self._run_id,
            invitations,
            schema,
            self.quorum,
            self._incidents,
            gone,
            self.keys,
        )
        return schema.stages.run(Server(self.sites, sites, folder, callback))

    def _farewells(self, outcome: Outcome) -> dict[str, Any]:
        choices = {
            site: {key: scores[key] for key in outcome.facts["choice"]}
            for site, scores in outcome.clients.items()
        }
        return {"facts": outcome.facts, "choices": choices}

    def _close(self, transport: Transport, farewells: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the farewells that are still owed. A site that has no model is owed none."""
        history, choices = self.folder.read_history(), farewells["choices"]

        def dialogue(site: str) -> Dialogue[None]:
            facts, choice = farewells["facts"], choices.get(site, {})
            close = Close(run=self._run_id, history=history, facts=facts, choice=choice)
            yield Packet("close", close.model_dump())

        dialogues = {site: dialogue(site) for site in self.sites}
        timeout = min(self.quorum.timeout, FAREWELL_SECONDS)
        responses = send_and_receive(
            transport, dialogues, 0, timeout, frozenset(self.sites) - choices.keys()
        )
        untold = (responses.absent | responses.objections.keys()) & choices.keys()
        for site in sorted(untold):
            log.warning(
                "Site %r did not confirm the end of the run. If it is still waiting, "
                "repeat this command.",
                site,
            )
        return farewells | {"choices": {s: choices[s] for s in untold}} if untold else None

    @property
    def _run_id(self) -> str:
        return str(self.folder.read_manifest()["data"]["deployment"]["run"])

    @property
    def _farewell(self) -> Path:
        return self.folder.path / ".farewell.json"

    @property
    def _incidents(self) -> Path:
        return self.folder.path / "incidents.jsonl"
