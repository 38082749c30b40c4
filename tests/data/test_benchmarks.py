import gzip
import runpy
import struct
from pathlib import Path

import h5py
import numpy as np
import pooch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation
from unskew.data.benchmarks import dsprites
from unskew.data.benchmarks.partition import partition
from unskew.errors import InputError, UnskewWarning
from unskew.inputs.images.on_demand import ImagesOnDemand

LABELS, FACTOR = np.arange(1200) % 3, np.arange(1200) // 300


def load(name, **options):
    return load_federation(name, DataSettings(**options))


def sizes(federation):
    return {tuple(map(len, client.splits().values())) for client in federation.clients.values()}


def everything(federation):
    return [concatenate(list(client.splits().values())) for client in federation.clients.values()]


def source_rows(examples):
    return [int(name.split("[")[1][:-1]) for name in examples.names]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 12), st.floats(0, 1), st.sampled_from([None, 0.05, 5]), st.integers(0, 9))
def test_no_row_is_dealt_twice(clients, strength, label_skew, seed):
    options = DataSettings(skew_strength=strength, label_skew=label_skew, split_seed=seed)
    rows = np.concatenate(
        [h.rows for h in partition(LABELS, options, clients=clients, factor=FACTOR)]
    )
    assert len(set(rows)) == len(rows)
    assert label_skew or len(rows) == 1200


@pytest.mark.parametrize(
    ("clients", "strength", "first"),
    [
        (4, 1, [300, 0, 0, 0]),
        (4, 0.6, [210, 30, 30, 30]),
        (4, 0, [75, 75, 75, 75]),
        (2, 1, [300, 300, 0, 0]),
        (8, 1, [150, 0, 0, 0]),
    ],
)
def test_strength_is_the_share_that_goes_to_a_values_owners(clients, strength, first):
    parts = partition(LABELS, DataSettings(skew_strength=strength), clients=clients, factor=FACTOR)
    assert np.bincount(FACTOR[parts[0].rows], minlength=4).tolist() == first


def test_label_skew_applies_when_each_client_owns_a_value():
    def largest_class(alpha):
        parts = partition(LABELS, DataSettings(label_skew=alpha), clients=4, factor=FACTOR)
        return np.mean([np.bincount(LABELS[h.train]).max() / len(h.train) for h in parts])

    assert largest_class(0.05) > 0.75
    assert largest_class(1000) < 0.36


def test_the_demo_has_a_shortcut_that_differs_by_client():
    demo = load("demo")
    assert (len(demo.clients), sizes(demo), demo.spec.shape) == (10, {(255, 45, 200)}, (28, 28, 3))
    clients = everything(demo)
    assert sorted(row for client in clients for row in source_rows(client)) == list(range(5000))
    maps = [[np.bincount(c.attributes[c.labels == y]).argmax() for y in range(10)] for c in clients]
    follows = [np.take(m, c.labels) == c.attributes for m, c in zip(maps, clients, strict=True)]
    assert np.mean(follows) == pytest.approx(0.9, abs=0.015)
    assert len(set(map(tuple, maps))) == 10
    assert clients[0].inputs(clients[0].attributes == 0)[0, 0, 0].tolist() == [204, 0, 0]


@pytest.fixture
def mnist(tmp_path):
    """Files in MNIST's format: ink in one corner, and label i % 10."""
    (tmp_path / "mnist").mkdir()
    for part, count in (("train", 200), ("t10k", 100)):
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, -1, -1] = 255
        content = struct.pack(">4I", 0x803, count, 28, 28) + images.tobytes()
        (tmp_path / f"mnist/{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        content = struct.pack(">2I", 0x801, count) + bytes(i % 10 for i in range(count))
        (tmp_path / f"mnist/{part}-labels-idx1-ubyte").write_bytes(content)
    return str(tmp_path)


@pytest.mark.parametrize(("skew", "inks"), [("background", 1), ("ink", 4)])
def test_colored_mnist_gives_each_client_its_colours(mnist, skew, inks):
    federation = load("colored-mnist", data_dir=mnist, clients=4, skew=skew, examples_per_client=40)
    assert sizes(federation) == {(34, 6, 25)}
    assert all(min(source_rows(client.test)) >= 200 for client in federation.clients.values())
    images = np.array([client.inputs() for client in everything(federation)])
    assert (images == images[:, :1]).all()
    assert len(np.unique(images[:, 0, 0, 0], axis=0)) == 4
    assert len(np.unique(images[:, 0, -1, -1], axis=0)) == inks


def test_a_benchmarks_fingerprint_follows_its_settings(mnist):
    options = [
        {},
        {},
        {"skew": "ink"},
        {"skew_strength": 0.5},
        {"split_seed": 1},
        {"image_size": 8},
    ]
    prints = [load("colored-mnist", data_dir=mnist, **each).fingerprint for each in options]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples_per_client": 11}, "need 220, but there are 200"),
        ({"test_per_client": 6}, "need 120, but there are 100"),
        ({"skew": "rotation"}, "Choose one of: background, ink, shortcut"),
    ],
)
def test_an_impossible_request_is_refused(mnist, options, message):
    with pytest.raises(InputError, match=message):
        load("colored-mnist", data_dir=mnist, **options)


def test_a_damaged_file_is_named(mnist):
    path = Path(mnist, "mnist/t10k-images-idx3-ubyte.gz")
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz is damaged.*https://"):
        load("colored-mnist", data_dir=mnist)


@pytest.mark.parametrize("failure", ["checksum is wrong", "failed"])
def test_a_bad_download_says_which_file_to_put_where(tmp_path, monkeypatch, failure):
    def download(url, output_file, _):
        if failure == "failed":
            raise ConnectionError
        Path(output_file).write_bytes(b"something else")

    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: download)
    with pytest.raises(InputError, match=rf"{failure}.*3dshapes\.h5 and put it in {tmp_path}/shap"):
        load("shapes3d", data_dir=str(tmp_path))
    assert not list((tmp_path / "shapes3d").iterdir())


@pytest.mark.parametrize("columns", [5, 6])
def test_dsprites_streams_the_chosen_images(tmp_path, monkeypatch, columns):
    monkeypatch.setattr(dsprites, "_SLAB", 7)
    rows = np.arange(120)
    latents = np.zeros((120, 6), np.int64)
    latents[:, 1], latents[:, 3] = rows % 3, rows // 30
    images = np.eye(120, 64 * 64, dtype=np.uint8).reshape(120, 64, 64)
    (tmp_path / "dsprites").mkdir()
    path = tmp_path / "dsprites/dsprites_subset.npz"
    np.savez_compressed(path, imgs=images, latents_classes=latents[:, -columns:], metadata={})
    federation = load("dsprites", data_dir=str(tmp_path), examples_per_client=10, test_per_client=3)
    assert sizes(federation) == {(8, 2, 3)}
    assert len(federation.clients["client-0"].train.store) == 4 * 13
    for orientation, client in enumerate(everything(federation)):
        chosen = source_rows(client)
        np.testing.assert_array_equal(client.inputs()[..., 2], 255 * images[chosen])
        assert client.labels.tolist() == [row % 3 for row in chosen]
        assert set(client.attributes) == {row // 30 for row in chosen} == {orientation}


def test_rendered_shapes_load_and_say_that_they_are_rendered(tmp_path):
    renderer = runpy.run_path(Path(__file__).parents[2] / "benchmarks/render_shapes3d.py")
    path = tmp_path / "shapes3d/3dshapes.h5"
    renderer["write"](path, 40)
    options = {"data_dir": str(tmp_path), "skew": "floor-hue", "clients": 2}
    federation = load("shapes3d", **options)
    assert (federation.benchmark, federation.attribute) == ("shapes3d (rendered)", "floor hue")
    first = everything(federation)[0]
    assert first.inputs(first.attributes == 0)[0, -1, 0].tolist() == [242, 0, 0]  # a red floor
    with h5py.File(path, "r+") as file:
        assert first.labels.tolist() == file["labels"][:][source_rows(first), 4].tolist()
        del file.attrs["rendered"]
    assert load("shapes3d", **options).benchmark == "shapes3d"


@pytest.fixture
def domainnet(root, write):
    for domain in ("clipart", "sketch"):
        lines = {"train": "", "test": ""}
        for number, name in enumerate(["axe", "bird", "zebra"]):
            for index, path in enumerate(write(f"domainnet/{domain}/{name}", 6)):
                lines["test" if index < 2 else "train"] += f"{domain}/{name}/{path.name} {number}\n"
        for split, text in lines.items():
            (root / f"domainnet/{domain}_{split}.txt").write_text(text)

    def load_domainnet(**options):
        with pytest.warns(UnskewWarning, match="no lists for infograph, painting, quickdraw, real"):
            return load("domainnet", data_dir=str(root), image_size=8, **options)

    return load_domainnet


def test_domainnet_is_the_same_cached_and_on_demand(domainnet):
    cached, on_demand = domainnet(), domainnet(domainnet_cache_gb=0)
    assert (cached.classes, sizes(cached)) == (("bird", "zebra"), {(6, 2, 4)})
    assert isinstance(cached.clients["sketch"].train.store, np.ndarray)
    assert isinstance(on_demand.clients["sketch"].train.store, ImagesOnDemand)
    assert cached.fingerprint == on_demand.fingerprint
    np.testing.assert_array_equal(everything(cached)[1].inputs(), everything(on_demand)[1].inputs())


def test_domainnet_decodes_only_the_chosen_images(domainnet):
    federation = domainnet(domainnet_classes=345, examples_per_client=4, test_per_client=3)
    assert (federation.classes, sizes(federation)) == (("axe", "bird", "zebra"), {(3, 1, 3)})
    assert len(federation.clients["sketch"].train.store) == 7


@pytest.mark.parametrize("cache_gb", [0, 8])
def test_domainnet_can_skip_missing_and_damaged_images(domainnet, root, cache_gb):
    (root / "domainnet/sketch/bird/0.png").unlink()
    (root / "domainnet/sketch/bird/1.png").write_bytes(b"")
    federation = domainnet(skip_unreadable=True, domainnet_cache_gb=cache_gb)
    assert federation.skipped == ("sketch/bird/0.png", "sketch/bird/1.png")
    assert federation.clients["sketch"].test.labels.tolist() == [1, 1]


def test_absent_domainnet_says_where_to_put_it(tmp_path):
    with pytest.raises(InputError, match=f"not in {tmp_path}/domainnet.*DOMAIN_train.txt"):
        load("domainnet", data_dir=str(tmp_path))
