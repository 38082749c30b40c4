"""What a member has, and what is the user's own, outlasts whatever a study does next."""

import shutil

import pytest
from deploy.consortium import Killed
from deploy.post import Study, quiet
from patients import table
from toy import save_npz, vectors

import unskew
from unskew import deploy
from unskew.runs import storage as files

pytestmark = quiet
LINEAR = {"preset": "quick"}
TRAINED = {"method": "fedavg", "rounds": 1, "width": 0.05}
INPUTS = vectors(seed=5)["a"][0][:4]


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})


def answers(run, client=None):
    return list(unskew.predict(run, INPUTS, client=client, device="cpu"))


@pytest.mark.filterwarnings("ignore:.*is refused")
@pytest.mark.parametrize(("settings", "trips_to_join"), [(LINEAR, 2), (TRAINED, 2)])
def test_every_model_answers_until_its_successor_is_done(tmp_path, settings, trips_to_join):
    study = Study(tmp_path, **settings).run()
    models = [(study.folder / "run", None), (study.kits["a"] / "run", "a")]
    old = [answers(*model) for model in models]
    save_npz(study.source, vectors((90, 70, 80), seed=1))
    study.coordinator(overwrite=True)
    for _ in range(trips_to_join):
        study.trip(overwrite=True)
    assert [answers(*model) for model in models] == old

    seen = [old]
    while len(seen) < 12 and not study.trip():
        seen.append([answers(*model) for model in models])
    study.simulated()
    new = [answers(tmp_path / "simulated", client) for _, client in models]
    assert [answers(*model) for model in models] == new != old
    assert all(each[i] in (old[i], new[i]) for each in seen for i in range(2))
    assert not list(tmp_path.rglob("unfinished-successor"))


def test_a_site_that_is_killed_as_it_joins_knows_what_it_trained_on(tmp_path, monkeypatch):
    study, replace = Study(tmp_path, **LINEAR), files.Path.replace

    def dying(path, target):
        if target.name == "trained.json":
            raise Killed
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files.Path, "replace", dying)
        study.run()
    run = study.run().kits["a"] / "run"
    shutil.rmtree(study.source)  # from which a lost record could be made again
    with pytest.warns(unskew.UnskewWarning, match="trained on"):
        scores = unskew.evaluate(run, study.data["a"], client="a")["clients"]["a"]
    assert scores["trained_on"] == 60 - unskew.load(run).results["clients"]["a"]["test"]


def test_a_kit_may_be_moved_before_every_step(tmp_path):
    table().to_csv(tmp_path / "table.csv", index=False)
    study = Study(tmp_path, tmp_path / "table.csv", **LINEAR)
    for step in range(3):
        study.kits["a"] = shutil.move(study.kits["a"], tmp_path / f"moved-{step}")
        is_done = study.trip()
    assert is_done


def test_a_site_whose_run_folder_was_moved_is_told_so(tmp_path):
    study = Study(tmp_path, **LINEAR)
    study.trip(), study.trip(), study.carry_down("a")
    moved = shutil.move(study.kits["a"] / "run", tmp_path / "moved")
    with pytest.warns(), pytest.raises(unskew.InputError, match="moved, pass it as --out"):
        study.site("a")
    assert not study.site("a", out=moved).remaining


def test_a_rehearsal_replaces_only_its_own_files_and_only_once_it_is_done(tmp_path, monkeypatch):
    out, source = tmp_path / "out", save_npz(tmp_path / "data", vectors())
    options = {"out": out, "transport": "files", "overwrite": True, **LINEAR}
    deploy.rehearse(source, **options)
    site, notes = out / "rehearsal/kits/a/run", out / "rehearsal/kits/b/notes.txt"
    notes.write_text("mine")
    old = answers(out), answers(site, "a")

    def die(*_, **__):
        raise Killed

    source = save_npz(tmp_path / "other", vectors((80,), seed=1))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("unskew.deploy.launch.run_coordinator", die)
        deploy.rehearse(source, **options)
    assert (answers(out), answers(site, "a")) == old
    assert deploy.rehearse(source, **options).clients == ("a",)
    assert answers(site, "a") != old[1]
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.filterwarnings("ignore:.*is refused")
def test_a_letter_replaces_only_a_letter_of_its_own_study(tmp_path):
    study, other = Study(tmp_path, **LINEAR), Study(tmp_path / "other", **LINEAR)
    box = tmp_path / "shared"
    other.site("a", mailbox=box)
    letter = box / "from-a.unskew"
    for content in (letter.read_bytes(), b"my notes"):
        letter.write_bytes(content)
        with pytest.raises(unskew.InputError, match="no file of this study"):
            study.site("a", mailbox=box)
        assert letter.read_bytes() == content
    letter.write_bytes(b"unskew let")
    study.site("a", mailbox=box)
    assert "Waiting for b, c." in study.coordinator(mailbox=box).remaining


def test_a_study_leaves_files_that_have_the_names_of_its_own(tmp_path):
    study = Study(tmp_path, methods=["local-linear"], **LINEAR)
    names = ("a/runtime/app.py", "new.key.pub", "paper/results.csv", "assessment.json")
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    study.site("a")
    with pytest.raises(unskew.InputError, match="already exists"):
        deploy.keygen(tmp_path / "new.key")
    with pytest.raises(unskew.InputError, match="comparison would overwrite"):
        study.coordinator(out=tmp_path / "paper")
    with pytest.raises(unskew.InputError, match="assessment would overwrite"):
        deploy.assess(study.folder, out=tmp_path)
    assert {(tmp_path / name).read_text() for name in names} == {"{}"}
