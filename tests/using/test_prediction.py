import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import toy
from PIL import Image
from safetensors.torch import load_file, save_file
from using.sites import (
    command,
    images,
    probabilities,
    read_csv,
    stdout,
    train,
    vectors,
    write_site,
)

import unskew
from unskew import InputError, UnskewError, UnskewWarning


@pytest.mark.parametrize("which", ["run", "frozen_run"])
@pytest.mark.parametrize("client", ["leeds", "porto"])
def test_predict_reproduces_the_recorded_scores(request, sites, which, client):
    run = request.getfixturevalue(which)
    recorded = read_csv((run.path / "clients" / client / "predictions.csv").read_text())
    paths = [sites / row["path"] for row in recorded]
    scores = run.results["clients"][client]

    def accuracy(rows):
        return np.mean([row["label"] == p.parent.name for row, p in zip(rows, paths, strict=True)])

    own = read_csv(stdout("predict", run.path, *paths, "--site", client))
    assert list(own[0]) == ["path", "label", "confidence", "p_benign", "p_malignant"]
    assert [row["path"] for row in own] == list(map(str, paths))
    assert probabilities(own) == pytest.approx(probabilities(recorded), abs=1e-4)
    assert accuracy(own) == pytest.approx(scores["accuracy"])
    assert accuracy(unskew.predict(run, paths)) == pytest.approx(scores["shared"]["accuracy"])


def test_many_rows_come_in_order_under_one_header(vector_run, tmp_path):
    x, _ = vectors(600, 5)
    np.savez(tmp_path / "new.npz", x=x)
    rows = read_csv(stdout("predict", vector_run.path, tmp_path / "new.npz", "--site", "a"))
    expected = vector_run.model("a")(torch.from_numpy(x)).softmax(1).detach().numpy()
    assert probabilities(rows) == pytest.approx(expected, abs=1e-5)
    assert rows[-1]["path"].endswith("new.npz[599]")


def test_rows_are_computed_as_they_are_asked_for(vector_run):
    rows, seen = unskew.predict(vector_run, vectors(2000, 5)[0]), []
    with torch.nn.modules.module.register_module_forward_hook(lambda _, x, y: seen.append(len(y))):
        next(rows)
    assert set(seen) == {256}
    assert sum(1 for _ in rows) == 1999


def test_a_copy_needs_no_data_weights_file_or_clients(sites, frozen, tmp_path):
    data = shutil.copytree(sites, tmp_path / "data")
    weights = shutil.copy(frozen["weights"], tmp_path)
    run = train(data, tmp_path / "run", **frozen | {"weights": weights, "rounds": 1})
    x, y = images(12, 9)
    expected = list(unskew.predict(run, x))
    copy = shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("clients"))
    for gone in (data, run.path):
        shutil.rmtree(gone)
    (tmp_path / frozen["weights"].name).unlink()

    assert list(unskew.predict(copy, x)) == expected
    assert unskew.adapt(copy, (x, y), client="c", out=tmp_path / "c", rounds=1).clients == ("c",)
    with pytest.raises(InputError, match="'leeds' is private and not in this copy"):
        unskew.predict(copy, x, client="leeds")


def test_an_unreadable_image_stops_predict_unless_skipped(run, sites, tmp_path):
    shutil.copy(sites / "leeds/benign/0020.png", tmp_path / "good.png")
    (tmp_path / "bad.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"bad\.png"):
        unskew.predict(run, tmp_path)
    result = command("predict", run.path, tmp_path, "--skip-unreadable")
    assert [row["path"] for row in read_csv(result.stdout)] == [str(tmp_path / "good.png")]
    assert "skipped: 1" in result.stderr


def test_bad_requests_name_the_fix(run, vector_run, sites):
    x, y = images(4, 0)
    with pytest.raises(InputError, match=r"no site 'leds'. Did you mean 'leeds'"):
        unskew.predict(run, x, client="leds")
    with pytest.raises(InputError, match="device"):
        unskew.predict(run, x, device="tpu")
    with pytest.raises(InputError, match="no labels"):
        unskew.evaluate(run, sites / "leeds/benign")
    with pytest.raises(InputError, match="'cyst', which is not among the known classes"):
        unskew.evaluate(run, (x, ["cyst"] * 4))
    with pytest.raises(InputError, match=r"holds vectors of 3 features.*take vectors of 4"):
        unskew.evaluate(vector_run, (np.ones((4, 3)), [0, 1, 0, 1]))
    with pytest.raises(InputError, match="has no site 'leeds'"):
        unskew.evaluate(run, {"porto": (x, y)}, client="leeds")


def test_evaluate_scores_every_example_with_the_model_asked_for(vector_run):
    source = {"a": vectors(300, 7), "stranger": vectors(50, 8, offset=1)}

    def confusion(site, client):
        x, y = source[site]
        said = vector_run.model(client)(torch.from_numpy(x)).argmax(1).numpy()
        return np.bincount(2 * y + said, minlength=4).reshape(2, 2).tolist()

    shared = unskew.evaluate(vector_run, source)
    own = unskew.evaluate(vector_run, source, client="a")
    assert {name: s["confusion"] for name, s in shared["clients"].items()} == {
        name: confusion(name, None) for name in source
    }
    assert {name: s["confusion"] for name, s in own["clients"].items()} == {
        "a": confusion("a", "a")
    }
    error = shared["clients"]["a"]["calibration_error"]
    assert own["mean"]["calibration_error"] != pytest.approx(error, abs=1e-5)
    accuracies = [np.trace(confusion(name, None)) / len(source[name][1]) for name in source]
    assert shared["mean"]["accuracy"] == pytest.approx(np.mean(accuracies))


def test_evaluate_takes_one_site_that_lacks_a_class(run, tmp_path):
    x, y = images(20, 3)
    write_site(tmp_path, x[1::2], y[1::2])
    (scores,) = json.loads(stdout("evaluate", run.path, tmp_path, "--json"))["clients"].values()
    assert (scores["examples"], scores["auroc"], scores["confusion"][0]) == (10, None, [0, 0])
    table = stdout("evaluate", run.path, tmp_path, "--site", "porto").splitlines()
    assert table[2].split()[:2] == ["porto", "10"]
    assert table[2].split()[5] == "-"
    assert table[-1] == "Scores in % of the model of porto."


def test_evaluate_counts_what_was_trained_on_by_its_pixels(run, sites, tmp_path):
    used = sum(run.results["clients"]["leeds"][split] for split in ("train", "validation"))
    for path in (sites / "leeds").rglob("*.png"):
        copy = tmp_path / "copies" / path.parent.name / f"x{path.stem}.bmp"
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy)
    with pytest.warns(UnskewWarning, match=f"leave out {used} of these 80 examples"):
        (scores,) = unskew.evaluate(run, tmp_path / "copies")["clients"].values()
    assert (scores["trained_on"], scores["examples"]) == (used, 80 - used)
    with warnings.catch_warnings(action="error", category=UnskewWarning):
        assert unskew.evaluate(run, {"leeds": images(8, 99)})["clients"]["leeds"]["trained_on"] == 0


def test_evaluate_says_when_it_cannot_tell_what_was_trained_on(run, sites, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("clients"))
    with pytest.warns(UnskewWarning, match="lacks the records"):
        assert unskew.evaluate(copy, sites)["clients"]["leeds"]["trained_on"] is None


def test_names_stay_in_the_folder_and_out_of_formulas(tmp_path):
    x, y = vectors(60, 0)
    labels = np.array(["=SUM(A1)", "../x"])[y]
    run = train({"../x": (x, labels), "=SUM(A1)": (x + 1, labels)}, tmp_path / "a/run", width=0.1)
    unskew.adapt(run, (x, labels), client="../../../y", out=tmp_path / "a/new", rounds=1)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == ["new", "run"]

    np.savez(tmp_path / "x.npz", x=x)
    text = stdout("predict", tmp_path / "a/new", tmp_path / "x.npz", "--site", "../../../y")
    assert {row["label"] for row in read_csv(text)} == {"'=SUM(A1)", "../x"}
    assert {row["label"] for row in unskew.predict(run, x, client="../x")} == set(labels)


def test_evaluate_takes_a_source_of_test_data_alone(vector_run):
    x, y = vectors(30, 5)
    scores = unskew.evaluate(vector_run, {"a": {"test": (x, y)}}, client="a")
    unsplit = unskew.evaluate(vector_run, {"a": (x, y)}, client="a")
    assert scores["clients"]["a"]["examples"] == 30
    assert scores["clients"]["a"]["confusion"] == unsplit["clients"]["a"]["confusion"]
    assert scores["mean"] == pytest.approx(unsplit["mean"], abs=1e-5)


def test_one_image_is_not_taken_for_a_batch_of_pixel_rows(run):
    pixels = np.zeros((20, 20, 3), np.uint8)
    for image in (pixels, Image.fromarray(pixels[..., 0])):
        with pytest.raises(InputError, match="single image"):
            unskew.predict(run, image)
    assert len(list(unskew.predict(run, pixels[None]))) == 1


def test_the_channels_of_one_tensor_are_not_taken_for_images_unremarked(run):
    with pytest.raises(InputError, match="three grey ones"):
        unskew.predict(run, torch.zeros(3, 20, 20))


def test_predict_labels_every_input_in_a_folder_or_says_why_not(run, tmp_path):
    x, _ = images(3, 0)
    Image.fromarray(x[0]).save(tmp_path / "a", "PNG")
    np.savez(tmp_path / "b.npz", x=x[1:])
    paths = [row["path"] for row in unskew.predict(run, tmp_path)]
    assert paths == [str(tmp_path / name) for name in ("a", "b.npz[0]", "b.npz[1]")]
    (tmp_path / "IM01").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match="IM01 is a damaged or incomplete DICOM"):
        unskew.predict(run, tmp_path)
    (tmp_path / "list.csv").write_text("path,label\na,benign\n")
    (listed,), (alone,) = (unskew.predict(run, tmp_path / name) for name in ("list.csv", "a"))
    assert listed == alone | {"path": "a"}


def test_nan_never_becomes_a_label(vector_run, tmp_path):
    broken = shutil.copytree(vector_run.path, tmp_path / "broken")
    weights = load_file(broken / "shared.safetensors")
    weights["extractor.0.running_var"][0] = -1
    save_file(weights, broken / "shared.safetensors")
    x, y = vectors(10, 5)
    with pytest.raises(UnskewError, match=r"shared model in .*broken gives NaN for the input \[0"):
        next(unskew.predict(broken, x))
    with pytest.raises(UnskewError, match=r"gives NaN for the input a\["):
        unskew.evaluate(broken, {"a": (x, y)})


def test_columns_go_by_name(tmp_path):
    def table(seed, order="wxyz"):
        x, y = vectors(40, seed)
        return pd.DataFrame(x, columns=list("wxyz"))[list(order)], y

    def weights(name, order):
        source = {"a": {"train": table(0), "test": table(1, order)}, "b": table(2, order)}
        run = train(source, tmp_path / name, width=0.1, rounds=1)
        new = unskew.adapt(run, table(3, order), client="c", out=tmp_path / f"{name}-c", rounds=1)
        return run, (new.path / "clients/c/model.safetensors").read_bytes()

    (run, expected), (mixed_run, mixed) = weights("same", "wxyz"), weights("mixed", "zxwy")
    assert mixed == expected
    assert mixed_run.results["clients"] == run.results["clients"]
    x, _ = table(4)
    assert list(unskew.predict(run, x[list("yzwx")])) == list(unskew.predict(run, x.to_numpy()))
    assert unskew.evaluate(run, table(4, "zyxw")) == unskew.evaluate(run, table(4))
    with pytest.raises(InputError, match="lacks the columns z and has the extra columns id"):
        unskew.predict(run, x.rename(columns={"z": "id"}))
    with pytest.warns(unskew.UnskewWarning, match="b.* x"):
        train({"a": table(0), "b": table(1, "wyz")}, tmp_path / "short")


@pytest.mark.filterwarnings("ignore:.*(read at 1[24] bits|nearly black)")
def test_a_model_gets_images_at_the_depth_that_it_was_trained_at(tmp_path):
    def same(first, second):
        return probabilities(first) == pytest.approx(probabilities(second), abs=1e-5)

    def deep(x, bits):
        return (x * ((2**bits - 1) / 255)).round().astype(np.uint16) | 1

    x, y = images(20, 0)
    x[0, 0, 0] = 255
    sites = {"a": (deep(x[:10], 12), y[:10]), "b": (deep(x[10:], 16), y[10:])}
    run = train(sites, tmp_path / "run", backbone="tiny", image_size=16, rounds=1)
    dark = x[:1] // 20
    for client, bits in (("a", 12), ("b", 16), (None, 12)):
        alone = unskew.predict(run, deep(dark, bits), client=client)
        assert same(alone, unskew.predict(run, dark, client=client))
    new = unskew.adapt(run, deep(x, 14), client="c", out=tmp_path / "new")
    assert same(*(unskew.predict(new, each, client="c") for each in (deep(dark, 14), dark)))

    manifest = json.loads((run.path / "run.json").read_text())
    first_format = {"format": 1, "input": {"shape": [16, 16, 3], "interpolation": "bilinear"}}
    (run.path / "run.json").write_text(json.dumps(manifest | first_format))
    dimmed = (deep(x, 12) / 257).round().astype(np.uint8)
    assert same(unskew.predict(run, deep(x, 12)), unskew.predict(run, dimmed))


def test_evaluate_marks_a_mean_that_lacks_a_site(vector_run, tmp_path):
    x, y = vectors(40, 7)
    np.savez(tmp_path / "both.npz", x=x[:20], y=y[:20])
    np.savez(tmp_path / "one-class.npz", x=x[20::2], y=y[20::2])
    left_out = unskew.evaluate(vector_run, tmp_path)["left_out"]
    assert left_out == {"balanced_accuracy": ["one-class"], "auroc": ["one-class"]}
    mean, *notes = stdout("evaluate", vector_run.path, tmp_path).partition("mean")[2].splitlines()
    assert [cell.endswith("*") for cell in mean.split()] == [False, True, False, True, False]
    assert any(note.startswith("* Over fewer sites") for note in notes)


def test_a_sites_copy_of_a_run_knows_what_that_site_trained_on(tmp_path):
    sites = {"a": vectors(60, 0), "b": vectors(60, 1)}
    run = train(sites, tmp_path)
    shutil.rmtree(tmp_path / "clients" / "b")
    with pytest.warns(unskew.UnskewWarning):
        scores = unskew.evaluate(tmp_path, sites["a"], client="a")["clients"]["a"]
    assert scores["trained_on"] == 60 - run.results["clients"]["a"]["test"]


def test_many_inputs_get_the_answers_that_few_get(tmp_path):
    settings = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "rounds": 1}
    run = toy.train(tmp_path, toy.images(), method="fedavg", **settings)
    x, _ = toy.images((300,))["a"]
    many, few = ([row["p_0"] for row in unskew.predict(run, each)] for each in (x, x[-20:]))
    assert many[-20:] == pytest.approx(few, abs=1e-4)
    assert len(many) == 300
