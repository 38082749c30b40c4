"""Exchange by files."""

import json
import shutil
from itertools import count

import pytest
from deploy.consortium import Killed, assert_equal
from deploy.post import Study, quiet
from hypothesis import given, settings
from hypothesis import strategies as st
from patients import table
from toy import vectors

import unskew
from unskew import deploy
from unskew.deploy import launch
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.study.folders import Deployment, Kit
from unskew.runs import storage as files

pytestmark = quiet
LINEAR = {"preset": "quick"}
UNMASKED = LINEAR | {"secure_sum": False}
TRAINED = {"method": "fedavg", "rounds": 2, "width": 0.05}


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})


@pytest.mark.parametrize("method", ["dfl", "scaffold"])
def test_a_trained_method_equals_the_simulator(tmp_path, method):
    study = Study(tmp_path, **TRAINED | {"method": method, "rounds": 3}).run()
    assert_equal(study.weights(), study.simulated(secure_sum="auto"))
    assert_equal(study.weights(), study.simulated(), 1e-6)
    assert not list(study.folder.glob("records/*/*/answers"))


def test_a_site_has_its_model_after_sending_one_file_and_receiving_one(tmp_path, caplog):
    study = Study(tmp_path, **UNMASKED)
    with caplog.at_level("INFO", "unskew"):
        assert "to-a.unskew" in study.site("a").remaining
    assert "each class's count and sum of features" in caplog.text
    study.carry_up("a")
    assert "Waiting for b, c." in study.coordinator().remaining
    assert not study.trip()
    study.carry_down("a")
    (run,) = study.site("a").runs
    assert study.trip()
    assert_equal(study.weights(), study.simulated())
    at_home = unskew.load(study.folder / "run").results["clients"]["a"]
    assert at_home["balanced_accuracy"] == run.results["clients"]["a"]["balanced_accuracy"]
    assert unskew.report(run.path).path.exists()


@pytest.mark.parametrize("declared", [True, False])
def test_a_site_may_lack_a_class(tmp_path, declared):
    data = vectors((60, 70, 80))
    data["b"] = tuple(each[data["b"][1] < 2] for each in data["b"])
    study = Study(tmp_path, data, list("012") * declared, **UNMASKED)
    if not declared:
        with pytest.raises(unskew.InputError, match="site 'b' lacks 2"):
            study.trip()
        study.coordinator(classes=list("012"))
    study.run()
    assert study.commands["b"] == 3 - declared
    assert_equal(study.weights(), study.simulated())


def test_a_table_takes_one_more_trip(tmp_path):
    table().to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv", **LINEAR).run()
    assert study.commands == {"a": 3, "b": 3, "c": 3}
    assert_equal(study.weights(), study.simulated())


def test_a_file_shows_nothing_but_its_envelope(tmp_path):
    study = Study(tmp_path, **LINEAR)
    study.site("a")
    _, envelope, _, sealed = (tmp_path / "a/mailbox/from-a.unskew").read_bytes().split(b"\n", 3)
    assert [*json.loads(envelope)] == ["study", "run", "sender", "recipient", "serial", "size"]
    assert b"moments" not in sealed and b"classes" not in sealed


def test_a_bad_file_is_refused_by_name_and_nothing_is_lost(tmp_path):
    study, other = Study(tmp_path, **LINEAR), Study(tmp_path / "other", **LINEAR)
    for name in "abc":
        study.site(name)
    study.carry_up("b"), study.carry_up("c"), other.site("a")
    study.coordinator()
    good = (tmp_path / "a/mailbox/from-a.unskew").read_bytes()
    path = study.folder / "mailbox/from-a (1).unskew"
    for content, reason in {
        good[:-1]: "it is cut short",
        good[:30]: "it is cut short",
        b"": "it is no message",
        good + b"\n": "it is too long",
        good[:-1] + bytes([good[-1] ^ 1]): "it was altered",
        good.replace(b'"sender":"a"', b'"sender":"b"'): "it was altered",
        good.replace(b'"sender":"a"', b'"sender":"z"'): "'z' is no member",
        (other.root / "a/mailbox/from-a.unskew").read_bytes(): "it belongs to another study",
        None: "it is larger than 1 GiB",
    }.items():
        with path.open("wb") as file:
            file.truncate(2**31) if content is None else file.write(content)
        refusal = rf"from-a \(1\)\.unskew is refused: {reason}"
        with pytest.warns(match=refusal), pytest.raises(unskew.InputError, match=refusal):
            study.coordinator()
    path.write_bytes(good)
    assert_equal(study.run().weights(), study.simulated())


def test_a_replay_is_refused_on_both_sides(tmp_path):
    study = Study(tmp_path, **TRAINED)
    study.trip()
    old = {path: path.read_bytes() for path in study.folder.glob("mailbox/*-a.unskew")}
    study.trip(), study.trip()
    for path, content in old.items():
        path.write_bytes(content)
    study.carry_down("a")
    for command in (study.coordinator, lambda: study.site("a")):
        with pytest.warns(), pytest.raises(unskew.InputError, match=r"a\.unskew .* a replay"):
            command()
    assert_equal(study.run().weights(), study.simulated())


def test_a_second_run_takes_no_file_of_the_first(tmp_path):
    study = Study(tmp_path, **LINEAR).run()
    first = study.weights()
    with pytest.warns(match="from-.*belongs to another run"):
        assert "Waiting for a, b, c" in study.coordinator(overwrite=True).remaining
    study.carry_down("a")
    with pytest.warns(match="to-a.*belongs to another run"):
        study.site("a")
    assert_equal(study.run(overwrite=True).weights(), first)
    assert len(list(study.folder.glob("records/*/begun"))) == 2


@pytest.mark.parametrize("options", [LINEAR, TRAINED | {"rounds": 1}], ids=["linear", "trained"])
def test_a_command_may_be_killed_at_any_write(tmp_path, monkeypatch, options):
    """Each command dies at its first write, then at its second, and so on until it gets through."""
    study, replace, left = Study(tmp_path, secure_sum=True, **options), files.Path.replace, [0]

    def dying(path, target):
        left[0] -= 1
        if left[0] == 0:
            raise Killed
        return replace(path, target)

    def stubbornly(command):
        def repeated(*names, **options):
            for writes in count(1) if names in [(), ("a",)] else [0]:
                left[0] = writes
                try:
                    return command(*names, **options)
                except Killed:
                    pass
                finally:
                    left[0] = 0
            return None

        return repeated

    monkeypatch.setattr(files.Path, "replace", dying)
    study.site, study.coordinator = stubbornly(study.site), stubbornly(study.coordinator)
    assert_equal(study.run().weights(), study.simulated())


def test_a_rotated_key_shuts_the_old_one_out(tmp_path):
    study = Study(tmp_path, **LINEAR)
    study.site("a"), study.carry_up("a")
    kit = deploy.rotate(study.folder, "a", public_key=deploy.keygen(tmp_path / "new.key"))
    with pytest.warns(match="from-a.unskew is refused: .* another key"):
        study.coordinator()
    assert deploy.fingerprint(study.kits["a"]) != deploy.fingerprint(study.folder)
    shutil.copytree(kit, study.kits["a"], dirs_exist_ok=True)
    with pytest.raises(unskew.InputError, match="does not list this key"):
        study.site("a")
    (tmp_path / "new.key").replace(study.kits["a"] / "site.key")
    study.share_keys()
    assert_equal(study.run().weights(), study.simulated())


def test_a_revoked_site_is_not_waited_for(tmp_path):
    study = Study(tmp_path, **LINEAR)
    study.names.remove("c")
    study.trip()
    deploy.revoke(study.folder, "c")
    with pytest.warns(), pytest.raises(unskew.InputError, match="latest keys"):
        study.run()
    study.share_keys()
    study.run()
    assert unskew.load(study.folder / "run").clients == ("a", "b")


def test_sites_assess_themselves_and_the_coordinator_gathers_the_verdicts(tmp_path):
    study = Study(tmp_path, vectors((60, 900, 900), features=300), **LINEAR).run()
    own = deploy.assess(study.kits["a"], study.source).clients["a"]
    simulated = unskew.assess(study.source, out=tmp_path / "all", diagnostics=False).clients["a"]
    assert own["verdict"] == simulated["verdict"] == "helps"
    assert own["joined"] == pytest.approx(simulated["joined"], abs=0.1)
    study.carry_up("a")
    assert deploy.assess(study.folder).clients == {"a": own}


def test_a_comparison_has_the_simulators_scores(tmp_path):
    study = Study(tmp_path, methods=["local-linear", "dfl-linear"], seeds=2, **LINEAR).run()
    found = json.loads((study.folder / "run/comparison.json").read_text())["methods"]
    methods, options = (
        ["local-linear", "dfl-linear"],
        {"seeds": 2, "diagnostics": False, "workers": 1},
    )
    simulated = unskew.compare(
        study.source, out=tmp_path / "all", methods=methods, **options | LINEAR
    )
    for method in methods:
        expected = simulated.summary["methods"][method]["own"]["mean"]
        assert found[method]["own"]["mean"] == pytest.approx(expected)
    assert "dfl-linear" in (study.folder / "run/report.html").read_text()


@pytest.fixture(scope="module")
def posted(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("fuzz"), **LINEAR)
    sender = launch.site_mailbox(Kit(study.kits["a"]), None, study.root)
    return study, sender.post(
        "", "0" * 32, 7, Packet("letter", {"says": "hello"}).encode()
    ).read_bytes()


@pytest.mark.filterwarnings("ignore:.*is refused")
@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 9), st.binary(max_size=9)), max_size=3)
)
def test_no_edit_of_a_file_gets_through_or_crashes_its_parser(posted, edits):
    study, content = posted
    for place, cut, inserted in edits:
        content = content[:place] + inserted + content[place + cut :]
    (study.root / "from-a.unskew").write_bytes(content)
    mailbox = launch.coordinator_mailbox(Deployment(study.folder), study.root)
    found = [(each.envelope.serial, each.content.body) for each in mailbox.new_messages()]
    assert found in ([], [(7, {"says": "hello"})])
    assert found or mailbox.refusals or b'"recipient":""' not in content
    assert found or content != posted[1]
