"""A patient is in one split, however the data shows who the patient is, or the data is refused."""

import itertools
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from patients import solve, table
from PIL import Image

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")

PATIENTS, VISITS = 48, 4
NAMES = [f"{first}{last}" for first in "bdfgklmn" for last in ("ax", "ey", "iz", "ow", "ur", "yl")]


def load(source, client=None, **settings):
    return load_federation(source, DataSettings(image_size=8, **settings), client=client)


def by_group(source, name, **settings):
    return load(source, column={"group": name}, **settings)


def way_out(source, **settings):
    """The settings of the first flag that a refusal names."""
    with pytest.raises(unskew.InputError, match="--column") as refusal:
        load(source, **settings)
    words = shlex.split(re.search(r"--column ('.*?'|\S+?)\.?(?: |$)", str(refusal.value))[1])
    return {"column": words}


def visits(count=PATIENTS, columns=40, noise=0.05):
    """Nearly equal rows of each patient, whose label is chance. The patient's number is `group`."""
    random, own = np.random.default_rng(0), np.arange(count).repeat(VISITS)
    x = random.normal(size=(count, columns))[own] + random.normal(0, noise, (len(own), columns))
    labels = random.choice(["x", "y"], count)[own]
    frame = pd.DataFrame(x.round(3)).add_prefix("m")
    return frame.assign(label=labels, client=np.array(["a", "b"])[own % 2], group=own)


def pairs(frame):
    sites = frame.groupby("client")
    return {name: (rows.drop(columns=["client", "label"]), rows.label) for name, rows in sites}


def saved(frame, folder, **options):
    frame.to_csv(folder / "visits.csv", **options)
    return folder / "visits.csv"


def archives(frame, folder):
    for name, rows in frame.groupby("client"):
        arrays = {"y": rows.label.to_numpy(str), "patient_id": rows.group.to_numpy()}
        np.savez(folder / f"{name}.npz", x=rows.filter(regex=r"m\d").to_numpy(), **arrays)
    return folder


@pytest.mark.parametrize(
    "header",
    [
        *("patient_id", "PatientID", "Patient No.", "Patient #", "MRN", "subject", "case_id"),
        *("pid", "id", "Pat-Nr", "Patientennummer", "N° patient", "id_paciente", "患者编号"),
        *(
            "Medical Record Number",
            "USUBJID",
            "Participant (anonymised)",
            "anon_patient",
            "mouse_id",
        ),
    ],
)
def test_a_column_that_names_the_patient_is_the_group(header):
    frame = visits(columns=4)
    assert load(frame.rename(columns={"group": header})).fingerprint == load(frame).fingerprint


@pytest.mark.parametrize(
    "form",
    [
        lambda frame, _: frame.set_index("MRN"),
        lambda frame, _: frame.assign(visit=frame.index % VISITS).set_index(["MRN", "visit"]),
        lambda frame, _: frame.set_index("MRN", drop=False),
        lambda frame, _: frame.astype({"MRN": float}),
        lambda frame, _: frame.astype({"MRN": "category"}),
        lambda frame, _: frame.assign(lesion_id=frame.index // 2),
        lambda frame, _: pairs(frame),
        lambda frame, _: pairs(frame.set_index("MRN")),
        lambda frame, folder: saved(frame, folder),
        lambda frame, folder: saved(frame.astype({"MRN": float}), folder, index=False, sep=";"),
    ],
)
def test_every_form_of_an_id_gives_the_same_splits(form, tmp_path):
    frame = visits(columns=4).assign(group=lambda rows: rows.group + 9_000_000_000)
    source = form(frame.rename(columns={"group": "MRN"}), tmp_path)
    assert load(source).fingerprint == load(frame).fingerprint


def test_an_id_that_is_ignored_still_keeps_its_rows_together():
    frame = visits(columns=4)
    named = frame.rename(columns={"group": "subject"})
    assert load(named, ignore_column="subject").fingerprint == load(frame).fingerprint


@pytest.mark.parametrize("spelling", [lambda n: n, lambda n: 7919 * n % 1009, NAMES.__getitem__])
@pytest.mark.parametrize("labels", ["chance", "sorted", "by visit"])
@pytest.mark.parametrize("header", ["asiakas tunnus", None])
def test_a_column_that_only_behaves_like_an_id_is_asked_about(spelling, labels, header):
    frame = visits(columns=4, noise=0.3).assign(group=lambda rows: rows.group.map(spelling))
    if labels != "chance":
        frame["label"] = frame.index // 96 if labels == "sorted" else frame.index % 2
    source = frame.rename(columns={"group": header})
    source = source if header else frame.set_index("group").rename_axis(None)
    assert load(source, **way_out(source)).fingerprint == load(frame).fingerprint
    assert by_group(source, "none").fingerprint != load(frame).fingerprint
    assert unskew.inspect(source)["group_like_columns"] == [header or "index"]


def test_the_labels_alone_can_show_a_patient():
    frame = visits(columns=4, noise=10).rename(columns={"group": "who"})
    assert way_out(frame) == {"column": ["group=who"]}


@pytest.mark.parametrize("seed", range(5))
def test_categories_and_measurements_that_repeat_are_no_patients(seed):
    random, frame = np.random.default_rng(seed), table(seed=seed)
    ward, height = random.integers(25, size=450), random.normal(170, 10, 450)
    frame = frame.assign(
        ward=[f"Ward {number}" for number in ward],
        floor=ward // 5,
        ward_id=ward,
        blood_group=random.choice([a + b for a in ("A", "B", "AB", "O") for b in "+-"], 450),
        years=frame.age.round(),
        months=(12 * frame.age).round(),
        centimetres=height.round(),
        inches=(height / 2.54).round(),
        visit_no=random.integers(1, 12, 450),
        pt=random.integers(10, 20, 450),
        subject=random.choice(["maths", "art", "music"], 450),
        number_inpatient=random.poisson(5, 450),
    )
    joined = pd.concat([frame, frame[:40]]).sort_values("years")
    for source in (frame, joined):
        found = unskew.inspect(source)
        assert (found["grouped_by"], found["doubts"]) == ({}, [])
    assert {"years", "pt", "floor", "blood_group=ab+"} <= set(load(frame).spec.columns)


def few(count, rows, noise=0.5):
    """A few patients with many rows, at one site. Their labels are chance."""
    random, own = np.random.default_rng(0), np.arange(count).repeat(rows)
    x = random.normal(size=(count, 30))[own] + random.normal(0, noise, (len(own), 30))
    frame = pd.DataFrame(x.round(3)).add_prefix("m")
    return frame.assign(label=(random.permutation(count) % 2)[own], group=own + 1)


@pytest.mark.parametrize(
    ("header", "shape"),
    [("patient", (7, 50)), ("mouse_id", (7, 50)), ("user_id", (4, 520)), ("user_id", (16, 60, 3))],
)
def test_an_identifier_that_the_labels_go_with_is_asked_about(header, shape):
    frame = few(*shape).assign(group=lambda rows: rows.group.map(NAMES.__getitem__))
    source = frame.rename(columns={"group": header})
    assert load(source, **way_out(source)).fingerprint == load(frame).fingerprint


@pytest.mark.parametrize("narrower", ["admission_id", "group"])
def test_a_narrower_group_does_not_hide_an_identifier(narrower):
    frame = few(30, 8).rename(columns={"group": "user_id"})
    with pytest.raises(unskew.InputError, match=rf"group=user_id\..*group={narrower}\."):
        load(frame.assign(**{narrower: frame.index // 2}))


def test_ids_of_scanners_sites_and_classes_are_no_patients():
    frame = table().assign(scanner_id=np.arange(450) % 3, site_id=lambda rows: rows.client)
    frame["age"] += 40 * frame.scanner_id
    frame["platelets"] += 2e5 * frame.scanner_id
    found = unskew.inspect(frame.assign(class_id=(frame.label == "ill").astype(int)))
    assert (found["grouped_by"], found["doubts"]) == ({}, [])


def test_a_category_that_some_measurements_follow_is_no_patient():
    random = np.random.default_rng(0)
    band, noise = random.integers(9, size=600), random.normal(size=(4, 600))
    frame = pd.DataFrame({"sbp": band + noise[0], "egfr": noise[1] - band, "crp": noise[2]})
    frame["age_band"] = [f"{10 * each}s" for each in band]
    assert "age_band=40s" in load(frame.assign(label=band + 4 * noise[3] > 4)).spec.columns


@pytest.mark.parametrize("header", ["patient_id", "group"])
def test_single_rows_that_sites_number_alike_stay_apart_with_a_rare_class(header):
    frame = table().assign(label=np.arange(450) % 47 == 0, **{header: np.arange(450) % 150})
    sites = [
        {key for keys in client.train.identities for key in keys}
        for client in load(frame).clients.values()
    ]
    assert sites[0].isdisjoint(sites[1])


def test_training_says_who_the_patients_are(caplog):
    with caplog.at_level("INFO", "unskew"):
        load(visits(columns=4).rename(columns={"group": "MRN"}))
    assert caplog.messages == ["Grouped by 'MRN': 192 examples of 48 patients or groups."]


def test_a_column_called_group_does_not_hide_the_patient():
    frame = visits(columns=4)
    finer = frame.assign(patient=frame.group, group=frame.index // 2)
    with pytest.raises(unskew.InputError, match=r"group=patient .* --column group=group"):
        load(finer)
    assert by_group(finer, "group").fingerprint != load(frame).fingerprint


def test_a_patient_with_one_row_at_each_of_two_sites_is_in_one_split():
    frame = visits(columns=4)[::2].assign(client=["a", "b"] * PATIENTS)
    assert load(frame.rename(columns={"group": "MRN"})).fingerprint == load(frame).fingerprint


def test_sites_that_number_their_patients_alike_can_be_held_out(tmp_path):
    single = table().assign(patient_id=np.arange(450) % 150)
    assert load(single).fingerprint == load(table()).fingerprint
    frame = visits(columns=4).assign(patient=lambda rows: rows.pop("group") // 2)
    with pytest.warns(unskew.UnskewWarning, match="group=per-client:patient"):
        unsaid = load(frame, column="group=patient")
    assert unsaid.fingerprint == load(frame, column="group=across-clients").fingerprint
    with pytest.warns(unskew.UnskewWarning, match="group=per-client"):
        solve(frame, tmp_path, hold_out="b", column="group=across-clients")
    for group in ("per-client", "per-client:patient"):
        run = solve(frame, tmp_path, hold_out="b", column={"group": group}, overwrite=True)
        assert run.results["held_out"]["b"]["examples"] == len(frame) // 2


def test_given_splits_that_separate_a_patient_are_refused():
    frame = visits(columns=4).rename(columns={"group": "MRN"})
    frame["split"] = np.where(frame.index % VISITS, "train", "test")
    with pytest.raises(unskew.InputError, match=r"going by 'MRN'.*group=none"):
        load(frame)
    assert len(by_group(frame, "none").clients["a"].test) == PATIENTS // 2
    assert load(frame, column="split=none").fingerprint == load(visits(columns=4)).fingerprint


def test_a_later_visit_counts_as_trained_on(tmp_path):
    frame = visits(columns=4).rename(columns={"group": "MRN"})
    run = solve(frame[frame.index % VISITS > 0], tmp_path)
    later = unskew.evaluate(run, frame[::VISITS].replace({"client": {"b": "a"}}))
    tested = sum(client["test"] for client in run.results["clients"].values()) // (VISITS - 1)
    assert later["clients"]["a"]["trained_on"] == PATIENTS - tested


def test_under_privacy_the_user_says_who_the_patient_is(tmp_path):
    frame = visits(400, columns=2).rename(columns={"group": "MRN"})
    run = solve(frame, tmp_path, epsilon=8, **way_out(frame, epsilon=8))
    assert run.results["privacy"]["unit"] == "group"


def scans(root, form, noise=5, count=PATIENTS):
    """Images named by `form`, whose labels are chance. Gives the patient of each."""
    random, patients = np.random.default_rng(0), {}
    for n, label in enumerate(random.permutation(["x", "y"] * (count // 2))):
        own = random.integers(30, 220, (8, 8, 3))
        for view in range(VISITS):
            fields = {"n": n, "name": NAMES[n % PATIENTS], "v": view, "i": VISITS * n + view}
            name = form.format(site="ab"[n % 2], y=label, **fields) + ".png"
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            pixels = own + random.integers(-noise, noise, own.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name)
            patients[name] = (n, label, "ab"[n % 2])
    return patients


def listed(root, patients, **columns):
    frame = pd.DataFrame(patients.values(), columns=["n", "label", "client"])
    frame = frame.assign(path=list(patients), **columns).drop(columns="n")
    return saved(frame, root, index=False)


def torn(federation, patients):
    found = set()
    for client in federation.clients.values():
        for split, examples in client.splits().items():
            assert len(examples)
            for name, label in zip(examples.names, examples.labels, strict=True):
                assert federation.classes[label] == patients[name][1]
                found.add((patients[name][0], split))
    return len(found) - len({patient for patient, _ in found})


SURE = [
    "{site}/{y}/patient{n:03}/{v}",
    "{site}/{y}/{n}/{v}",
    "{site}/{y}/TCGA-A{n}-X/{v}",
    "{site}/{y}/images/P{n}_visit{v}/scan",
    "{site}/Patient {n}/{y}/{v}",
    "{site}/sub-{n:02}/{y}/ses-{v}/scan",
    "{site}/{y}/p{n:03}_{v:03}",
    "{site}/{y}/view{v}-subject{n}",
    "{site}/{y}/{name}_frame{v}",
]
DOUBTFUL = ["{site}/{y}/{name}/{v}", "{site}/{y}/{n:08}_{v:03}", "{site}/{y}/{name} ({v})"]


@pytest.mark.parametrize("form", SURE)
@pytest.mark.parametrize("noise", [5, 128])
def test_folders_and_files_that_name_the_patient_are_groups(root, form, noise):
    patients = scans(root, form, noise)
    assert torn(load(root), patients) == 0 < torn(by_group(root, "none"), patients)
    assert torn(load(listed(root, patients)), patients) == 0


@pytest.mark.parametrize("form", DOUBTFUL)
def test_folders_and_files_that_may_be_patients_are_asked_about(root, form):
    patients = scans(root, form)
    for source in (root, listed(root, patients).rename(root / "list.txt")):
        assert torn(load(source, **way_out(source)), patients) == 0
        assert torn(by_group(source, "none"), patients) > 0


def test_patients_above_the_classes_are_asked_about(root):
    patients = scans(root, "{site}/{name}/{y}/{v}")
    with pytest.raises(unskew.InputError, match=r"label=folder1.*label=folder2"):
        load(root)
    assert torn(load(root, column={"label": "folder2"}), patients) == 0


def test_patients_with_images_of_both_classes_are_groups(root, write):
    for n, label in itertools.product(range(12), ("normal", "tumour")):
        write(f"a/{label}/TCGA-A{n}", 2)
    parts = load(root, **way_out(root)).clients["a"].splits().values()
    assert sum(len({name.split("/")[2] for name in part.names}) for part in parts) == 12


@pytest.mark.parametrize("folder", ["patient{n}", "patient_{y}b{n}", "{name}"])
def test_patients_never_pass_for_classes(root, folder):
    patients = scans(root, "{y}/" + folder + "/{v}")
    assert way_out(root) == {"column": ["site=none"]}
    column = {"client": "none"} | ({"group": "folder2"} if folder == "{name}" else {})
    assert torn(load(root, column=column), patients) == 0


def test_patients_numbered_anew_in_each_class_are_no_classes(root, write):
    for label, n in itertools.product("xy", range(4)):
        write(f"{label}/patient_{n}", 2)
    assert way_out(root) == {"column": ["site=none"]}


@pytest.mark.parametrize("form", ["{site}/{y}/p{n}/{v}", "{site}/p{n}/{y}/{v}"])
def test_a_site_alone_is_split_as_among_the_others(root, form):
    scans(root, form)
    alone, among = load(root / "a", "a").clients["a"], load(root).clients["a"]
    assert [f"a/{name}" for name in alone.test.names] == list(among.test.names) != []


@pytest.mark.parametrize(
    "form",
    [
        *("img_{i:03}", "pic_{i:03}", "{y}.{i}", "p{i}", "IMG_20200101_{i:06}", "n0243_{n}-{v}"),
        *("batch{v}/{i}", "201{v}/{i}", "more/{i}", "{i}/scan", "Image ({i})"),
    ],
)
def test_ordinary_names_make_no_groups(root, form):
    scans(root, "{site}/{y}/" + form, noise=128)
    assert load(root).fingerprint == by_group(root, "none").fingerprint


def test_a_manifest_keeps_the_splits_of_its_folders(root):
    patients = scans(root, "{site}/train/{y}/{i}") | scans(root, "{site}/test/{y}/{i}", 9, 8)
    for source in (root, listed(root, patients).rename(root / "list.txt")):
        given, anew = (load(source, column=each).clients["a"].test for each in (None, "split=none"))
        assert {name.split("/")[1] for name in given.names} == {"test"}
        assert "train" in {name.split("/")[1] for name in anew.names}


def test_a_manifests_columns_show_the_patient(root):
    patients = scans(root, "{i}")
    numbers = [number for number, *_ in patients.values()]
    assert torn(load(listed(root, patients, Subject=numbers)), patients) == 0
    assert way_out(listed(root, patients, who=numbers)) == {"column": ["group=who"]}


@pytest.mark.parametrize(
    "form",
    [
        lambda frame, _: frame.rename(columns={"group": "Patient No."}),
        lambda frame, _: frame.assign(who=frame.pop("group").map("P{:03}".format)),
        lambda frame, _: frame.set_index("group"),
        lambda frame, _: pairs(frame.rename(columns={"group": "pid"})),
        archives,
    ],
)
def test_random_labels_of_rows_score_chance(form, tmp_path):
    frame = visits(240, columns=200)
    run = solve(form(frame.copy(), tmp_path), tmp_path.parent / f"{tmp_path.name}-run")
    assert run.results["balanced_accuracy"]["own"] < 0.7


def test_random_labels_of_images_score_chance(root, tmp_path):
    def score(**settings):
        settings |= {"method": "local", "rounds": 6, "image_size": 8, "batch_size": 16}
        settings |= {"augment": (), "workers": 1, "diagnostics": False}
        run = unskew.train(root, out=tmp_path / "run", overwrite=True, device="cpu", **settings)
        return run.results["balanced_accuracy"]["own"]

    scans(root, SURE[0], count=160)
    assert score() < 0.7 < score(column={"group": "none"})
