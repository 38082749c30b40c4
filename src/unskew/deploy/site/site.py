"""A site's side of a run: it answers the coordinator's packets from its own data and folder."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import tomli_w
from pydantic import TypeAdapter

from unskew.config.layers import read_toml
from unskew.data import Federation, Source, load_federation
from unskew.data.masks import SIDES
from unskew.data.scaling import Sums, in_form
from unskew.deploy.protocol.invitation import hash_of
from unskew.deploy.protocol.packets import (
    Answer,
    Close,
    Description,
    Hello,
    Join,
    Joined,
    MaskingKey,
    Terms,
    Work,
)
from unskew.deploy.protocol.reply_schema import ReplySchema, check_tensors
from unskew.deploy.protocol.wire import Packet, ProtocolError, as_bytes, as_tensor, quoted
from unskew.deploy.site.audit import AuditLog
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.history import History
from unskew.deploy.site.masks import Masks, fingerprint_of
from unskew.deploy.site.offer import Offer
from unskew.deploy.study.public_keys import PublicKeys
from unskew.deploy.study.settings import check_masking, check_terms, stored_terms, terms_of
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.runtime import SHOWN, ClientRuntime
from unskew.engine.messages import SHARED, Request
from unskew.engine.stages import Outcome
from unskew.engine.stages.exchange import STATISTICS
from unskew.errors import Diverged, InputError
from unskew.inputs import InputSpec
from unskew.methods.closed_form import gathers_moments
from unskew.methods.exchange import POOLED, Update
from unskew.privacy import fixed_point
from unskew.privacy.floor import Floor
from unskew.progress import log
from unskew.runs import migrate
from unskew.runs.checkpoint import write_history
from unskew.runs.code_hash import source_hash
from unskew.runs.folder import RunFolder
from unskew.runs.ledger import Account, Ledger
from unskew.runs.run_config import RunConfig
from unskew.runs.snapshots import START, Snapshots
from unskew.runs.storage import read_json, read_tensors, write_json, write_tensors, write_text
from unskew.tasks import TASKS
from unskew.tensors import Tensors, all_finite, prefixed, section, weights_in, weights_of
from unskew.text import short_hash, some
from unskew.workflows import leaks, privacy
from unskew.workflows.choose_settings import choose_settings
from unskew.workflows.lifecycle import describe_source, finish_run, restore_initial_model, start_run
from unskew.workflows.preparation import joins_columns, load_data

OTHERS = "others.safetensors"
_SUMS = TypeAdapter(Sums)


class _Membership(NamedTuple):
    runtime: ClientRuntime
    schema: ReplySchema
    examples: int
    """The number that the site says it trains on."""


class Site:
    """All its state is in its run folder, so it may be killed at any moment and made anew."""

    def __init__(
        self,
        name: str,
        study: RunConfig,
        source: Source,
        consent: Consent,
        out: Path,
        audit_log: AuditLog,
        masks: Masks | None = None,
        ledger: Ledger | None = None,
        classes: Sequence[str] = (),
        history: History | None = None,
    ) -> None:
        """`classes` are the run's, where the kit names them."""
        self.masks, self.classes, self.history = masks, tuple(classes), history
        self.name, self.consent, self.audit_log = name, consent, audit_log
        self.home = self.folder = RunFolder(out)
        """`folder` lies in `home` while the site's earlier model still answers there."""
        self.terms, self.source = terms_of(study, name), describe_source(source)
        joins = joins_columns(study.settings) and STATISTICS in consent.names
        self.data: Federation = load_data(source, study.settings, client=name, joins_columns=joins)
        chosen = choose_settings(study.given, self.data.spec)
        self.run_config = privacy.with_delta_for(chosen, self.data.clients.values())
        self.closed = False
        """Whether the coordinator has ended the run."""
        self.run: str | None = None
        """The run that the site has joined."""
        self.refusal: InputError | None = None
        """Why it gave its last objection, in words that must not leave the site."""
        self._overwrite = False
        settings, spec = self.run_config.settings, self.data.spec
        self.is_private = settings.epsilon is not None
        self.shares_noise = (settings.trusted_sites or 1) > 1
        if self.shares_noise and settings.delta != chosen.settings.delta:
            raise InputError(
                "Sites that share their noise need one delta, and this one has too many patients "
                f"for the usual. Ask the coordinator for a study with --delta {settings.delta:g}."
            )
        self.ledger = ledger or Ledger(audit_log.path.parent / "ledger")
        count = len(self.classes or self.data.classes)
        self.preview = ReplySchema.of(self.run_config.build(spec, count), settings, spec, count)
        """The replies' form, if the run has the kit's classes, or else just this site's."""

    def account(self, run: str | None) -> Account:
        """A share of the noise must not be in two totals, so each run then draws and pays anew."""
        study = migrate.settings_in_ledgers(self.terms.settings), self.data.fingerprint
        key = (*study, run) if self.shares_noise else study
        return privacy.account_in(self.ledger, key, self.run_config.settings)

    def offer(self, run: str | None, is_sent: bool = True) -> Offer:
        """Under differential privacy, no patient may decide whether another is in it."""
        offer = Offer(self.data, Floor(1 if self.is_private else self.consent.min_count))
        if not self.history or offer.floor.patients <= 1:
            return offer
        offer = self.history.offer(offer, run, short_hash(self.terms.settings), is_sent)
        if offer.floor.is_repeat:
            self.consent.check_size(self.preview, offer.train, len(self.data.classes))
        return offer

    def next_offer(self) -> Offer:
        """That of the run under way, or else of a new one. Nothing is recorded."""
        goes_on = not self.home.latest().finished
        return self.offer(self.history.last_run() if self.history and goes_on else None, False)

    @property
    def schema(self) -> ReplySchema:
        """The replies' form in the run that the site has joined."""
        return self._member.schema

    def check_consent(self) -> None:
        settings = self.run_config.settings
        # Shared noise is paid for by the run, which is not known yet.
        self.ledger.check(self.account(None).study, 0 if self.shares_noise else settings.epsilon)
        if self.is_private and not self.classes and TASKS[settings.task].has_classes:
            raise InputError(
                "Under --epsilon a site must not tell which classes it has. Name all of them with "
                "`unskew deploy init --class`."
            )
        if self.classes and (unknown := [c for c in self.data.classes if c not in self.classes]):
            raise InputError(
                f"The study's classes are {some(self.classes)}, but this site also has "
                f"{some(unknown)}. Correct the names, or pass --class-map."
            )
        if settings.secure_sum or self.shares_noise:
            check_masking(settings, len(self.masks.public_keys.sites) if self.masks else 0)
        self.consent.check(self.preview, self.data.clients[self.name].train, len(self.data.classes))

    def claim_folder(self, overwrite: bool, may_be_over: bool = False) -> None:
        """Take up the run in the folder, if there is one. `overwrite` lets a new one replace it."""
        self.check_consent()
        self.folder = folder = self.home.latest()
        self._overwrite = overwrite
        earlier = folder.read_manifest()["data"] if folder.started else {}
        if (folder.finished and not may_be_over) or "deployment" not in earlier:
            self.home.check_vacant(overwrite)
            return
        try:
            check_terms(self.terms, stored_terms(folder, self.run_config), "in the run")
            if earlier["fingerprint"] != self.data.fingerprint:
                raise ProtocolError("the data has changed")
            self.run = earlier["deployment"]["run"]
        except ProtocolError as error:
            if not overwrite:
                raise InputError(
                    f"Cannot go on with the run in {folder.path}: {error}. Put that back, or pass "
                    "--overwrite to join a new run. A finished model answers until that is done."
                ) from None

    def has_lost_members(self, public_keys: PublicKeys) -> bool:
        """Whether its unfinished run cannot go on with these, so that a new one will replace it."""
        folder = self.home.latest()
        if folder.finished or not folder.started:
            return False
        joined = folder.read_manifest()["data"].get("deployment")
        if joined and self.masks and joined.get("keys") != public_keys.fingerprint:
            return True
        return bool(joined and set(joined.get("sites", ())) - public_keys.sites.keys())

    @property
    def joined_before_upgrade(self) -> bool:
        """Whether its unfinished run was last joined under another release."""
        joined = self.folder.read_manifest()["data"]["deployment"]["terms"]
        is_other = (joined["version"], joined["code"]) != (self.terms.version, self.terms.code)
        return is_other and not self.folder.finished

    def answer(self, content: bytes) -> bytes:
        began, self.refusal = time.monotonic(), None
        try:
            packet = self._dispatch(Packet.decode(content))
            encoded = packet.encode()
        except Exception as error:
            packet = Packet("objection", {"reason": self._explain(error)})
            encoded = packet.encode()
        self.audit_log.record(packet, encoded, seconds=round(time.monotonic() - began, 3))
        return encoded

    def _dispatch(self, packet: Packet) -> Packet:
        match packet.kind:
            case "hello":
                check_terms(self.terms, Terms.of(packet.body))
                hello = Hello.of(packet.body)
                if hello.keys != self.keys:
                    raise ProtocolError(
                        "its keys.toml is not the coordinator's; ask for the latest"
                    )
                description = self._description(hello.run)
                return Packet("hello", description.model_dump(exclude_none=True))
            case "join":
                self._join(Join.of(packet.body), packet.tensors)
                return Packet(
                    "join", Joined(examples=self.examples(self.offer(self.run))).model_dump()
                )
            case "work":
                return self._work(Work.of(packet.body), packet.tensors)
            case "close":
                self._close(Close.of(packet.body))
                return Packet("close")
        raise ProtocolError("the message is of an unknown kind")

    def _description(self, run: str) -> Description:
        spec, sums, classes = self.data.spec, None, self.classes
        if self.preview.agrees_on_scale:
            sums = self._noisy_sums(run) if self.is_private else self.offer(run).sums()
        if not (classes or self.is_private):
            classes = Offer(self.data, Floor(self.consent.min_count)).classes
        # A table's own features rest on counts that may be too small to send.
        shape, columns = (
            ((0,), ()) if spec.table and spec.needs_sums else (spec.shape, spec.columns)
        )
        is_named = TASKS[spec.task].has_classes
        return Description(
            kind=spec.kind,
            code=source_hash(spec.input),
            shape=shape,
            classes=classes if is_named else self.data.classes,
            has_rare_classes=(is_named and bool({*self.data.classes} - {*classes})) or None,
            columns=columns,
            sums=sums,
            unit=privacy.unit_of(self.data) if self.is_private else None,
            masking_key=self.masks and self.masks.offer(),
        )

    def examples(self, offer: Offer) -> int:
        """Beside the closed form's counts, the true number would give a hidden class's away."""
        if self.is_private:
            return 1
        exchanges = (stage.exchange for stage in self.preview.stages.exchanges.values())
        is_solved = self.preview.stages.method.final_head or any(map(gathers_moments, exchanges))
        return len(offer.visible if is_solved else offer.train)

    def _join(self, join: Join, tensors: Tensors) -> None:
        check_terms(self.terms, join.terms)
        agreed = replace(
            self.data.spec, table=join.table, columns=join.data.columns, target=join.target
        )
        agreed = replace(agreed, beside=join.beside, shape=join.data.shape)
        if agreed.has_masks and agreed.shape[0] not in (*SIDES, self.data.spec.shape[0]):
            raise ProtocolError(f"it cannot draw masks at a side of {agreed.shape[0]}")
        spec, classes = in_form(self.data, agreed).spec, join.data.classes
        if (bool(join.table), bool(join.target)) != (bool(spec.table), bool(self.data.spec.target)):
            raise ProtocolError("its data is of another kind than the run's")
        if (join.data.kind, join.data.shape) != (spec.kind, spec.shape):
            raise ProtocolError(f"its inputs have the shape {spec.shape}, not {join.data.shape}")
        if join.data.columns != spec.columns:
            raise ProtocolError("its table has other columns than the run, or another order")
        if unknown := [name for name in self.data.classes if name not in classes]:
            log.warning("The run lacks this site's classes %s.", some(unknown))
            raise ProtocolError(
                "it has classes that the run lacks; correct their names there, or start a new run "
                "in which the coordinator names every class with --class"
            )
        if self.masks:
            self.masks.check(join.masking_keys)
            if sorted(join.sites) != sorted(join.masking_keys):
                raise ProtocolError("the run's sites are not those of its masks")
        # Any file of weights lies at the coordinator.
        side = {"image_size": spec.shape[0]} if spec.has_masks else {}
        run_config = self.run_config.with_settings(weights=None, **side)
        initial_model = run_config.build(spec, len(classes), load_weights=bool(join.trunk))
        expected = prefixed(weights_of(initial_model.network), "initial/")
        trunk = {} if initial_model.trunk is None else weights_of(initial_model.trunk)
        check_tensors(tensors, expected | ({} if join.trunk else prefixed(trunk, "trunk/")))
        if join.trunk not in (None, hash_of(trunk)):
            raise ProtocolError("its copy of the backbone is not the coordinator's")

        # Over files, the site may have joined ahead, with a wrong guess of the classes or columns.
        guessed = self.run == join.run and self._has_other_form(classes, spec)
        if self.run is None or guessed or (self._overwrite and self.run != join.run):
            data = {
                "source": self.source,
                "fingerprint": self.data.fingerprint,
                "benchmark": self.data.benchmark,
                "skipped": len(self.data.skipped),
                "deployment": {"run": join.run, "terms": self.terms.model_dump()},
            }
            data |= {"unit": privacy.unit_of(self.data)} if self.is_private else {}
            untrained = run_config.with_settings(pretrained=False)
            self.folder = self.home.for_new_run()
            start_run(self.folder, untrained, spec, classes, [self.name], data)
            self.run, self._overwrite = join.run, False
        self._check_run(join.run)
        manifest = self.folder.read_manifest()
        if not self.folder.finished:  # an upgrade changes the terms
            joined = join.model_dump(include={"sites", "masking_keys"})
            joined |= {"terms": self.terms.model_dump(), "keys": self.keys}
            manifest["data"]["deployment"] |= joined
            write_json(self.folder.manifest, manifest)
        leaks.record(self.folder, self.data.clients)  # each time, as the first may have been killed
        # Not from today's settings, to which an upgrade may have added.
        config = read_toml(self.folder.config) | {"pretrained": run_config.settings.pretrained}
        write_text(self.folder.config, tomli_w.dumps(config))
        write_tensors(self.folder.initial, section(tensors, "initial/"))
        if trunk:
            write_tensors(self.folder.trunk, section(tensors, "trunk/") or trunk)
        vars(self).pop("_member", None)
        log.info("Joined a run of the sites %s.", quoted(some(join.sites)))
        named = self.offer(join.run).classes
        if rare := [name for name in self.data.classes if name not in named]:
            log.info(
                "Too few patients have %s, so the sums leave that out. See --min-count.", some(rare)
            )
        if self.masks:
            log.info(
                "The masking keys, which all sites must share: %s",
                fingerprint_of(join.masking_keys),
            )

    def _has_other_form(self, classes: Sequence[str], spec: InputSpec) -> bool:
        manifest = self.folder.read_manifest()
        return (manifest["classes"], len(InputSpec.in_manifest(manifest).beside)) != (
            [*classes],
            len(spec.beside),
        )

    @property
    def keys(self) -> str | None:
        return self.masks.public_keys.fingerprint if self.masks else None

    def _work(self, work: Work, tensors: Tensors) -> Packet:
        self._check_run(work.run)
        if self.folder.finished:
            raise ProtocolError("it has finished this run; start a new one")
        runtime, schema, examples = self._member
        request = Request(
            self.name,
            work.task,
            validate=work.validates,
            tensors=tensors,
            **work.model_dump(exclude={"run", "task", "validates"}),
        )
        _check_request(request, schema)
        (reply,) = runtime.handle([request])
        if "test" in reply.values:
            write_tensors(self.folder.shared, section(tensors, SHARED))
            write_json(self._scores, reply.values["test"])
        if runtime.method.final_head and section(tensors, POOLED):
            self._keep_others()
        if (stage := schema.stages.by_name[work.task]).trains:
            log.info("Trained round %d of %d.", work.round, stage.round)
        values = reply.values
        if "test" in values:
            values = {"test": values["test"] | values.get(SHOWN, {}) | {"train": examples}}
        answer = Answer(
            run=work.run,
            task=work.task,
            round=work.round,
            examples=examples,
            version=reply.version,
            values=self.consent.values(values, runtime.federation, self.is_private),
            keys=self.keys,
        )
        train = runtime.federation.clients[self.name].train
        sent = self.consent.tensors(schema, work.task, reply.tensors, train)
        body = answer.model_dump(exclude_defaults=True) | {"values": answer.values.given()}
        return Packet("work", body, self._masked(work, tensors, sent))

    def _masked(self, work: Work, message: Tensors, sent: Tensors) -> Tensors:
        if not (self.masks and sent):
            return sent
        runtime, schema, examples = self._member
        stored = self.folder.read_manifest()["data"]["deployment"]["masking_keys"]
        roster = {site: MaskingKey.of(key) for site, key in stored.items()}
        self.masks.check(roster)
        stage = schema.stages.exchanges[work.task]
        encoded = stage.in_fixed_point(Update(self.name, examples, sent), len(roster))
        summed = {name: v for name, v in encoded.items() if name.startswith(fixed_point.PREFIX)}
        sum_id = [work.run, runtime.federation.classes, work.task, work.round]
        # Told other weights, the others would scale their noise down. The masks then do not cancel.
        sum_id += [hash_of(message)] * self.shares_noise
        return encoded | self.masks.cover(roster, summed, *sum_id)

    def _keep_others(self) -> None:
        """The other sites' moments, against which `unskew deploy assess` scores this one."""
        folder = self.folder.client(self.name)
        write_tensors(folder / OTHERS, section(Snapshots(folder).read(START), "others/"))

    def _noisy_sums(self, run: str) -> Sums:
        def release() -> Tensors:
            sums = privacy.sums_of(self.data, self.name, self.run_config.settings)
            return {"json": as_tensor(_SUMS.dump_json(sums))}

        return _SUMS.validate_json(as_bytes(self.account(run).once("scale", b"", release)["json"]))

    def _close(self, close: Close) -> None:
        self._check_run(close.run)
        if close.choice and self._scores.exists():
            scores = {self.name: close.choice | read_json(self._scores)}
            shared, history = read_tensors(self.folder.shared), tuple(close.history)
            write_history(self.folder, history)
            outcome = Outcome(shared, scores, history, close.facts)
            finish_run(self.folder, self.run_config.settings, outcome, {})
            self.home.take_over()
            self.folder = self.home
            vars(self).pop("_member", None)
        self.closed = True

    @property
    def _scores(self) -> Path:
        return self.folder.checkpoint / "scores.json"

    def _check_run(self, run: str) -> None:
        if self.run is None:
            raise ProtocolError(
                "it has not joined this run; give it the run folder that it began, or for a new "
                "run wait for the coordinator's first file"
            )
        if self.run != run:
            raise ProtocolError("it holds another run; restart it with --overwrite or a new --out")

    @cached_property
    def _member(self) -> _Membership:
        manifest, settings = self.folder.read_manifest(), self.run_config.settings
        initial_model = restore_initial_model(self.folder, self.run_config)
        classes = manifest["classes"]
        offer = self.offer(self.run)
        data = load_federation(offer.data, settings, classes=classes)
        data = as_read = in_form(data, InputSpec.in_manifest(manifest))
        schema = ReplySchema.of(initial_model, settings, data.spec, len(classes))
        if initial_model.embedder is not None:
            data = embed(data, initial_model.embedder, Hardware.for_trunk(settings))
        accounts = {self.name: self.account(self.run)}
        runtime = privacy.runtime_for(
            initial_model, data, self.folder, as_read, offer.floor, accounts
        )
        return _Membership(runtime, schema, self.examples(offer))

    def _explain(self, error: Exception) -> str:
        """Only our own words leave the site: any other error may hold a path or a value."""
        if isinstance(error, ProtocolError):
            log.warning("Refused the coordinator's request: %s.", error)
            return str(error)
        if isinstance(error, Diverged):
            log.warning("%s", error)
            return "its training diverged; start again with a lower lr"
        if isinstance(error, InputError):
            self.refusal = error
        log.warning("Could not answer the coordinator: %s: %s", type(error).__name__, error)
        return "it failed, and its own output says why"


def _check_request(request: Request, schema: ReplySchema) -> None:
    stage = schema.stages.by_name.get(request.stage)
    if not (stage and stage.allows(request)):
        raise ProtocolError(
            f"there is no {quoted(request.stage)} of round {request.round} from {request.version}"
        )
    if not -1 <= request.candidate < schema.candidates:
        raise ProtocolError(f"there is no candidate {request.candidate}")
    for weights in (weights_in(request.tensors), section(request.tensors, SHARED)):
        known = weights.keys() & schema.initial.keys()
        check_tensors({n: weights[n] for n in known}, {n: schema.initial[n] for n in known})
    if not all_finite(request.tensors):
        raise ProtocolError("a tensor is not finite")
