"""No site, class or file in a folder or a manifest is dropped, merged or renamed unsaid."""

import itertools
import os
import re
import shlex

import pytest
from PIL import Image

from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.data.sources.walking import images_under
from unskew.errors import InputError, UnskewWarning

pytestmark = pytest.mark.filterwarnings("error::unskew.errors.UnskewWarning")


def load(source, client=None, **settings):
    return load_federation(source, DataSettings(image_size=8, **settings), client=client)


@pytest.fixture
def manifest(root, write):
    def manifest(header, rows):
        write(".", len(rows))
        lines = [header, *(f"{number}.png,{row}" for number, row in enumerate(rows))]
        (root / "list.csv").write_text("\n".join(lines), "utf-8")
        return root / "list.csv"

    return manifest


@pytest.mark.parametrize(
    "form", ["{split}ing_set/{y}", "{split}2017/{y}", "{y}/{split}", "{y}/of-{y}/{split}"]
)
def test_split_folders_are_kept_in_any_spelling_and_depth(root, write, form):
    for y in ("cat", "dog"):
        write("a/" + form.format(split="train", y=y), 3)
        write("a/" + form.format(split="test", y=y), 2)
    federation = load(root, validation_share=0)
    client = federation.clients["a"]
    assert federation.classes == ("cat", "dog")
    assert (len(client.train), client.test.labels.tolist()) == (6, [0, 0, 1, 1])
    assert all("test" in name for name in client.test.names)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["a/cat", "a/dog", "b/b/cat", "b/b/dog"], "would be a class 'b'"),
        (["a/cat", "a/dog", "b/export/cat"], "would be a class 'export'"),
        ([f"{c}/images/{y}" for c in "ab" for y in "xy"], "would be a class 'images'"),
        (["train/a/cat", "test/a/cat"], "splits above its sites"),
        (["a/cat", "a/dog", "b/one/cat", "b/two/dog"], "would be a class 'one'"),
        ([f"a/{y}/{s}" for y in "xy" for s in ("train", "holdout")], "'holdout' is not a split"),
        ([f"a/x/p/{s}" for s in ("train", "test", "test1")], "'test1' is not a split"),
        (["a/train/cat/test"], "folders of two splits"),
        (["a/cat", "a /cat"], "'a' and 'a ' give one site's name"),
        (["a/x\x1b[2Jy", "a/dog"], r"x\\x1b\[2Jy holds a control character"),
        ([os.fsdecode(b"Z\xfcrich/cat")], r"site 'Z\\udcfcrich' is not UTF-8"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(root, write, folders, message):
    for folder in folders:
        write(folder)
    with pytest.raises(InputError, match=message):
        load(root)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([f"{c}/{p}/{y}" for c in "ab" for p in "pq" for y in "xy"], "hold the folders x, y"),
        (["a/cat", "a/dog", "a/cat/dog"], "would be read as 'cat'"),
        (["a/cat/p1", "a/dog/p2/cat", "a/dog/p3"], "would be read as 'dog'"),
    ],
)
def test_a_doubtful_layout_is_asked_about(root, write, folders, message):
    for folder in folders:
        write(folder)
    with pytest.raises(InputError, match=f"{message}.*label=folder1"):
        load(root)
    assert set(load(root, column="label=folder1").classes) == {f.split("/")[1] for f in folders}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["a/cat", "a/cat "], "are read as one class"),
        (["st james/cat", "st_james/cat"], "sites 'st james'.*'st_james'.*look alike"),
    ],
)
def test_a_doubtful_layout_gets_a_warning(root, write, folders, message):
    for folder in folders:
        write(folder)
    with pytest.warns(UnskewWarning, match=message):
        load(root)


def test_what_is_passed_over_is_named_but_for_sidecars(two_clients):
    (two_clients / "a/cat/0.json").write_text("{}")
    (two_clients / "a/cat/Thumbs.db").write_bytes(bytes(99))
    (two_clients / "a.zip").write_bytes(bytes(99))
    load(two_clients)
    (two_clients / "c").symlink_to(two_clients / "unmounted")
    with pytest.raises(InputError, match=r"lead nowhere.*images/c\."):
        load(two_clients)
    (two_clients / "c").unlink()
    (two_clients / "a/fox").mkdir()
    (two_clients / "a/cat/more.npy").write_bytes(bytes(99))
    with pytest.warns(UnskewWarning) as caught:
        load(two_clients)
    empty, file = (str(each.message) for each in caught)
    assert "without images: fox" in empty
    assert file.startswith("1 files that are not images")


def test_an_image_without_a_suffix_goes_by_its_content(root, write):
    write(".")[0].rename(root / "1.2.840")
    (root / "IM01").write_bytes(bytes(128) + b"DICM")
    (root / "BMI").write_text("BMI of each patient")
    assert list(images_under(root)) == [str(root / "1.2.840"), str(root / "IM01")]


@pytest.mark.parametrize(
    "labels", [("1", "1.0"), ("01", "1"), ("x", "x\u200b"), ("grade 1", "grade\xa01")]
)
def test_labels_that_look_alike_are_refused_with_the_flag_that_joins_them(manifest, labels):
    source = manifest("path,label,client", [f"{label},a" for label in labels])
    with pytest.raises(InputError, match="look alike") as refusal:
        load(source)
    joined = shlex.split(re.search(r"--class-map (.*)\. If not", str(refusal.value))[1])
    assert len(load(source, class_map=joined).classes) == 1


def test_fractions_are_no_classes(manifest):
    with pytest.raises(InputError, match="--task regression"):
        load(manifest("path,label,client", [f"{i / 7:.2f},a" for i in range(12)]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (range(40, 60), "look like measurements"),
        (["dots", "net", "dots|net"], "looks like several"),
    ],
)
def test_doubtful_labels_get_a_warning(manifest, labels, message):
    with pytest.warns(UnskewWarning, match=message):
        load(manifest("path,label,client", [f"{label},a" for label in labels]))


def test_labels_that_only_resemble_each_other_get_none(manifest):
    labels = ["1", "-1", "10", "1.5", "1_12", "11_2", "A+", "A-", "0", "100"]
    assert len(load(manifest("path,label,client", [f"{y},a" for y in labels])).classes) == 10


def test_one_picture_with_two_labels_gets_a_warning(root, write):
    write("a/dog")
    with Image.open(write("a/cat")[0]) as image:
        image.save(root / "a/dog/copy.bmp")
    with pytest.warns(UnskewWarning, match="1 images have more than one label"):
        load(root)


def test_a_second_header_may_order_its_columns_anew(manifest, root, write):
    file = manifest("path,label,client", ["cat,a"])
    write(".", start=1)
    file.write_text(file.read_text() + "\nclient,path,label\nb,1.png,dog")
    assert (load(file).classes, list(load(file).clients)) == (("cat", "dog"), ["a", "b"])


def test_na_is_no_group(manifest, root):
    def sizes(cell):
        file = manifest("path,label,client,group", [f"x,a,{cell}"] * 12)
        return [len(part) > 0 for part in load(file).clients["a"].splits().values()]

    assert sizes("NA") == sizes("null") == sizes("-") == [True] * 3
    assert sizes("p1") == [True, False, False]


def test_groups_that_look_alike_share_a_split(manifest):
    file = manifest("path,label,client,group", [f"x,a,{i // 2}{'.0' * (i % 2)}" for i in range(24)])
    with pytest.warns(UnskewWarning, match=r"such as '0' and '0\.0'"):
        parts = load(file).clients["a"].splits().values()
    assert all({row ^ 1 for row in part.rows} == set(part.rows) != set() for part in parts)


@pytest.mark.parametrize("form", ["{site}/{y}/of-{site}-{y}-{n}", "{site}/{y}/patient{n}"])
@pytest.mark.parametrize("client", [None, "1"])
def test_patient_folders_in_numbered_sites_and_classes_get_no_warning(root, write, form, client):
    for site, y, n in itertools.product("12", "01", "123"):
        write(form.format(site=site, y=y, n=n))
    assert load(root, client, column="group=per-client").classes == ("0", "1")
