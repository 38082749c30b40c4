"""What a site's data steward can see, demand and check."""

import hashlib
import os
import stat
import subprocess
import sys

import pytest
import timm
from deploy.post import SHARE, Study, quiet
from patients import solve, table
from toy import images

import unskew
from unskew import deploy
from unskew.data import cache_folder

pytestmark = [quiet, pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")]


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.deploy.launch.leave_report", lambda _: None)
    frame = table().assign(split="train", surname="Quimby").replace("mild", "<i>mild</i>")
    frame.loc[:1, "pain"] = "after the crash"
    frame.to_csv(tmp_path / "table.csv", index=False)
    return Study(tmp_path, tmp_path / "table.csv", validation_share=0)


def review(study, **options):
    given = {"share": SHARE, "ledger": study.root / "ledger-a"} | options
    return deploy.review(study.kits["a"], study.source, **given)


def policy(study, text):
    (study.root / "policy.toml").write_text(text)
    return {"policy": study.root / "policy.toml"}


def test_the_page_shows_what_would_leave_and_nothing_is_sent(study):
    found, own = review(study), table().query("client == 'a'")
    page, ill = found.path.read_text(), own[own.label == "ill"]
    assert found.study in page and "The other sites are b, c." in page
    assert f"age</td><td>average {ill.age.mean():.4g}, " in page
    assert f'<td>ill</td><td class="count">{len(ill)}<' in page
    assert "Nothing leaves of the columns surname." in page
    assert "&lt;i&gt;mild" in page and "crash" not in page and "uimby" not in page
    assert found.obstacles == found.faults == []
    assert not [*study.kits["a"].glob("mailbox/*"), *study.kits["a"].glob("sent*")]
    assert "--share moments --share statistics" in review(study, share=[]).obstacles[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "fedavg", "secure_sum": False}, "the coordinator has turned that off"),
        ({"epsilon": 2, "trusted_sites": 2, "classes": list("012")}, "as long as 2 sites"),
        ({"methods": ["local-linear", "dfl-linear"]}, "local-linear and dfl-linear"),
    ],
)
def test_the_page_states_the_protections(tmp_path, settings, words):
    assert words in review(Study(tmp_path, **settings)).path.read_text()
    assert not (tmp_path / "ledger-a/ledger.json").exists()


def test_a_policy_approves_one_study_and_no_change_of_it(study):
    with pytest.raises(unskew.InputError, match="has not approved"):
        study.site("a", **policy(study, "approved = []"))
    rules = policy(study, f'approved = ["{review(study).study}"]')
    study.site("a", **rules)
    settings = study.kits["a"] / "settings.toml"
    settings.write_text((before := settings.read_text()).replace('"auto"', "false"))
    with pytest.raises(unskew.InputError, match="has not approved"):
        study.site("a", **rules)
    settings.write_text(before)
    deploy.add(study.folder, "d"), study.share_keys()
    with pytest.raises(unskew.InputError, match="has not approved"):
        study.site("a", **rules)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("min_patients = 500", "below --min-count 500"),
        ('site = "a"\nmax_epsilon = 4', "ceiling of 4, and the study has no --epsilon"),
        ('site = "leeds"\nmax_epsilon = 4', "the kit is for 'a'"),
        ("max_epsilon = 4", "add site"),
        ("min_patient = 9", "policy.toml.*min_patient"),
    ],
)
def test_the_usual_policy_applies_whatever_the_flags(study, monkeypatch, text, message):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(study.root))
    (study.root / "unskew").mkdir()
    (study.root / "unskew/policy.toml").write_text(text)
    with pytest.raises(unskew.InputError, match=message):
        study.site("a", min_count=1)
    assert not list(study.kits["a"].glob("mailbox/*"))


def test_each_file_has_one_copy_under_its_hash(study):
    mailed = set()
    for _ in range(3):
        study.trip(), study.site("a")
        mailed.add((study.kits["a"] / "mailbox/from-a.unskew").read_bytes())
    copies = {path.stem: path.read_bytes() for path in study.kits["a"].glob("sent/*")}
    assert copies == {hashlib.sha256(each).hexdigest(): each for each in mailed}
    assert all(name in (study.kits["a"] / "sent.jsonl").read_text() for name in copies)


def test_any_change_of_the_log_or_a_copy_shows(study):
    log = study.run().kits["a"] / "sent.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    assert review(study).faults == []
    edited = [lines[0].replace("severe", "other"), *lines[1:]]
    for changed in (
        edited,
        lines[1:],
        lines[:-1],
        [*lines[:-1], lines[-1].replace("file", "x")],
        [],
    ):
        log.write_text("".join(changed))
        assert "sent.jsonl has" in review(study).faults[0]
    log.write_text("".join(lines))
    next(study.kits["a"].glob("sent/*")).write_bytes(b"other")
    assert "is missing or has been changed" in review(study).faults[0]


def test_private_folders_are_their_owners_alone(study, tmp_path):
    study.kits["a"].chmod(0o755)
    study.run()
    run = solve(table(), tmp_path / "run").path
    solve(table(seed=1), run, overwrite=True)
    folders = [study.folder, study.kits["a"], tmp_path / "ledger-a", run / "clients"]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}


def test_no_library_sends_telemetry():
    pytest.importorskip("mlflow")
    code = (
        "import unskew, huggingface_hub.constants as hub, mlflow.environment_variables as flow;"
        "assert hub.HF_HUB_DISABLE_TELEMETRY and flow.MLFLOW_DISABLE_TELEMETRY.get()"
    )
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", code], env=clean, check=True)


def test_the_card_names_the_encoders_licence(tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: create(name, **k))
    run = unskew.train(images(side=32), out=tmp_path / "run", image_size=32, diagnostics=False)
    unskew.export(run, out=tmp_path / "model.onnx")
    assert "| backbone licence | bsd-3-clause |" in (tmp_path / "model.card.md").read_text()
    assert stat.S_IMODE((cache_folder() / "features").stat().st_mode) == 0o700


def test_a_ceiling_does_not_trust_the_sites_that_the_coordinator_chose(tmp_path):
    study = Study(tmp_path, classes=list("012"), epsilon=2, trusted_sites=2)
    with pytest.raises(unskew.InputError, match="only if other sites can be trusted"):
        study.site("a", **policy(study, ceiling := 'site = "a"\nmax_epsilon = 4'))
    study.site("a", **policy(study, f'{ceiling}\napproved = ["{review(study).study}"]'))
