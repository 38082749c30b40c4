"""A site's side of a run: it answers the coordinator's packets from its own data and folder."""

import hashlib
import json
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unskew.data import Federation, InputSpec, Source, load_federation
from unskew.data.scaling import in_form, sums_of
from unskew.deploy.consent import Consent
from unskew.deploy.protocol import Answer, Close, Description, Join, Joined, Terms, Work
from unskew.deploy.reply_schema import ReplySchema, check_tensors
from unskew.deploy.study import check_terms, stored_terms, terms_of
from unskew.deploy.wire import Packet, ProtocolError, quoted
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import SHARED, Request
from unskew.engine.server.loop import Outcome
from unskew.errors import Diverged, InputError, UnskewError
from unskew.progress import log
from unskew.runs.checkpoint import write_history
from unskew.runs.files import read_json, read_tensors, write_json, write_tensors, write_text
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.tensors import Tensors, all_finite, prefixed, section, weights_in, weights_of
from unskew.text import some
from unskew.workflows import leaks
from unskew.workflows.lifecycle import describe_source, finish_run, restore_initial_model, start_run
from unskew.workflows.preparation import load_data, resolve


@dataclass(frozen=True)
class _Membership:
    runtime: ClientRuntime
    schema: ReplySchema


class Site:
    """All its state is in its run folder, so it may be killed at any moment and made anew."""

    def __init__(
        self,
        name: str,
        study: RunConfig,
        source: Source,
        consent: Consent,
        out: Path,
        audit_log: Path,
    ) -> None:
        self.name, self.consent, self.audit_log = name, consent, audit_log
        self.folder = RunFolder(out)
        self.terms, self.source = terms_of(study, name), describe_source(source)
        self.data: Federation = load_data(source, study.settings, client=name)
        self.run_config = resolve(study, self.data.spec, 1)
        self.closed = False
        """Whether the coordinator has ended the run."""
        self._scores = self.folder.checkpoint / "scores.json"
        self._run: str | None = None
        self._overwrite = False

        classes = len(self.data.classes)
        initial_model = self.run_config.build(self.data.spec, classes)
        self.preview = ReplySchema.of(
            initial_model, self.run_config.settings, self.data.spec, classes
        )
        """The replies' form, if the run has just this site's classes."""
        self._labels = self.data.clients[name].train.labels

    @cached_property
    def description(self) -> Description:
        spec, train, sums = self.data.spec, self.data.clients[self.name].train, None
        if self.preview.agrees_on_scale:
            sums = sums_of(train, spec.task, self.consent.min_count)
        # A table's own features rest on counts that may be too small to send.
        shape, columns = ((0,), ()) if spec.table else (spec.shape, spec.columns)
        return Description(shape=shape, classes=self.data.classes, columns=columns, sums=sums)

    def check_consent(self) -> None:
        self.consent.check(self.preview, np.bincount(self._labels).tolist())

    def claim_folder(self, overwrite: bool) -> None:
        """Take up the run in the folder, if there is one. `overwrite` lets a new one replace it."""
        self.check_consent()
        folder, self._overwrite = self.folder, overwrite
        earlier = folder.read_manifest()["data"] if folder.started else {}
        if folder.finished or "deployment" not in earlier:
            folder.check_vacant(overwrite)
            return
        try:
            check_terms(self.terms, stored_terms(folder, self.run_config), "in the run")
            if earlier["fingerprint"] != self.data.fingerprint:
                raise ProtocolError("the data has changed")
            self._run = earlier["deployment"]["run"]
        except ProtocolError as error:
            if not overwrite:
                raise InputError(
                    f"Cannot go on with the run in {folder.path}: {error}. Put that back, "
                    "or pass --overwrite to join a new run."
                ) from None

    def answer(self, content: bytes) -> bytes:
        began = time.monotonic()
        try:
            packet = self._dispatch(Packet.decode(content))
            encoded = packet.encode()
        except Exception as error:
            packet = Packet("objection", {"reason": self._explain(error)})
            encoded = packet.encode()
        self._record(packet, encoded, time.monotonic() - began)
        return encoded

    def _dispatch(self, packet: Packet) -> Packet:
        match packet.kind:
            case "hello":
                check_terms(self.terms, Terms.of(packet.body))
                return Packet("hello", self.description.model_dump(exclude_none=True))
            case "join":
                self._join(Join.of(packet.body), packet.tensors)
                return Packet("join", Joined(examples=len(self._labels)).model_dump())
            case "work":
                return self._work(Work.of(packet.body), packet.tensors)
            case "close":
                self._close(Close.of(packet.body))
                return Packet("close")
        raise ProtocolError("the message is of an unknown kind")

    def _join(self, join: Join, tensors: Tensors) -> None:
        check_terms(self.terms, join.terms)
        agreed = replace(
            self.data.spec, table=join.table, columns=join.data.columns, target=join.target
        )
        spec, classes = in_form(self.data, agreed).spec, join.data.classes
        if (bool(join.table), bool(join.target)) != (bool(spec.table), bool(self.data.spec.target)):
            raise ProtocolError("its data is of another kind than the run's")
        if join.data.shape != spec.shape:
            raise ProtocolError(f"its inputs have the shape {spec.shape}, not {join.data.shape}")
        if join.data.columns != spec.columns:
            raise ProtocolError("its table has other columns than the run, or another order")
        if unknown := [name for name in self.data.classes if name not in classes]:
            raise ProtocolError(f"it has classes that the run lacks: {some(unknown)}")
        initial_model = self.run_config.build(spec, len(classes))
        expected = prefixed(weights_of(initial_model.network), "initial/")
        if initial_model.trunk is not None:
            expected |= prefixed(weights_of(initial_model.trunk), "trunk/")
        check_tensors(tensors, expected)

        # The weights come from the coordinator, so no file is opened and nothing is downloaded.
        run_config = self.run_config.with_settings(weights=None)
        if self._run is None or (self._overwrite and self._run != join.run):
            data = {
                "source": self.source,
                "fingerprint": self.data.fingerprint,
                "benchmark": self.data.benchmark,
                "skipped": len(self.data.skipped),
                "deployment": {"run": join.run, "terms": self.terms.model_dump()},
            }
            untrained = run_config.with_settings(pretrained=False)
            start_run(self.folder, untrained, spec, classes, [self.name], data)
            leaks.record(self.folder, self.data.clients)
            self._run, self._overwrite = join.run, False
        self._check_run(join.run)
        write_text(self.folder.config, run_config.toml())
        write_tensors(self.folder.initial, section(tensors, "initial/"))
        if initial_model.trunk is not None:
            write_tensors(self.folder.trunk, section(tensors, "trunk/"))
        vars(self).pop("_member", None)
        log.info("Joined a run of the sites %s.", quoted(some(join.sites)))

    def _work(self, work: Work, tensors: Tensors) -> Packet:
        self._check_run(work.run)
        runtime, schema = self._member.runtime, self._member.schema
        request = Request(
            self.name,
            validate=work.validates,
            tensors=tensors,
            **work.model_dump(exclude={"run", "validates"}),
        )
        _check_request(request, schema)
        (reply,) = runtime.handle([request])
        if "test" in reply.values:
            write_tensors(self.folder.shared, section(tensors, SHARED))
            write_json(self._scores, reply.values["test"])
        if schema.schedule.trains(work.task):
            log.info("Trained round %d of %d.", work.round, schema.schedule.rounds)
        answer = Answer(
            run=work.run,
            task=work.task,
            round=work.round,
            examples=reply.examples,
            version=reply.version,
            values=self.consent.values(reply.values),
        )
        sent = self.consent.tensors(schema, work.task, reply.tensors)
        return Packet("work", answer.model_dump(exclude_defaults=True), sent)

    def _close(self, close: Close) -> None:
        self._check_run(close.run)
        if close.choice and self._scores.exists():
            scores = {self.name: close.choice | read_json(self._scores)}
            shared, history = read_tensors(self.folder.shared), tuple(close.history)
            write_history(self.folder, history)
            outcome = Outcome(shared, scores, history, close.facts)
            finish_run(self.folder, self.run_config.settings, outcome, {})
        self.closed = True

    def _check_run(self, run: str) -> None:
        if self._run is None:
            raise ProtocolError("it has not joined this run; give it the run folder that it began")
        if self._run != run:
            raise ProtocolError("it holds another run; restart it with --overwrite or a new --out")

    @cached_property
    def _member(self) -> _Membership:
        manifest, settings = self.folder.read_manifest(), self.run_config.settings
        initial_model = restore_initial_model(self.folder, self.run_config)
        classes = manifest["classes"]
        data = load_federation(self.data, settings, classes=classes)
        data = as_read = in_form(data, InputSpec.in_manifest(manifest))
        schema = ReplySchema.of(initial_model, settings, data.spec, len(classes))
        if initial_model.embedder is not None:
            data = embed(data, initial_model.embedder, Hardware.choose(settings.device))
        runtime = ClientRuntime(
            initial_model, data, settings, self.folder, self.consent.min_count, as_read
        )
        return _Membership(runtime, schema)

    def _explain(self, error: Exception) -> str:
        """Only our own words leave the site: any other error may hold a path or a value."""
        if isinstance(error, ProtocolError):
            log.warning("Refused the coordinator's request: %s.", error)
            return str(error)
        if isinstance(error, Diverged):
            log.warning("%s", error)
            return "its training diverged; start again with a lower lr"
        log.warning("Could not answer the coordinator: %s: %s", type(error).__name__, error)
        return "it failed, and its own output says why"

    def _record(self, packet: Packet, encoded: bytes, seconds: float) -> None:
        """Written before the packet leaves, so that nothing is ever sent unrecorded."""
        entry: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(seconds, 3),
            "kind": packet.kind,
            "body": packet.body,
            "tensors": {name: list(value.shape) for name, value in packet.tensors.items()},
            "bytes": len(encoded),
            "sha256": hashlib.sha256(encoded).hexdigest(),
        }
        try:
            with self.audit_log.open("a") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise UnskewError(f"Cannot write {self.audit_log}: {error.strerror}.") from error


def _check_request(request: Request, schema: ReplySchema) -> None:
    if not schema.schedule.allows(request):
        raise ProtocolError(
            f"there is no {quoted(request.task)} of round {request.round} from {request.version}"
        )
    if not -1 <= request.candidate < schema.candidates:
        raise ProtocolError(f"there is no candidate {request.candidate}")
    for weights in (weights_in(request.tensors), section(request.tensors, SHARED)):
        known = weights.keys() & schema.initial.keys()
        check_tensors({n: weights[n] for n in known}, {n: schema.initial[n] for n in known})
    if not all_finite(request.tensors):
        raise ProtocolError("a tensor is not finite")
