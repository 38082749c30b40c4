"""The public data sets are built from small files in the publishers' formats."""

import bz2
import io
import struct
import zipfile
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

import unskew
from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation
from unskew.data.benchmarks.domains import DOMAINS
from unskew.data.benchmarks.public import public_source


def picture(seed, format="JPEG", side=32):
    pixels = np.random.default_rng(seed).integers(255, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def save_hub_rows(folder, rows):
    (folder / "data").mkdir(parents=True)
    parquet.write_table(pa.Table.from_pylist(rows), folder / "data/train-00000-of-00001.parquet")


def built(name, data_dir):
    federation = load_federation(public_source(f"public:{name}", str(data_dir)), DataSettings())
    clients = {n: concatenate(list(c.splits().values())) for n, c in federation.clients.items()}
    return federation.classes, clients


def test_pacs(tmp_path):
    rows = [
        {"image": {"bytes": picture(k)}, "domain": ["photo", "sketch"][k % 2], "label": 6 * (k > 5)}
        for k in range(10)
    ]
    save_hub_rows(tmp_path / "downloads/flwrlabs/pacs", rows)
    classes, clients = built("pacs", tmp_path)
    assert classes == ("dog", "person")
    assert {n: np.bincount(e.labels).tolist() for n, e in clients.items()} == {
        "photo": [3, 2],
        "sketch": [3, 2],
    }


def test_ham10000_is_grouped_by_lesion(tmp_path):
    (downloads := tmp_path / "downloads").mkdir()
    lines = ["lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"]
    for part in (1, 2):
        with zipfile.ZipFile(downloads / f"HAM10000_images_part_{part}.zip", "w") as archive:
            for k in range(10 * part, 10 * part + 6):
                archive.writestr(f"ISIC_{k}.jpg", picture(k))
                lines.append(
                    f"HAM_{k // 2},ISIC_{k},{'nv' if k % 10 < 4 else 'mel'},,,,,clinic{part}"
                )
    (downloads / "HAM10000_metadata.csv").write_text("\n".join(lines))
    classes, clients = built("ham10000", tmp_path)
    assert (classes, list(clients)) == (("mel", "nv"), ["clinic1", "clinic2"])
    assert len({keys[-1] for keys in clients["clinic1"].identities}) == 3
    assert Image.open(tmp_path / "ham10000/images/ISIC_10.jpg").size == (200, 150)


def test_digits(tmp_path):
    rows = [{"image": {"bytes": picture(k, "PNG")}, "label": k % 2} for k in range(4)]
    save_hub_rows(tmp_path / "downloads/Mike0307/MNIST-M", rows)
    cells = " ".join(f"{k}:{-1 if k > 1 else 1}" for k in range(1, 257))
    (tmp_path / "downloads/usps.bz2").write_bytes(bz2.compress(f"1 {cells}\n10 {cells}\n".encode()))
    (mnist := tmp_path / "mnist").mkdir()
    (mnist / "t10k-images-idx3-ubyte").write_bytes(
        struct.pack(">4I", 0x803, 1, 28, 28) + bytes(784)
    )
    (mnist / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 1) + bytes([7]))
    public_source("public:digits", str(tmp_path))
    sites = {file.stem: np.load(file) for file in (tmp_path / "digits").iterdir()}
    labels = {name: site["y"].tolist() for name, site in sites.items()}
    assert labels == {"mnist": [7], "usps": [0, 9], "mnist_m": [0, 1, 0, 1]}
    assert sites["usps"]["x"][0, 0, :2].tolist() == [255, 0]


def test_a_failed_download_leaves_nothing_half_made_and_says_where_the_files_go(
    tmp_path, monkeypatch
):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(unskew.InputError, match=r"Put its training Parquet files in .*flwrlabs"):
        public_source("public:pacs", str(tmp_path))
    assert not list(tmp_path.iterdir())


def unpack(root, domains, labels, parts=("",)):
    for seed, place in enumerate(product(domains, parts, labels, range(6))):
        file = root.joinpath(*place[:3], f"pic_{seed:03}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(picture(seed))


@pytest.mark.parametrize(
    ("name", "inside", "folders", "labels", "parts", "classes", "count"),
    [
        ("pacs-full", "PACS/kfold", "art_painting,cartoon,photo,sketch", "ab", [""], "ab", 12),
        ("office-home", "OfficeHome", "Art,Clipart,Product,Real World", "ab", [""], "ab", 12),
        ("vlcs", "VLCS", "Caltech101,LabelMe,SUN09,VOC2007", "ab", [""], "ab", 12),
        (
            "vlcs",
            "",
            "CALTECH,LABELME,SUN,PASCAL",
            "01",
            ["full", "test", "train"],
            ["bird", "car"],
            24,
        ),
    ],
)
def test_domains_are_found(tmp_path, name, inside, folders, labels, parts, classes, count):
    unpack(tmp_path / inside, folders.split(","), labels, parts)
    found, clients = built(name, tmp_path)
    assert found == tuple(classes)
    assert {site: len(each) for site, each in clients.items()} == dict.fromkeys(
        DOMAINS[name], count
    )


def test_two_copies_or_none_are_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="are nowhere"):
        built("pacs-full", tmp_path)
    for copy in "ab":
        unpack(tmp_path / copy, DOMAINS["pacs-full"], "a")
    with pytest.raises(unskew.InputError, match="are both in"):
        built("pacs-full", tmp_path)


def test_the_protocol_holds_out_each_domain(tmp_path, trunk):
    unpack(tmp_path / "data", DOMAINS["pacs-full"], "ab")
    given = trunk | {"unfreeze": 1, "data_dir": str(tmp_path / "data"), "workers": 1}
    done = unskew.reproduce(
        "generalisation", out=tmp_path / "out", only="pacs", quick=True, **given
    )
    assert done.tables[0]["columns"] == ["method", *DOMAINS["pacs-full"], "mean"]
    table = unskew.table([tmp_path / "out"], score="unseen", format="markdown")
    assert not [w for w in (*DOMAINS["pacs-full"], "fedsr") if w not in table.replace("\\", "")]
