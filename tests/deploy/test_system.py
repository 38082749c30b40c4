"""A real SuperLink, nginx and three SuperNodes, on loopback.

Flower is imported inside the tests, so that the quick suite does not pay for it.
"""

import json
import re
import select
import shlex
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
import tomli_w
from biostatistics import cohorts
from deploy.consortium import assert_equal, assert_gone, wait_until, weights
from patients import predicted
from PIL import Image
from scans import ball, lesions, save_nifti
from toy import assert_same, images, save_npz, vectors

import unskew
from unskew.deploy.study.address import Address
from unskew.deploy.study.folders import Deployment
from unskew.deploy.study.keys import make_certificates, make_site_key, read_site_key
from unskew.deploy.study.settings import draft

pytestmark = pytest.mark.system

GUIDE = Path(__file__).parents[2] / "docs" / "deployment.md"
SIMULATOR = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}
PATIENCE = 900


class Command(subprocess.Popen):
    def __init__(self, arguments, log):
        self.log = log
        with log.open("w") as file:
            command = [sys.executable, "-m", "unskew", *map(str, arguments)]
            super().__init__(command, stdout=file, stderr=file)

    @property
    def output(self):
        return self.log.read_text()

    def ends_with(self, status):
        assert self.wait(PATIENCE) == status, self.output

    def runs_until(self, condition):
        wait_until(lambda: condition() or self.poll() is not None, PATIENCE)
        assert condition(), self.output

    def says(self, text):
        self.runs_until(lambda: text in self.output)

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


@pytest.fixture
def start(tmp_path, monkeypatch):
    # Every path holds characters that a shell, nginx or Flower could read as something else.
    folder = tmp_path / 'it\'s "$here"; {a} #b'
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    commands, numbers = [], count()

    def start(*arguments):
        commands.append(Command(arguments, tmp_path / f"{next(numbers)}.log"))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
        command.wait()


def has_trained(kit, round):
    lines = kit.audit_log.read_text().split("\n")[:-1] if kit.audit_log.exists() else []
    bodies = [json.loads(line)["body"] for line in lines]
    return any((body.get("task"), body.get("round")) == ("train", round) for body in bodies)


def test_a_regression_converges_to_the_pooled_fit(start):
    rows, formula = cohorts.patients(), "Surv(time, died) ~ age * sex + stage"
    rows.to_csv("rows.csv", index=False)
    kits = unskew.deploy.init("study", sites=[*"abc"], address=str(Address.free()), formula=formula)
    given = ("--data", "rows.csv", "--share", "statistics")
    commands = [start("deploy", "coordinator", "study")]
    commands += [start("deploy", "site", kit, *given, "--ledger", n) for n, kit in kits.items()]
    for command in commands:
        command.ends_with(0)
    pooled = unskew.regress(rows, formula=formula, out="pooled").coefficients
    for folder in (Path("study"), kits["a"]):
        found = pd.read_csv(folder / "run/coefficients.csv", index_col="term")
        for column in ("estimate", "std_error"):
            assert found[column].tolist() == pytest.approx(pooled[column].tolist(), abs=1e-6)


def test_the_guide(start):
    """Its rehearsal also shows that fedavg equals the simulator."""
    for site, (x, y) in zip(["leeds", "osaka", "porto"], images((60,) * 3).values(), strict=True):
        for index, pixels in enumerate(x):
            file = Path("data", site, f"class-{y[index]}", f"{index}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    shutil.copytree("data/leeds/class-0", "new-scans")

    text = GUIDE.read_text().partition("## A study on Flower")[2]
    small = {
        "fl.example.org:9443": str(Address.free()),
        "0.0.0.0": "127.0.0.1",
        "--rounds 30": "--rounds 2 --image-size 8",
    }
    for written, used in small.items():
        text = text.replace(written, used)
    outputs = ""
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        commands = []
        for line in block.splitlines():
            commands.append(start(*shlex.split(line)[1:]))
            if "deploy coordinator" not in block:  # else they are on different machines
                commands[-1].ends_with(0)
        for command in commands:
            command.ends_with(0)
            outputs += command.output

    assert "not sent without --share extractor" in outputs
    assert "path,label,confidence" in outputs
    assert unskew.load("study/run").clients == ("leeds", "osaka", "porto")
    assert Path("study/run/report.html").exists()
    stored = [file for file in Path("study/run").rglob("*") if file.is_file()]
    assert not any(b"data/leeds" in file.read_bytes() for file in stored)
    for site, opted_in in {"leeds": False, "porto": True}.items():
        assert ("specific." in Path(f"study/kits/{site}/sent.jsonl").read_text()) == opted_in

    settings = {"method": "fedavg", "rounds": 2, "image_size": 8, "diagnostics": False}
    simulated = unskew.train("data", out="simulated", **SIMULATOR | settings).path
    rehearsed = weights(Path("rehearsal"), Path("rehearsal/rehearsal/kits").glob("*/run"))
    assert_equal(rehearsed, weights(simulated, [simulated]))


def test_dfl_equals_the_simulator_though_a_site_and_the_coordinator_are_killed(start):
    # Wide enough for a message to be cut into pieces.
    settings = {"rounds": 3, "restyle": True, "width": 2, "diagnostics": False}
    data = save_npz(Path("data"), vectors((60, 70, 80), features=1500))
    study = Deployment.create(Path("study"), Address.free(), draft(settings), ["a", "b", "c"])

    def start_site(name):
        kit = study.kit(name).path
        consent = ["--share-extractor", "--share-statistics", "--min-count", 1]
        return start("deploy", "site", kit, "--data", data, *consent)

    sites = {"c": start_site("c")}
    sites["c"].says("Waiting for the coordinator")
    coordinator = start("deploy", "coordinator", study.path)
    sites["c"].says("Connected")
    sites |= {name: start_site(name) for name in "ba"}

    # As if its machine lost power, after it saved the round and before it replied.
    coordinator.runs_until(lambda: has_trained(study.kit("b"), 2))
    for process in [sites["b"], *sites["b"].descendants()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    sites["b"] = start_site("b")

    coordinator.runs_until(lambda: has_trained(study.kit("a"), 3))
    servers = coordinator.descendants()
    assert "nginx" in {process.name() for process in servers}
    coordinator.kill()
    assert_gone(servers)
    for command in [start("deploy", "coordinator", study.path), *sites.values()]:
        command.ends_with(0)

    simulated = unskew.train(data, out="simulated", **SIMULATOR | settings).path
    deployed = weights(study.run, [study.kit(name).run for name in sites])
    assert_same(deployed, weights(simulated, [simulated]), 1e-6)  # the masked sums are rounded


def test_the_guide_to_files(start):
    """Each clinic's folder has only its own images, and the files are carried between them."""
    names = ["leeds", "osaka", "porto"]
    for site, (x, y) in zip(names, images((45,) * 3, 32).values(), strict=True):
        for index, pixels in enumerate(x):
            file = Path(site, "scans", ["benign", "malignant"][y[index] % 2], f"{index}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    text = GUIDE.read_text().partition("## A study by files")[2]
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[:3]).replace("\\\n", "")
    init, review, site, coordinator = (shlex.split(line)[1:] for line in blocks.splitlines())

    def at(name, command):
        return ({"kit": f"{name}/kit", "scans": f"{name}/scans"}.get(a, a) for a in command)

    start(*init, "--image-size", 32).ends_with(0)
    for name in names:
        shutil.move(f"study/kits/{name}", f"{name}/kit")
    start(*at("leeds", review)).ends_with(0)
    for _ in range(3):
        for name in names:
            start(*at(name, site)).ends_with(0)
            shutil.copytree(f"{name}/kit/mailbox", "study/mailbox", dirs_exist_ok=True)
        start(*coordinator).ends_with(0)
        for name in names:
            shutil.copy(f"study/mailbox/to-{name}.unskew", f"{name}/kit/mailbox")
    assert unskew.load("study/run").clients == tuple(names)
    assert all(unskew.load(f"{name}/kit/run").model(name) for name in names)


@pytest.mark.parametrize("transport", ["flower", "files"])
def test_a_secure_sum_equals_the_simulator(start, transport):
    data = save_npz(Path("data"), vectors((60, 70, 80)))
    flags = ["--preset", "quick", "--secure-sum", "--transport", transport, "--min-count", 1]
    start("deploy", "local", data, "--out", "real", *flags).ends_with(0)
    run = unskew.train(data, out="simulated", preset="quick", secure_sum=True, **SIMULATOR).path
    real = weights(Path("real"), Path("real/rehearsal/kits").glob("*/run"))
    assert_equal(real, weights(run, [run]))


def test_volumes_are_segmented_as_in_the_simulator(start, segmenting):
    rng = np.random.default_rng(0)
    for number in range(18):
        for folder, values in zip(("images", "masks"), ball(rng), strict=True):
            save_nifti(values, Path("data", "abc"[number % 3], folder, f"x{number}.nii.gz"))
    settings = segmenting | SIMULATOR | {"local_steps": 2, "secure_sum": False}
    real = rehearsed(start, "data", settings)
    run = unskew.train("data", out="simulated", **settings).path
    assert_equal(real, weights(run, [run]))


def test_groups_with_columns_score_as_in_the_simulator(start, trunk):
    lesions(Path("images").absolute(), 240, 2).to_csv("rows.csv", index=False)
    settings = trunk | SIMULATOR | {"preset": "quick", "per": "group"}
    rehearsed(start, "rows.csv", settings)
    runs = unskew.train("rows.csv", out="simulated", **settings), Path("real/rehearsal/kits/a/run")
    simulated, real = (predicted(run, "rows.csv")["p_ill"] for run in runs)
    assert unskew.load(runs[1])._stored.uses_columns("a")
    assert (real - simulated).abs().mean() < 0.03


def rehearsed(start, data, settings):
    Path("settings.toml").write_text(tomli_w.dumps(settings))
    flags = ["--config", "settings.toml", "--transport", "flower", "--min-count", 1]
    start("deploy", "local", data, "--out", "real", *flags).ends_with(0)
    return weights(Path("real"), Path("real/rehearsal/kits").glob("*/run"))


def test_a_comparison_under_an_own_authority_through_an_outbound_proxy(start, monkeypatch):
    address, tunnels = Address("localhost", Address.free().port), []
    make_certificates(address, *map(Path, ["hospital.crt", "own.crt", "own.key"]))
    tls = {"authority": "hospital.crt", "certificate": "own.crt", "certificate_key": "own.key"}
    with pytest.raises(unskew.InputError, match="cannot serve"):
        unskew.deploy.init("wrong", address="fl.example.org", **tls)
    methods = ["local-linear", "dfl-linear"]
    kits = unskew.deploy.init("study", sites=["a"], address=str(address), methods=methods, **tls)
    assert (kits["a"] / "ca.crt").read_bytes() == Path("hospital.crt").read_bytes()

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            tunnels.append(self.request.recv(4096).split()[:2])
            with suppress(OSError), socket.create_connection(("127.0.0.1", address.port)) as far:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.request, self.request: far}
                while content := (ready := select.select([*other], [], [])[0][0]).recv(65536):
                    other[ready].sendall(content)

    coordinator = start("deploy", "coordinator", "study")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for name in ("no_proxy", "NO_PROXY", "https_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_address[1]}")
        data = save_npz(Path("data"), vectors((60,)))
        site = start("deploy", "site", kits["a"], "--data", data, "--share", "moments")
        for command in (coordinator, site):
            command.ends_with(0)
        proxy.shutdown()
    assert {*map(tuple, tunnels)} == {(b"CONNECT", str(address).encode())}
    assert [*json.loads(Path("study/run/comparison.json").read_text())["methods"]] == methods


def test_only_registered_sites_get_in_and_only_as_sites(start):
    data = save_npz(Path("data"), vectors((60, 70, 80)))
    settings = draft({"method": "fedavg", "rounds": 3, "secure_sum": False})
    study = Deployment.create(Path("study"), Address.free(), settings, ["a", "b", "c"])
    coordinator = start("deploy", "coordinator", study.path, "--quorum", 2)
    coordinator.runs_until(study.address.accepts)

    stranger = Path(shutil.copytree(study.kit("a").path, "stranger"))
    make_site_key(Path("unregistered.key"))
    refused = start("deploy", "site", stranger, "--data", data, "--key", "unregistered.key")
    assert_no_operator_api(study.kit("a"))
    listening = {
        connection.laddr.ip
        for process in coordinator.descendants()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    superlink = re.search(r"server (127\S+);", (study.runtime / "nginx.conf").read_text())[1]
    trust = ssl.create_default_context(cafile=study.authority)
    assert httpx.post(f"https://{superlink}/v1/control/list-runs", verify=trust).status_code == 401
    refused.ends_with(1)
    assert "unregistered, revoked or in use" in refused.output

    sites = {name: start("deploy", "site", study.kit(name).path, "--data", data) for name in "abc"}
    coordinator.runs_until(lambda: has_trained(study.kit("c"), 1))
    sites["a"].send_signal(signal.SIGSTOP)  # holds the run open
    study.revoke("c")
    coordinator.says("Site 'c' is revoked")
    sites["a"].send_signal(signal.SIGCONT)
    coordinator.ends_with(1)
    assert "c was revoked, and its part cannot be taken out" in coordinator.output
    for name in "ab":
        sites[name].terminate()
        sites[name].wait()
        shutil.copy(study.path / "keys.toml", study.kit(name).path)
    coordinator = start("deploy", "coordinator", study.path)
    sites["c"].says("The coordinator refuses this key")
    again = [start("deploy", "site", study.kit(name).path, "--data", data) for name in "ab"]
    for command in [coordinator, *again]:
        command.ends_with(0)
    assert unskew.load(study.run).clients == ("a", "b")
    assert not has_trained(study.kit("c"), 3)


SLOW_SITE = """
import pathlib, sys
from unskew.deploy.flower.supernode import serve
from unskew.deploy.study.folders import Kit

def answer(content):
    if content == b"first":
        (kit.path / "started").touch()
        sys.stdin.read()
    return content.upper()

kit = Kit(pathlib.Path(sys.argv[1]))
with kit.occupied():
    serve(kit, kit.key, answer, lambda: False)
"""


def test_a_site_that_overruns_its_time_is_heard_again(tmp_path, request):
    from unskew.deploy.flower.superlink import open_transport

    study = Deployment.create(tmp_path, Address.free(), "", ["a"])
    kit = study.kit("a").path
    site = subprocess.Popen([sys.executable, "-c", SLOW_SITE, kit], stdin=subprocess.PIPE)
    request.addfinalizer(site.kill)

    def ask(content, seconds):
        wait_until(transport.online)
        answers, ticket = {}, transport.send("a", content, seconds)
        wait_until(lambda: answers.update(transport.receive()) or ticket in answers)
        return answers[ticket]

    with open_transport(study, ["a"], study.address) as transport:
        wait_until(lambda: ask(b"warm", 60))
        while not (kit / "started").exists():
            assert ask(b"first", 10) is None
        site.stdin.close()
        # Flower may drop a message beside one that expires. The coordinator then sends it again.
        assert any(ask(b"second", 300) == b"SECOND" for _ in range(3))


class Relay:
    """Carries a site's connections until it is told to drop them."""

    def __init__(self, target):
        self.target, self.server = target, socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self.server.getsockname())
        self.direction, self.room, self.seconds, self.mended = None, 0, 0, 0
        threading.Thread(target=self.accept, daemon=True).start()

    def drop(self, direction, after_bytes, seconds):
        """One connection is dropped, and so is every other for so many seconds."""
        self.direction, self.room, self.seconds = direction, after_bytes, seconds

    def accept(self):
        while self.server.fileno() >= 0:
            with suppress(OSError):
                near = self.server.accept()[0]
                far = socket.create_connection((self.target.host, self.target.port))
                for ends in [(near, far, "up"), (far, near, "down")]:
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, target, direction):
        with suppress(OSError):
            while (block := source.recv(1 << 16)) and time.monotonic() > self.mended:
                self.room -= len(block) if direction == self.direction else 0
                if self.room < 0:
                    self.mended = time.monotonic() + self.seconds
                    self.drop(None, 0, 0)
                    break
                target.sendall(block)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


def test_a_connection_that_drops_at_any_moment_loses_no_message(tmp_path, request):
    from unskew.deploy.flower.superlink import open_transport

    relay = Relay(Address.free())
    request.addfinalizer(relay.server.close)
    study = Deployment.create(tmp_path, relay.address, "", ["a"])
    site = subprocess.Popen([sys.executable, "-c", SLOW_SITE, study.kit("a").path])
    request.addfinalizer(site.kill)

    def ask(content):
        wait_until(transport.online)
        answers, ticket = {}, transport.send("a", content, PATIENCE)

        def is_settled():
            transport.online()
            answers.update(transport.receive())
            return ticket in answers

        wait_until(is_settled, 150)  # Flower itself gives an upload up after 180 s
        assert answers[ticket] is None or answers[ticket] == content.upper()
        return answers[ticket]

    def tries(content):
        return next(attempt for attempt in count(1) if ask(content))

    with open_transport(study, ["a"], relay.target) as transport:
        tries(b"warm")
        # The first bytes announce a message, and the later ones fall in its pieces.
        for direction, after_bytes, seconds in [
            *(("down", 0, 0), ("down", 6_000_000, 0), ("down", 6_000_000, 10)),
            *(("up", 0, 0), ("up", 6_000_000, 0), ("up", 6_000_000, 10)),
        ]:
            relay.drop(direction, after_bytes, seconds)
            assert tries(b"x" * 12_000_000) <= 4
            assert relay.direction is None


def assert_no_operator_api(kit):
    """With Flower's own sites, and all that the kit holds."""
    from flwr.proto import control_pb2, fleet_pb2, runtime_pb2
    from flwr.supercore.control import ControlHttpClient
    from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    key, new_key = read_site_key(kit.key), public_key_to_bytes(generate_key_pairs()[1])
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    for client, call, request in [
        (ControlHttpClient, "StartRun", control_pb2.StartRunRequest()),
        (ControlHttpClient, "RegisterNode", control_pb2.RegisterNodeRequest(public_key=new_key)),
        (FleetHttpClient, "RegisterNode", fleet_pb2.RegisterNodeFleetRequest(public_key=new_key)),
        (RuntimeHttpClient, "AcquireTask", runtime_pb2.AcquireTaskRequest()),
    ]:
        authority = kit.authority.read_bytes()
        with (
            client.from_server_address(str(kit.address), False, authority, [signer]) as connection,
            pytest.raises(httpx.HTTPStatusError) as refusal,
        ):
            getattr(connection, call)(request)
        assert refusal.value.response.status_code == 403
        assert "nginx" in refusal.value.response.text
