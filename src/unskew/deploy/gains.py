"""`assess` at real sites. Each scores itself against the others' sums, which it has from a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unskew.data import Source, load_federation
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.audit import AuditLog
from unskew.deploy.site.site import OTHERS
from unskew.deploy.study.public_keys import COORDINATOR
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.progress import log
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.runs.storage import read_tensors
from unskew.text import some
from unskew.workflows.assess import Assessment, SiteAssessment, judge, store
from unskew.workflows.assess_splits import predict_splits
from unskew.workflows.lifecycle import restore_initial_model
from unskew.workflows.preparation import load_data

SUFFIX = ".assessment"
SPLITS = 5
_SITE = TypeAdapter(SiteAssessment)


def assess_site(
    run: RunFolder, source: Source, out: Path, mailbox: Mailbox | None, audit_log: AuditLog
) -> Assessment:
    manifest, run_config = _finished(run)
    (name,), settings = manifest["clients"], run_config.settings
    if not (others := run.client(name) / OTHERS).exists():
        raise InputError(f"{run.path} holds no sums of other sites. It takes a run of dfl-linear.")
    spec = replace(InputSpec.in_manifest(manifest), scales=())
    data = load_data(source, settings, client=name, like=spec)
    data = load_federation(data, settings, classes=manifest["classes"])
    model = restore_initial_model(run, run_config)
    if model.embedder is not None:
        data = embed(data, model.embedder, Hardware.for_trunk(settings))
    predicted = predict_splits(model, data, SPLITS, read_tensors(others))
    found = judge(predicted, data, settings.metric)
    if mailbox and not settings.epsilon:
        shown = judge(predicted, data, settings.metric, FEWEST_PATIENTS)[name]
        packet, run_id = Packet("assessment", dict(shown)), manifest["data"]["deployment"]["run"]
        audit_log.record(packet, packet.encode())
        path = replace(mailbox, suffix=SUFFIX).post(COORDINATOR, run_id, 0, packet.encode())
        log.info("To share the scores and counts of all but the rare classes, send %s.", path)
    return store(Assessment(out, settings.metric, SPLITS, found), data.classes, settings)


def gather(run: RunFolder, out: Path, mailbox: Mailbox) -> Assessment:
    manifest, run_config = _finished(run)
    found = {}
    for message in replace(mailbox, suffix=SUFFIX).new_messages():
        if message.envelope.run != manifest["data"]["deployment"]["run"]:
            mailbox.refuse(message.path, "it belongs to another run")
            continue
        try:
            found[message.envelope.sender] = _SITE.validate_python(message.content.body)
        except ValidationError:
            mailbox.refuse(message.path, "it holds no assessment")
    if not found:
        raise InputError(f"{mailbox.folder} holds no site's file from-NAME{SUFFIX} of this run.")
    if lacking := sorted(set(manifest["clients"]) - found.keys()):
        log.info("There is no assessment from %s yet.", some(lacking))
    settings = run_config.settings
    assessment = Assessment(out, settings.metric, SPLITS, dict(sorted(found.items())))
    return store(assessment, manifest["classes"], settings)


def _finished(run: RunFolder) -> tuple[dict[str, Any], RunConfig]:
    if not run.finished or "deployment" not in run.read_manifest()["data"]:
        raise InputError(f"{run.path} holds no finished run of real sites. Finish one first.")
    return run.read_manifest(), RunConfig.from_folder(run)
