import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from toy import assert_same, images, save_npz, stored_weights, train, vectors
from typer.testing import CliRunner

import unskew
from unskew.cli import app
from unskew.encoders.backbones import tiny

LINEAR = {"method": "dfl-linear"}
LEAVER = "quitting-clinic"


@pytest.fixture
def sites():
    """The leaver alone has the class `singular`."""
    data = {name: (x, np.array(list("pqr"))[y]) for name, (x, y) in vectors((60, 70, 80)).items()}
    x, y = data.pop("b")
    return data | {LEAVER: (x, np.where(y == "q", "singular", y))}


def assert_same_run(first, second):
    assert_same(stored_weights(first.path), stored_weights(second.path))
    assert first.results | {"seconds": 0} == second.results | {"seconds": 0}


def test_it_equals_a_run_without_the_site_and_keeps_no_trace_of_it(tmp_path, sites):
    source = save_npz(tmp_path / "data", sites)
    whole = train(tmp_path / "whole", source, diagnostics=True, **LINEAR)
    (source / f"{LEAVER}.npz").unlink()
    without = train(tmp_path / "without", source, **LINEAR)
    shutil.rmtree(source)

    result = CliRunner().invoke(
        app, ["forget", str(whole.path), "--site", LEAVER, "--out", str(tmp_path / "new")]
    )
    assert result.exit_code == 0, result.output
    assert_same_run(unskew.load(tmp_path / "new"), without)
    assert (tmp_path / "new" / "report.html").exists()
    for file in (tmp_path / "new").rglob("*"):
        content = file.name.encode() + (file.read_bytes() if file.is_file() else b"")
        assert LEAVER.encode() not in content and b"singular" not in content, file
    assert LEAVER in unskew.load(whole.path).clients


def test_sites_can_leave_one_after_another_from_a_run_on_images(tmp_path):
    save_file(tiny((8, 8, 3), 1).state_dict(), tmp_path / "trunk.safetensors")
    settings = {"backbone": "tiny", "weights": str(tmp_path / "trunk.safetensors"), **LINEAR}
    settings["image_size"] = 8
    data = images((30, 36, 42, 30))
    run = train(tmp_path / "whole", data, hold_out="d", **settings)
    without = train(tmp_path / "without", {"c": data["c"]}, **settings)
    (tmp_path / "trunk.safetensors").unlink()
    for client in "adb":
        run = unskew.forget(run, client=client, out=tmp_path / client)
    x = torch.rand(4, 3, 8, 8)
    assert_same([run.model("c")(x), run.model()(x)], [without.model("c")(x), without.model()(x)])


@pytest.mark.parametrize("method", ["dfl", "fedavg"])
def test_a_trained_run_cannot_forget(tmp_path, method):
    run = train(tmp_path / "run", method=method, rounds=1)
    with pytest.raises(unskew.InputError, match=f"trained in rounds of {method}.*Train again"):
        unskew.forget(run, client="a", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_refusals_name_their_cause(tmp_path):
    run, new = train(tmp_path / "run", vectors((60, 60, 60)), **LINEAR), tmp_path / "new"
    with pytest.raises(unskew.InputError, match="no site 'z'"):
        unskew.forget(run, client="z", out=new)
    with pytest.raises(unskew.InputError, match="Choose another --out"):
        unskew.forget(run, client="a", out=run.path, overwrite=True)
    adapted = unskew.adapt(run, vectors(seed=4)["a"], client="n", out=tmp_path / "adapted")
    with pytest.raises(unskew.InputError, match="Forget a site there"):
        unskew.forget(adapted, client="n", out=new)
    single = train(tmp_path / "single", vectors((60,)), **LINEAR)
    with pytest.raises(unskew.InputError, match="only site"):
        unskew.forget(single, client="a", out=new)

    features = run.path / "clients" / "b" / "features.f32"
    features.write_bytes(features.read_bytes()[:-24])
    with pytest.raises(unskew.InputError, match=r"features\.f32"):
        unskew.forget(run, client="a", out=new)
    shutil.rmtree(features.parent)
    with pytest.raises(unskew.InputError, match="lacks the private folders of b"):
        unskew.forget(run, client="a", out=new)
    assert not new.exists()
    assert unskew.forget(run, client="b", out=new).clients == ("a", "c")
