"""What a round over Flower costs beyond the training itself, against an empty exchange.

    python benchmarks/deployment.py SOURCE [--rounds 6] [--image-size 32]

SOURCE has a client per site, such as the four domains of PACS. A real SuperLink, nginx and a
SuperNode per site run on loopback. A round's overhead is its time at the coordinator less the
slowest site's own work. Empty messages then go the same way, to the same processes.

It exits with status 1 if the median overhead is over twice the median empty exchange, or if a site
got more than one message in a round.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch

from unskew.deploy.coordinator.coordinator import Coordinator
from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.flower.superlink import open_transport
from unskew.deploy.local import rehearsing
from unskew.deploy.site.consent import Consent
from unskew.deploy.study.settings import read_study
from unskew.runs.folder import RunFolder

TIMEOUT = 600
MOST_RATIO = 2


def empty_exchange(transport, sites):
    began = time.monotonic()
    waiting = {transport.send(site, b"", TIMEOUT) for site in sites}
    while waiting:
        transport.online()
        answers = transport.receive()
        if None in answers.values():
            sys.exit("An empty message was lost.")
        waiting -= answers.keys()
    return time.monotonic() - began


def measure(source, out, settings):
    """The run's history, each site's ledger, and the seconds of each empty exchange."""
    empty, links = [], []
    with rehearsing(source, out, settings, Consent(extractor=True, statistics=True)) as rehearsal:
        deployment = rehearsal.deployment
        sites, study = list(deployment.sites), read_study(deployment.settings, rehearsal.own)

        @contextmanager
        def connect():
            with open_transport(
                deployment, sites, deployment.address, [rehearsal.check]
            ) as transport:
                links.append(transport)
                yield transport

        def after_the_last_round(record):
            if record["round"] == settings["rounds"]:
                empty.extend(empty_exchange(links[0], sites) for _ in range(settings["rounds"]))

        folder, patience = RunFolder(out), Quorum(len(sites), TIMEOUT)
        coordinator = Coordinator(study, sites, folder, patience, rehearsal.classes)
        coordinator.run(connect, callback=after_the_last_round)
    ledgers = {site: deployment.kit(site).audit_log.read_text().splitlines() for site in sites}
    return folder.read_history(), ledgers, empty


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--rounds", type=int, default=6, choices=range(2, 101), metavar="N")
    parser.add_argument("--image-size", type=int, default=32)
    arguments = parser.parse_args()
    settings = {"rounds": arguments.rounds, "image_size": arguments.image_size, "device": "cpu"}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        history, ledgers, empty = measure(arguments.source, Path(folder), settings)

    work, messages = defaultdict(list), Counter()
    for site, lines in ledgers.items():
        for entry in map(json.loads, lines):
            if entry["body"].get("task") in ("train", "validate"):
                work[entry["body"]["round"]].append(entry["seconds"])
                messages[site, entry["body"]["round"]] += 1

    print("round  seconds  slowest site  overhead     MB")
    overheads = []
    for record in history[1:]:  # the first also holds the joining
        slowest = max(work[record["round"]])
        overheads.append(record["seconds"] - slowest)
        megabytes = (record["bytes_down"] + record["bytes_up"]) / 1e6
        cells = f"{record['seconds']:8.2f} {slowest:13.2f} {overheads[-1]:9.2f} {megabytes:6.1f}"
        print(f"{record['round']:5} {cells}")
    ratio, most = median(overheads) / median(empty), max(messages.values())
    print(f"\nEmpty exchanges with {len(ledgers)} sites:", *(f"{each:.2f}" for each in empty))
    print(f"Median overhead {median(overheads):.2f} s, median empty exchange {median(empty):.2f} s")
    print(f"Ratio {ratio:.2f}; most messages to a site in a round: {most}")
    sys.exit(ratio > MOST_RATIO or most > 1)


if __name__ == "__main__":
    main()
