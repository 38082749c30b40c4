"""The coordinator of a regression. Each start asks again, and over files finds the old answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from unskew.biostatistics.findings import analyse
from unskew.biostatistics.fitting import CONVERGED, NEAR_ENOUGH
from unskew.biostatistics.formula import Formula
from unskew.biostatistics.messages import Description, Details, Question, Sums
from unskew.deploy.coordinator.transport import Dialogue, Transport, send_and_receive
from unskew.deploy.files.coordinator_transport import CoordinatorTransport
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.regression.terms import Study
from unskew.deploy.study.folders import Deployment
from unskew.deploy.transports import Carrier, Connection
from unskew.errors import InputError, UnskewError
from unskew.privacy import fixed_point
from unskew.runs.folder import REGRESSION
from unskew.runs.storage import read_json
from unskew.text import short_hash
from unskew.workflows.regress import Regression, check_vacant, store

FAREWELL_SECONDS = 120


def coordinate(
    deployment: Deployment, out: Path, carrier: Carrier, connection: Connection, overwrite: bool
) -> Regression:
    """Over files, it raises `Awaiting` where it can go no further."""
    study = Study.of(deployment, {})
    earlier = read_json(out / REGRESSION) if (out / REGRESSION).exists() else {}
    is_over = earlier.get("run") == study.run and not overwrite
    if is_over and not carrier.uses_files:
        return Regression(out, earlier)
    check_vacant(out, overwrite or is_over)
    with carrier.transport(deployment, connection) as transport:
        sites = _Remote(study, transport, math.inf if carrier.uses_files else connection.timeout)
        found = (
            Regression(out, earlier) if is_over else store(out, sites.analyse(carrier.uses_files))
        )
        farewell = Packet("close", {"run": study.run, "results": found.results})
        dialogues = {site: _dialogue(farewell) for site in study.keys.sites}
        send_and_receive(transport, dialogues, 0, FAREWELL_SECONDS)
        if isinstance(transport, CoordinatorTransport):
            transport.conclude(study.run)
    return found


@dataclass
class _Remote:
    study: Study
    transport: Transport
    timeout: float
    _first: dict[str, Packet] = field(default_factory=dict)

    def analyse(self, saves_trips: bool) -> dict[str, Any]:
        study, tolerance = self.study, NEAR_ENOUGH if saves_trips else CONVERGED
        self._first = self._ask(dict.fromkeys(study.keys.sites, study.opening))
        try:
            listed = {(*each.body["columns"],) for each in self._first.values()}
            if len(listed) > 1:
                raise InputError("The dot in the formula stands for other columns at each site.")
            formula = Formula.parse(study.options.formula, listed.pop())
            found = analyse(formula, study.options, self, study.is_masked, tolerance)
        except (ValidationError, LookupError, TypeError) as error:
            raise UnskewError(f"A site's answer is malformed: {error!r:.300}") from None
        return found | {"is_study": True, "run": study.run}

    def describe(self) -> dict[str, Description]:
        return {
            n: Description.model_validate(a.body["description"]) for n, a in self._first.items()
        }

    def ask(self, question: Question) -> tuple[Sums, dict[str, Details]]:
        about = {
            "run": self.study.run,
            "question": question.model_dump(),
            "masking_keys": {site: a.body["masking_key"] for site, a in self._first.items()},
            "described": {site: short_hash(a.encode()) for site, a in self._first.items()},
        }
        answers = self._ask(dict.fromkeys(self._first, Packet("ask", about)))
        sums = [answer.tensors for answer in answers.values()]
        if (
            len(
                {
                    (*sorted((n, v.shape, v.dtype == torch.int64) for n, v in each.items()),)
                    for each in sums
                }
            )
            > 1
        ):
            raise UnskewError("The sites' sums have different forms.")
        total: Sums = {}
        for name in sums[0]:
            added = torch.stack([each[name] for each in sums]).sum(0)
            total |= {n: v.numpy() for n, v in fixed_point.decode(name, added, 1).items()}
        details = {site: a.body["details"] for site, a in answers.items() if a.body["details"]}
        return total, {site: Details.model_validate(each) for site, each in details.items()}

    def _ask(self, packets: Mapping[str, Packet]) -> dict[str, Packet]:
        dialogues = {site: _dialogue(packet) for site, packet in packets.items()}
        responses = send_and_receive(self.transport, dialogues, len(packets), self.timeout)
        if len(responses.answers) < len(packets):
            raise UnskewError(
                f"A regression needs every site. {' '.join(responses.excuses())} Put that right, "
                "and repeat this command."
            )
        return dict(sorted(responses.answers.items()))


def _dialogue(packet: Packet) -> Dialogue[Packet]:
    return (yield packet)
