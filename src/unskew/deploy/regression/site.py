"""A site in a regression. It keeps no state but the record of what it has sent."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.fitting import MOST_STEPS
from unskew.biostatistics.messages import Question
from unskew.biostatistics.site import Site
from unskew.biostatistics.tables import read_tables
from unskew.deploy import launch
from unskew.deploy.files import POLL_SECONDS, Awaiting
from unskew.deploy.files.correspondence import Correspondence, ticket_of
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.protocol.packets import MaskingKey, Terms
from unskew.deploy.protocol.wire import Packet, ProtocolError, as_bytes, as_tensor
from unskew.deploy.regression.terms import Study
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.masks import Masks
from unskew.deploy.study.folders import Kit
from unskew.deploy.study.keys import read_site_key
from unskew.deploy.study.public_keys import COORDINATOR
from unskew.deploy.study.settings import check_terms
from unskew.errors import InputError
from unskew.privacy import fixed_point
from unskew.progress import log
from unskew.runs.folder import REGRESSION
from unskew.runs.ledger import Ledger
from unskew.runs.storage import private_folder, read_json, read_tensors, write_tensors, write_text
from unskew.text import short_hash
from unskew.workflows.regress import Regression, check_vacant, log_gaps, store


@dataclass
class Member:
    kit: Kit
    source: Any
    out: Path
    key: Path
    consent: Consent
    ledger: Ledger
    own: Mapping[str, Any]
    overwrite: bool = False
    result: Regression | None = None
    refusal: InputError | None = None
    """Why it gave its last objection, in words that must not leave the site."""

    @cached_property
    def study(self) -> Study:
        return Study.of(self.kit, self.own)

    @cached_property
    def site(self) -> Site:
        options, name = self.study.options, self.kit.name
        formula, tables = read_tables(self.source, options, name)
        cohort = Cohort.of(formula, tables[name], options.naming.group)
        site = Site(name, cohort, options, self.consent.min_count, True, self.study.is_masked)
        log_gaps(site)
        return site

    def check_consent(self) -> None:
        self.ledger.check(self.study.run, None)
        if not self.consent.statistics:
            raise InputError(
                "A regression sends counts, averages and sums of this site's patients. Allow them "
                "with --share statistics; --dry-run lists them first."
            )

    def answer(self, content: bytes) -> bytes:
        try:
            packet = self._dispatch(Packet.decode(content), content)
        except ProtocolError as error:
            self.refusal = InputError(f"This site refused the coordinator's request: {error}.")
            packet = Packet("objection", {"reason": str(error)})
        except (InputError, ValueError, LookupError) as error:
            self.refusal = error if isinstance(error, InputError) else InputError(repr(error))
            packet = Packet(
                "objection", {"reason": "it cannot answer, and its own output says why"}
            )
        encoded = packet.encode()
        launch.audit_log(self.kit, self.ledger).record(packet, encoded)
        return encoded

    def by_files(self, mailbox: Mailbox, wait: float) -> None:
        """Return once the site has the results. `wait` is in seconds, for each message."""
        run, deadline, answered = self.study.run, time.monotonic() + wait, None
        messages = Correspondence(self.kit.records / run, run, COORDINATOR)
        while True:
            for message in mailbox.new_messages():
                try:
                    if message.envelope.run != run:
                        raise ProtocolError("it is for other settings, members or another version")
                    if messages.is_new(message):
                        messages.receive(message)
                except ProtocolError as error:
                    mailbox.refuse(message.path, error)
            last = messages.received()
            request = as_bytes(last.tensors["request"]) if last else self.study.opening.encode()
            if request != answered:
                self._post(messages, mailbox, request)
                answered, deadline = request, time.monotonic() + wait
            if self.result:
                return
            if time.monotonic() >= deadline:
                expected = mailbox.path_for(COORDINATOR, self.kit.name)
                raise Awaiting(f"Waiting for the coordinator's next file, {expected}.")
            time.sleep(POLL_SECONDS)

    def _post(self, messages: Correspondence, mailbox: Mailbox, request: bytes) -> None:
        """The description always goes along, so that the coordinator notices corrected data."""
        asked, answers = Packet.decode(request), {}
        due = [self.study.opening.encode()] * (asked.kind != "close")
        for each in dict.fromkeys(
            due + [request] * (asked.kind != "ask" or self._is_current(asked))
        ):
            answers[ticket_of(each)] = as_tensor(self.answer(each))
            if self.refusal:
                raise self.refusal
        if not self.result:
            last, basis = messages.written(), short_hash(Packet("", {}, answers).encode())
            if not last or last.body["basis"] != basis:
                messages.write({"basis": basis}, answers)
                mailbox.has_news = True
            log.info("Send %s to the coordinator.", messages.post(mailbox))

    def _dispatch(self, packet: Packet, content: bytes) -> Packet:
        if packet.kind == "describe":
            check_terms(self.study.terms, Terms.of(packet.body.get("terms")))
            return self._description
        if packet.body.get("run") != self.study.run:
            raise ProtocolError("the request is of another run")
        if packet.kind == "ask" and self._is_current(packet):
            return self._sums(packet.body, ticket_of(content))
        if packet.kind == "close":
            self._keep(packet.body["results"])
            return Packet("close")
        raise ProtocolError("its data has changed, or the message is of an unknown kind")

    @cached_property
    def _description(self) -> Packet:
        self._check_change()
        body = {
            "description": self.site.describe().model_dump(),
            "columns": self.site.cohort.formula.dotted,
            "masking_key": self._masks.offer().model_dump() if self.study.is_masked else None,
        }
        return Packet("describe", body)

    def _is_current(self, packet: Packet) -> bool:
        described = packet.body.get("described", {}).get(self.kit.name)
        return bool(described == short_hash(Packet.decode(self._description.encode()).encode()))

    def _sums(self, body: Mapping[str, Any], ticket: str) -> Packet:
        asked = self._records / self.study.run
        if len({ticket, *(each.name for each in asked.glob("*"))}) > 3 * MOST_STEPS:
            raise ProtocolError("it has answered as many questions as any fit needs")
        sums, details = self.site.answer(Question.model_validate(body["question"]))
        sent: dict[str, torch.Tensor] = {}
        for name, value in sums.items():
            exact = torch.tensor(np.array(value))
            sent |= fixed_point.encode(name, exact, 1, len(self.study.keys.sites), False)
        if self.study.is_masked:
            roster = {site: MaskingKey.of(key) for site, key in body["masking_keys"].items()}
            self._masks.check(roster)
            sent = self._masks.cover(roster, sent, ticket)
        write_text(asked / ticket, "")
        if not (record := asked / f"{short_hash(self._rows.tobytes())}.safetensors").exists():
            write_tensors(record, {"rows": torch.from_numpy(self._rows)})
        return Packet("ask", {"details": details and details.model_dump()}, sent)

    def _check_change(self) -> None:
        """Two totals that differ by a few patients would tell of those."""
        floor = self.consent.min_count
        for file in (self._records / self.study.run).glob("*.safetensors"):
            before = read_tensors(file)["rows"].numpy()
            changed = max(
                len(np.setdiff1d(*pair)) for pair in ((before, self._rows), (self._rows, before))
            )
            if 0 < changed < floor:
                raise InputError(
                    f"This site has sent sums for this formula, and only {changed} of its patients "
                    "have changed since. The difference would tell of them. Put the data back, "
                    f"wait until {floor} have changed, or lower --min-count."
                )

    @cached_property
    def _rows(self) -> Any:
        return self.site.cohort.hashes()

    @property
    def _records(self) -> Path:
        return private_folder(self.ledger.folder) / "regressions"

    @cached_property
    def _masks(self) -> Masks:
        key, used = read_site_key(self.key), self.ledger.folder / "masks"
        return Masks(self.kit.name, key, self.study.keys, self.kit.masking_key, used)

    def _keep(self, results: dict[str, Any]) -> None:
        if (self.out / REGRESSION).exists() and read_json(self.out / REGRESSION) == results:
            self.result = Regression(self.out, results)
        else:
            check_vacant(self.out, self.overwrite)
            self.result = store(self.out, results)

    def preview(self) -> Iterator[str]:
        """In words, everything that it would send."""
        told, floor = self.site.describe(), self.consent.min_count
        lost = f"fewer than {floor}" if told.lost is None else told.lost
        yield f"It has {told.rows} rows of {told.patients} patients, and lost {lost} rows to gaps."
        for name, outline in told.variables.items():
            if outline.levels is None:
                yield f"Of {name}: its mean and deviation, and {len(outline.blocks)} bands' means."
            else:
                yield f"Of {name}: how many rows have {', '.join(outline.levels) or 'no value'}."
        yield "Its own estimates with standard errors, where enough patients stand behind them."
        if self.site.cohort.formula.times:
            yield "Its survival curve and its counts, rounded, at up to twelve fixed times."
        yield (
            "At each step of the fit, sums over its patients of the terms and of their products. "
            + (
                "They are masked, so only the total of all sites can be read."
                * self.study.is_masked
                or "They are not masked, since that takes three sites."
            )
        )
        yield f"No row, no event's time and no count of fewer than {floor} patients leaves."
