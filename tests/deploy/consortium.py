"""A coordinator and its sites in one process, joined by a link that carries real packets."""

import itertools
import json
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file
from toy import vectors

import unskew
from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.audit import AuditLog
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.site import Site
from unskew.deploy.study.settings import draft, read_study
from unskew.runs.folder import RunFolder

SETTINGS = {"rounds": 2, "width": 0.05, "diagnostics": False}
OPEN = Consent(extractor=True, statistics=True, min_count=1)


class Killed(BaseException):
    pass


class Consortium:
    """Its own link. `meddle(site, question, answer)` returns the answer that arrives, or None."""

    def __init__(self, root, data=None, consent=OPEN, **settings):
        self.root, self.data, self.consent = root, data or vectors((60, 70, 80)), consent
        self.out = root / "coordinator"
        self.study = self.read(SETTINGS | settings)
        self.sites = {name: self.start(name) for name in self.data}
        self.offline, self.revoked = set(), set()
        self.meddle = lambda site, question, answer: answer
        self.asked, self.answered = [], []
        self._queue, self._tickets = [], map(str, itertools.count())

    def read(self, settings):
        self.root.mkdir(exist_ok=True)
        (self.root / "settings.toml").write_text(draft(settings))
        own = {key: settings[key] for key in ("method", "backbone") if key in settings}
        return read_study(self.root / "settings.toml", own | {"device": "cpu"})

    def start(self, name, study=None, data=None, consent=None, overwrite=False):
        own = data or self.data[name]
        source = own if isinstance(own, Path) else {name: own}
        out, audit_log = self.root / name, AuditLog(self.root / f"{name}.jsonl")
        site = Site(name, study or self.study, source, consent or self.consent, out, audit_log)
        with site.folder.locked():
            site.claim_folder(overwrite)
        return site

    def run(self, quorum=None, timeout=60, classes=(), overwrite=False):
        names = sorted(self.members())
        needed = Quorum(quorum or len(names), timeout)
        coordinator = Coordinator(self.study, names, RunFolder(self.out), needed, classes)
        coordinator.run(lambda: nullcontext(self), overwrite)
        return unskew.load(self.out).results

    def members(self):
        return set(self.sites) - self.revoked

    def online(self):
        return self.members() - self.offline

    def send(self, site, content, seconds):
        self._queue.append((next(self._tickets), site, content))
        return self._queue[-1][0]

    def receive(self):
        """In the reverse of the order of asking."""
        queue, self._queue, answers = self._queue, [], {}
        for ticket, site, content in reversed(queue):
            question = Packet.decode(content)
            answer = Packet.decode(self.sites[site].answer(content))
            self.asked.append((site, question))
            self.answered.append((site, answer))
            arrived = self.meddle(site, question, answer)
            answers[ticket] = arrived.encode() if isinstance(arrived, Packet) else arrived
        return answers

    def weights(self):
        return weights(self.out, [self.root / name for name in self.sites])

    def names_sent(self, site):
        return {
            name for sender, answer in self.answered if sender == site for name in answer.tensors
        }

    def incidents(self):
        lines = (self.out / "incidents.jsonl").read_text().splitlines()
        return [json.loads(line)["event"] for line in lines]


def weights(coordinator, sites):
    """The shared model and every site's own, named as in a simulated run."""
    found = {"shared": load_file(coordinator / "shared.safetensors")}
    for site in sites:
        for file in site.glob("clients/*/model.safetensors"):
            found[file.parent.name] = load_file(file)
    return found


def assert_equal(first, second, tolerance=0):
    assert len(first) > 1
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def is_work(question, task, round=None):
    return question.body.get("task") == task and round in (None, question.body["round"])


def edited(packet, tensors=None, **body):
    return replace(packet, body=packet.body | body, tensors=packet.tensors | (tensors or {}))


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def assert_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)), 60)
