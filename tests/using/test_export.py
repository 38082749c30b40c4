import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from using.sites import probabilities, read_csv, stdout, train, vectors

import unskew
from unskew import InputError, UnskewError


def open_onnx(path):
    session = onnxruntime.InferenceSession(path)
    return session, session.get_modelmeta().custom_metadata_map


def test_onnxruntime_reproduces_a_clients_test_predictions(run, sites, tmp_path):
    stdout("export", run.path, "--site", "porto", "--out", tmp_path / "porto.onnx")
    file = tmp_path / "porto.onnx"
    assert len(list(tmp_path.iterdir())) == 2  # with its card
    assert b"networks.py" not in file.read_bytes()
    session, about = open_onnx(file)
    assert (
        about.items()
        >= {
            "classes": '["benign", "malignant"]',
            "input_shape": "[16, 16, 3]",
            "client": '"porto"',
            "resize": "bilinear",
        }.items()
    )
    recorded = read_csv((run.path / "clients/porto/predictions.csv").read_text())
    pixels = [
        Image.open(sites / row["path"]).resize((16, 16), Image.Resampling.BILINEAR)
        for row in recorded
    ]
    predicted, chosen = session.run(["probabilities", "label"], {"input": np.stack(pixels)})
    assert predicted == pytest.approx(probabilities(recorded), abs=1e-4)
    labels = np.array(json.loads(about["classes"]))[chosen]
    assert labels.tolist() == [row["label"] for row in recorded]


def test_an_export_starts_no_telemetry(vector_run, tmp_path):
    """onnxruntime's telemetry begins by storing an identifier under the home folder."""
    (home := tmp_path / "home").mkdir()
    call = "import sys, unskew; unskew.export(sys.argv[1], out=sys.argv[2])"
    command = [sys.executable, "-c", call, vector_run.path, tmp_path / "shared.onnx"]
    subprocess.run(command, env={"HOME": str(home)}, check=True)
    assert not list(home.rglob("*onnxruntime*"))


def test_the_shared_model_of_vectors(vector_run, tmp_path):
    session, about = open_onnx(unskew.export(vector_run, out=tmp_path / "shared.onnx"))
    assert [about[key] for key in ("classes", "input_shape", "client")] == [
        '["0", "1"]',
        "[4]",
        "null",
    ]
    x, _ = vectors(7, 3)
    (predicted,) = session.run(["probabilities"], {"input": x})
    assert predicted == pytest.approx(probabilities(unskew.predict(vector_run, x)), abs=1e-5)


def test_the_metadata_names_a_tables_columns(tmp_path):
    x, y = vectors(20, 0)
    source = {"a": (pd.DataFrame(x, columns=list("dcba")), y)}
    run = train(source, tmp_path / "run", method="fedavg", width=0.1, rounds=1)
    _, about = open_onnx(unskew.export(run, out=tmp_path / "model.onnx"))
    assert json.loads(about["columns"]) == ["d", "c", "b", "a"]


class Unfaithful(nn.Module):
    def forward(self, x):
        return -x if torch.compiler.is_exporting() else x


def test_a_graph_that_disagrees_is_not_written(tmp_path):
    run = train({"a": vectors(40, 0)}, tmp_path / "run", method="fedavg", backbone=Unfaithful)
    with pytest.raises(UnskewError, match="disagrees with PyTorch"):
        unskew.export(run, out=tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("name", ["model.onnx", "model.card.md"])
def test_no_file_is_replaced_unasked(vector_run, tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(InputError, match=f"{name} already exists.*--overwrite"):
        unskew.export(vector_run, out=tmp_path / "model.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"mine"]
    open_onnx(unskew.export(vector_run, out=tmp_path / "model.onnx", overwrite=True))
    assert (tmp_path / name).read_bytes() != b"mine"


def test_bad_requests_name_the_fix(vector_run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"such as model\.onnx"):
        unskew.export(vector_run, out=vector_run.path / "results.json")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install '\.\[onnx\]'"):
        unskew.export(vector_run, out=tmp_path / "model.onnx")


@pytest.mark.parametrize("part", [{"layers": [2, 3]}, {"lora": 2, "freeze": False}], ids=str)
def test_the_closed_form_with_its_trunk(sites, frozen, tmp_path, part):
    run = train(sites, tmp_path / "run", method="dfl-linear", **frozen | part)
    session, _ = open_onnx(unskew.export(run, client="leeds", out=tmp_path / "leeds.onnx"))
    x = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    (predicted,) = session.run(["probabilities"], {"input": x})
    expected = probabilities(unskew.predict(run, x, client="leeds"))
    assert predicted == pytest.approx(expected, abs=1e-3)
