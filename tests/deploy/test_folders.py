import os
import signal
import subprocess
import sys
import tomllib

import psutil
import pytest
from deploy.consortium import assert_gone
from typer.testing import CliRunner

from unskew.cli import app
from unskew.deploy.study.address import Address
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.keys import public_text, read_site_key
from unskew.errors import InputError


def deploy(*arguments):
    return CliRunner().invoke(app, ["deploy", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def deployment(tmp_path):
    deploy("init", tmp_path / "study", "--site=a", '--site=../St "Mary"; $x', "--rounds=4")
    return Deployment(tmp_path / "study")


def test_each_kit_holds_its_own_key_and_no_other_secret(deployment):
    assert list(deployment.sites) == ['../St "Mary"; $x', "a"]
    for name, public in deployment.sites.items():
        kit = deployment.kit(name)
        assert kit.name == name and kit.path.parent == deployment.path / "kits"
        assert public_text(read_site_key(kit.key).public_key()) == public
        assert [file for file in kit.path.iterdir() if "PRIVATE" in file.read_text()] == [kit.key]
        assert tomllib.loads(kit.settings.read_text())["rounds"] == 4
    assert [key.stat().st_mode & 0o777 for key in deployment.path.rglob("*.key")] == [0o600] * 4
    assert deployment.address.is_loopback


def test_sites_come_and_go_and_change_only_the_list_of_keys_in_another_kit(deployment, tmp_path):
    before = {file: file.read_bytes() for file in deployment.kit("a").path.iterdir()}
    deploy("keygen", tmp_path / "own.key")
    deploy("add", deployment.path, "late", "--public-key", tmp_path / "own.key.pub")
    deploy("revoke", deployment.path, '../St "Mary"; $x')
    assert list(deployment.sites) == ["a", "late"]
    assert deployment.sites["late"] == public_text(read_site_key(tmp_path / "own.key").public_key())
    assert not deployment.kit("late").key.exists()
    assert [file.name for file in before if file.read_bytes() != before[file]] == ["keys.toml"]

    for arguments, message in [
        (["keygen", tmp_path / "own.key"], "already exists"),
        (["add", deployment.path, "A"], "already"),
        (["add", deployment.path, "x\n"], "cannot name a site"),
        (["add", deployment.path, "x", "--public-key", tmp_path / "own.key"], "public key"),
        (["add", deployment.path, "x", "--public-key", tmp_path / "own.key.pub"], "its own"),
        (["revoke", deployment.path, "lat"], "Did you mean 'late'"),
        (["revoke", tmp_path, "a"], "not a coordinator's folder"),
        (["init", deployment.path], "already exists"),
    ]:
        with pytest.raises(InputError, match=message):
            deploy(*arguments)


def test_a_kit_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "site.toml").write_text('format = 2\nname = "a"')
    with pytest.raises(InputError, match="Upgrade"):
        _ = Kit(tmp_path).name


@pytest.mark.parametrize("text", ["host:0", "host:99999", "a; return 200", "https://a:1", "[:]:1"])
def test_an_address_cannot_carry_settings(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)


def test_addresses_keep_their_form():
    assert [str(Address.parse(t, 1)) for t in ("[::1]:2", "a.org")] == ["[::1]:2", "a.org:1"]


SUPERVISOR = """
import pathlib, sys, time
from unskew.deploy.processes import supervised
log = pathlib.Path(sys.argv[1])
with supervised("sleeper", ["sh", "-c", "sleep 600 & echo up; wait"], log):
    while not log.read_text():
        time.sleep(0.01)
    print(flush=True)
    time.sleep(600)
"""


def test_nothing_outlives_a_killed_supervisor(tmp_path):
    command = [sys.executable, "-c", SUPERVISOR, tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as supervisor:
        supervisor.stdout.readline()
        descendants = psutil.Process(supervisor.pid).children(recursive=True)
        os.killpg(supervisor.pid, signal.SIGKILL)
    assert len(descendants) == 3
    assert_gone(descendants)
