import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from unskew.config.data import DataSettings
from unskew.data import concatenate, load_federation, load_unlabelled
from unskew.errors import InputError, UnskewWarning

UNSPLIT = {"validation_share": 0, "test_share": 0}
X, Y = np.arange(12.0).reshape(4, 3), np.array([10, 2, 2, 10])


def load(source, client=None, classes=None, **settings):
    return load_federation(source, DataSettings(**settings), client=client, classes=classes)


def content(client):
    return [(part.inputs().tobytes(), part.labels.tolist()) for part in client.splits().values()]


def rows_of(root):
    paths = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    return [(path.as_posix(), path.parts[1], path.parts[0]) for path in paths]


def manifest(root, text):
    (root / "list.csv").write_bytes(text.encode())
    return root / "list.csv"


def test_class_indices_are_global(two_clients):
    federation = load(two_clients, **UNSPLIT)
    train = federation.clients["b"].train
    assert federation.classes == ("cat", "dog", "eel")
    assert train.labels.tolist() == [1] * 10 + [2] * 10
    assert train.names[0] == "b/dog/0.png"
    assert train.inputs().shape == (20, 32, 32, 3)


def test_clutter_and_location_change_nothing(two_clients, write, tmp_path):
    clean = load(two_clients).fingerprint
    write("__MACOSX/a/cat")
    write("a/.ipynb_checkpoints")
    for name in (".DS_Store", "README.txt", "a/cat/._0.png", "a/cat/Thumbs.db"):
        (two_clients / name).write_bytes(b"clutter")
    (two_clients / "a/cat/loop").symlink_to(".")
    assert load(two_clients.rename(tmp_path / "my données")).fingerprint == clean


def test_the_fingerprint_follows_inputs_labels_and_splits(two_clients, write):
    settings = [{}, {"split_seed": 1}, {"image_size": 8}, {"examples_per_client": 5}]
    seen = [load(two_clients, **each).fingerprint for each in settings]
    write("a/cat")
    seen.append(load(two_clients).fingerprint)
    (two_clients / "a/cat/9.png").rename(two_clients / "a/dog/-9.png")
    seen.append(load(two_clients).fingerprint)
    assert len(set(seen)) == 6


def test_a_client_alone_is_the_same_as_among_others(two_clients):
    whole = load(two_clients)
    text = "path,label\n" + "".join(f"{p},{y}\n" for p, y, c in rows_of(two_clients) if c == "b")
    for source in (two_clients, two_clients / "b", manifest(two_clients, text), whole):
        alone = load(source, client="b", classes=whole.classes)
        assert list(alone.clients) == ["b"]
        assert content(alone.clients["b"]) == content(whole.clients["b"])


def test_unknown_clients_and_classes_are_named(two_clients):
    with pytest.raises(InputError, match=r"no site 'c'\. Choose one of: a, b"):
        load(two_clients, client="c")
    with pytest.raises(InputError, match="has the class 'eel'"):
        load(two_clients, classes=["cat", "dog"])


def test_given_splits_are_kept_and_test_labels_touch_nothing_else(root, write):
    for folder, count in {"train/cat": 9, "train/dog": 9, "Test/cat": 1, "Test/dog": 2}.items():
        write(f"a/{folder}", count)
    before = load(root).clients["a"]
    assert list(before.test.names) == ["a/Test/cat/0.png", "a/Test/dog/0.png", "a/Test/dog/1.png"]
    assert set(before.validation.labels) == {0, 1}  # taken from train
    (root / "a/Test/dog/1.png").rename(root / "a/Test/cat/1.png")
    after = load(root).clients["a"]
    assert content(after)[:2] == content(before)[:2]
    assert after.train.rows.tolist() == before.train.rows.tolist()
    assert after.test.labels.tolist() == [0, 0, 1]


def test_a_class_may_be_called_valid(root, write):
    write("a/valid")
    write("a/invalid")
    assert load(root).classes == ("invalid", "valid")


def test_composed_and_decomposed_letters_are_one_class(root, write):
    write("a/caf\u00e9")
    write("b/cafe\u0301")
    assert load(root).classes == ("caf\u00e9",)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["cat", "dog"], "one level too shallow"),
        (["train/cat", "test/cat"], "one level too shallow"),
        (["all/a/cat", "all/b/cat"], "one level too deep"),
        (["a/cat", "b/cat", "b"], r"b/0\.png lies too shallow"),
        (["a/cat", "b/Cat"], "'cat'.*'Cat'.*differ only by letter case"),
        (["a/train/cat", "a/extra/cat"], "'extra' is not a split"),
        (["a/train", "a/test"], "splits with no class folders"),
        (["a/train/cat", "b/test/cat"], "b has no training examples"),
    ],
)
def test_a_wrong_layout_is_explained(root, write, folders, message):
    for folder in folders:
        write(folder)
    with pytest.raises(InputError, match=message):
        load(root)


def test_an_empty_client_is_refused(two_clients):
    (two_clients / "c/cat").mkdir(parents=True)
    with pytest.raises(InputError, match="/c holds no images"):
        load(two_clients)


def test_a_truncated_image_is_named_or_skipped(two_clients):
    path = two_clients / "b/dog/3.png"
    path.write_bytes(path.read_bytes()[:120])
    with pytest.raises(InputError, match=r"b/dog/3\.png cannot be read.*skip-unreadable"):
        load(two_clients)
    skipping = load(two_clients, skip_unreadable=True)
    assert skipping.skipped == ("b/dog/3.png",)
    path.unlink()
    assert content(skipping.clients["b"]) == content(load(two_clients).clients["b"])


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("path,label,client\n", "{p},{y},{c}\n"),
        ("\ufeffPath;LABEL;Client\r\n", "{p};{y};{c}\r\n;;\r\n"),
        ("Our scans, 2024\n\nclient\tnote\tlabel\tpath\n", '{c}\t"x\ny"\t{y}\t{p}\n\n'),
        (" path , label , client ,\r", ' "{root}/{p}" , {y} , {c} ,\r'),
        ("path,label,client,split,group\n", "{backslashes},{y},{c}\n"),
    ],
)
def test_a_manifest_in_any_dialect_equals_the_folder(two_clients, head, line):
    lines = [
        line.format(p=p, y=y, c=c, root=two_clients, backslashes=p.replace("/", "\\"))
        for p, y, c in rows_of(two_clients)
    ]
    file = manifest(two_clients, head + "".join(lines))
    assert load(file).fingerprint == load(two_clients).fingerprint


def test_labels_stay_text(root, write):
    write(".", 3)
    with pytest.warns(UnskewWarning, match="look alike, but are kept apart"):
        federation = load(
            manifest(root, "path,label,client\n0.png,NA,01\n1.png,007,01\n2.png,8,1\n")
        )
    assert (federation.classes, list(federation.clients)) == (("007", "8", "NA"), ["01", "1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label,client\n0.png,x,a\n\ngone.png,x,a", r"row 4: there is no file .*gone\.png"),
        ("path,label,client\n0.png,,a", "row 2: the label is empty"),
        ("path,label,client\n0.png,big, red,a", "row 2 does not fit the header"),
        ('path,client,label\n0.png,a,"x\n1.png,a,y', "row 3 does not fit the header"),
        ("path,label,client,split\n0.png,x,a,holdout", "row 2: 'holdout' is not a split"),
        ("path,label,client\n0.png,x\0,a", "row 2: .* holds a control character"),
        ("path,label,site\n0.png,x,a\n1.png,x,b", "--column site=site"),
        ("path,label,label,client\n", "two `label` columns"),
        ("path,label,client\n", "no rows"),
        ("0.png,x,a", "no `label` column"),
        ("path,label,client,split,group\n0.png,x,a,train,p\n1.png,x,a,test,p", "of one patient"),
    ],
)
def test_a_broken_manifest_is_explained(root, write, text, message):
    write(".", 2)
    with pytest.raises(InputError, match=rf"list\.csv.*{message}"):
        load(manifest(root, text))


def test_a_manifest_must_be_utf8(root, write):
    write(".")
    (root / "list.csv").write_text("path,label,client\n0.png,é,a", "cp1252")
    with pytest.raises(InputError, match="Save it as 'CSV UTF-8'"):
        load(root / "list.csv")


def test_copies_across_given_splits_are_not_tested_on(root, write):
    write("a/train/cat")
    shutil.copytree(root / "a/train", root / "a/test")
    with pytest.warns(UnskewWarning, match=r"a/train/cat/0\.png for a/test/cat/0\.png"):
        assert not len(load(root).clients["a"].test)


def test_vectors_from_files_arrays_and_data_sets_agree(tmp_path):
    import torch

    np.savez(tmp_path / "a.npz", x=X, y=Y)
    data_set = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    sources = [tmp_path, tmp_path / "a.npz", {"a": (X, Y[:, None])}, (X, Y * 1.0), {"a": data_set}]
    for source in sources:
        federation = load(source, client="a", **UNSPLIT)
        train = federation.clients["a"].train
        assert (federation.classes, federation.spec.shape) == (("2", "10"), (3,))
        assert (train.inputs().dtype, train.inputs().tolist()) == (np.float32, X.tolist())
        assert train.labels.tolist() == [1, 0, 0, 1]


def test_arrays_with_their_own_splits():
    client = load({"a": {"test": (X[3:], Y[3:]), "train": (X[:2], Y[:2]), "val": (X[2:3], Y[2:3])}})
    parts = client.clients["a"].splits().values()
    assert [part.inputs()[:, 0].tolist() for part in parts] == [[0, 3], [6], [9]]


def test_a_data_set_that_names_its_classes_keeps_them(two_clients):
    from PIL import Image

    class Folder(list):
        def __init__(self, folder):
            self.classes = sorted(path.name for path in folder.iterdir())
            for path in sorted(folder.rglob("*.png")):
                with Image.open(path) as image:
                    self.append((image.copy(), self.classes.index(path.parent.name)))

    from_memory = load({name: Folder(two_clients / name) for name in "ab"}, **UNSPLIT)
    assert content(from_memory.clients["b"]) == content(load(two_clients, **UNSPLIT).clients["b"])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.where(X == 7, np.nan, X), Y, r"x\[2\] holds NaN"),
        (X, Y[:3], "x has 4 rows and y has 3"),
        (X, np.eye(4), "argmax"),
        (X, [0, 1, np.nan, 0], r"y\[2\] is nan"),
        (X, Y.astype(object), "pickled"),
        (X[:0], Y[:0], "no readable examples"),
        (np.zeros((4, 8, 8, 8)), Y, "3-D data is not supported"),
        (X[:, :2], Y, r"has \(2,\)"),
    ],
)
def test_broken_arrays_are_explained(tmp_path, x, y, message):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "b.npz", x=x, y=y)
    with pytest.raises(InputError, match=rf"b\.npz.*{message}"):
        load(tmp_path)


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 64, 64, 3)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(InputError, match="more than 4 GiB"):
        load(tmp_path)


def test_concatenate_reads_through_to_its_parts():
    clients = load({"a": (X, Y), "b": (-X, Y)}, **UNSPLIT).clients
    a, b = clients["a"].train, clients["b"].train
    joined = concatenate([a.take(slice(1, 3)), a.take(slice(0)), b])
    b.store[3, 0] = 99
    assert joined.inputs(np.array([5, 0, 3, 1]))[:, 0].tolist() == [99, 3, -3, 6]
    assert joined.labels.tolist() == [0, 0, 1, 0, 0, 1]
    assert joined.inputs(slice(0)).shape == (0, 3)


def test_the_arrays_of_an_archive_that_are_not_read_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y, x_test=X, weights=Y)
    with pytest.warns(UnskewWarning, match="ignored: weights, x_test"):
        load(tmp_path)


def test_masked_values_are_refused():
    masked = np.ma.masked_equal(X, 7)
    for data in ((masked, Y), (list(masked), Y), list(zip(masked, Y, strict=True))):
        with pytest.raises(InputError, match="holds masked values"):
            load({"a": data})
    assert load({"a": (np.ma.masked_equal(X, -1), Y)}).spec.shape == (3,)


def test_columns_go_by_name_in_tables_and_in_their_rows():
    table = pd.DataFrame(X, columns=list("uvw"))
    rows = [
        row[list(order)]
        for (_, row), order in zip(table.iterrows(), ["wuv", "vwu"] * 2, strict=True)
    ]
    source = {
        "a": [(table.iloc[i], Y[i]) for i in range(4)],
        "b": (rows, Y),
        "c": list(zip(rows, Y, strict=True)),
        "d": {"train": (table[list("vwu")][:2], Y[:2]), "training": (table[2:], Y[2:])},
    }
    federation = load(source, **UNSPLIT)
    assert federation.spec.columns == ("u", "v", "w")
    assert federation.clients["a"].train.inputs().tolist() == X.tolist()
    assert federation.fingerprint == load(dict.fromkeys("abcd", (table, Y)), **UNSPLIT).fingerprint
    assert load_unlabelled(rows, federation.spec).inputs().tolist() == X.tolist()
    gaps = table.assign(w=np.nan)
    lacking, empty = (
        load({"a": {"train": (table, Y), "test": (test, Y)}}) for test in (table[["u", "v"]], gaps)
    )
    assert lacking.fingerprint == empty.fingerprint
