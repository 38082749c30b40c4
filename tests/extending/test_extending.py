"""Each addition is one file or class, which trains, predicts and deploys with no other change."""

import json
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
import torch
from deploy.consortium import assert_equal
from deploy.post import Study, quiet
from extending import counts, traces
from toy import QUICK, save_npz, vectors

import unskew
from unskew import deploy
from unskew.deploy.transports import CARRIERS, Carrier


def counted(seed=0):
    rng, sites = np.random.default_rng(seed), {}
    for name in "abc":
        x = rng.normal(size=(150, 3)).astype(np.float32)
        sites[name] = x, rng.poisson(np.exp(1 + 0.7 * x[:, 0]))
    return sites


def write_traces(root, seed=0, shuffled=False):
    """One class has a quick rhythm in its first lead."""
    rng = np.random.default_rng(seed)
    for number in range(240):
        trace = rng.normal(0, 0.3, (2, 16))
        trace[0] += (number % 2) * (-1.0) ** np.arange(16)
        label = ["calm", "quick"][rng.integers(2) if shuffled else number % 2]
        (folder := root / "abc"[number % 3] / label).mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / f"{number}.trace", trace)
    return root


def exported(run, path, x):
    session = onnxruntime.InferenceSession(unskew.export(run, out=path, client="a"))
    return session.run(None, {"input": x})[0]


def test_a_task_trains_predicts_and_exports(tmp_path):
    settings = QUICK | {"rounds": 8, "diagnostics": True}
    run = unskew.train(counted(), out=tmp_path / "run", task=counts.Counts.name, **settings)
    assert run.results["metric"] == "deviance-explained"
    assert run.results["deviance_explained"]["own"] > 0.4
    assert (run.path / "report.html").exists()
    assert run.results["mae"]["worst"] == max(s["mae"] for s in run.results["clients"].values())

    x, y = counted(seed=1)["a"]
    said = [row["count"] for row in unskew.predict(run, x, client="a")]
    scores = unskew.evaluate(run, (x, y), client="a")["mean"]
    assert scores["mae"] == pytest.approx(np.abs(said - y).mean(), rel=1e-4)
    assert run.predict(x, "a") == pytest.approx(said, rel=1e-5)
    assert exported(run, tmp_path / "a.onnx", x)[:, 0] == pytest.approx(said, rel=1e-4)


def test_a_task_without_a_head_is_trained_by_default(tmp_path):
    run = unskew.train(counted(), out=tmp_path, task="counts", diagnostics=False, workers=1)
    assert run.results["method"] == "dfl"
    assert run.results["deviance_explained"]["own"] > 0.4


def test_an_entry_point_makes_a_task_known_to_the_command(tmp_path):
    shutil.copy(counts.__file__, tmp_path / "my_counts.py")
    (about := tmp_path / "my_counts-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-counts\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[unskew.tasks]\ncounts = my_counts\n")
    save_npz(tmp_path / "data", counted())
    command = [sys.executable, "-m", "unskew", "inspect", "data", "--task", "counts", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path))["classes"] == {"count": 450}


def test_ridge_is_refused_for_a_task_with_a_link(tmp_path, monkeypatch):
    monkeypatch.setattr(counts.Counts, "head", "ridge")
    with pytest.raises(unskew.InputError, match="counts has a `link`"):
        unskew.train(counted(), out=tmp_path, task="counts")


@quiet
def test_a_task_deploys(tmp_path):
    study = Study(tmp_path, counted(), task="counts", method="fedavg", rounds=2).run()
    assert_equal(study.weights(), study.simulated())
    real, simulated = (unskew.load(tmp_path / each).results for each in ("study/run", "simulated"))
    assert real["mae"] == simulated["mae"]


def test_an_input_trains_predicts_and_exports(tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="No pretrained backbone takes traces"):
        run = unskew.train(write_traces(tmp_path / "data"), out=tmp_path / "run", workers=1)
    assert unskew.inspect(tmp_path / "data")["input"] == traces.Traces.name
    assert run.results["balanced_accuracy"]["own"] > 0.95

    files = sorted(write_traces(tmp_path / "new", seed=1).glob("a/*/*"))
    rows = list(unskew.predict(run, files, client="a"))
    assert np.mean([r["label"] == f.parent.name for r, f in zip(rows, files, strict=True)]) > 0.95
    x = np.stack([np.loadtxt(file) for file in files]).astype(np.float32)
    wanted = [row["p_calm"] for row in rows]
    assert exported(run, tmp_path / "a.onnx", x)[:, 0] == pytest.approx(wanted, abs=1e-4)


def test_an_inputs_random_labels_score_chance(tmp_path):
    data = write_traces(tmp_path / "data", shuffled=True)
    run = unskew.train(data, out=tmp_path / "run", backbone="native", test_share=0.5, **QUICK)
    assert run.results["balanced_accuracy"]["own"] == pytest.approx(0.5, abs=0.12)


def test_an_inputs_odd_file_is_named(tmp_path):
    data = write_traces(tmp_path / "data")
    np.savetxt(data / "a/quick/zz.trace", np.zeros((2, 9)))
    with pytest.raises(unskew.InputError, match=r"zz\.trace cannot be read.*shape \(2, 9\)"):
        unskew.train(data, out=tmp_path / "run")


@quiet
def test_an_input_deploys(tmp_path):
    study = Study(tmp_path, write_traces(tmp_path / "traces"), method="dfl", rounds=2).run()
    assert_equal(study.weights(), study.simulated())


class NearestMean(unskew.Head):
    name = "nearest-mean"

    def solve(self, totals):
        return torch.cat([totals.means, -totals.means.square().sum(1, keepdim=True) / 2], 1)


@quiet
def test_a_head_is_solved_assessed_and_deployed(tmp_path):
    settings = {"preset": "quick", "config": {"methods": {"dfl-linear": {"head": "nearest-mean"}}}}
    data, shares = vectors((60, 70, 80)), {"validation_share": 0, "test_share": 0}
    study = Study(tmp_path, data, **settings, **shares).run()
    assert_equal(study.weights(), study.simulated())
    x, y = (np.concatenate(part) for part in zip(*data.values(), strict=True))
    means = np.stack([x[y == label].mean(0) for label in range(3)])
    assert study.weights()["shared"]["head.weight"].numpy() == pytest.approx(means, abs=1e-5)

    found = unskew.assess(data, out=tmp_path / "assessed", splits=2, diagnostics=False, **settings)
    assert all(site["alone"] > 0.6 for site in found.clients.values())


class Queues(Carrier):
    def __init__(self, sites):
        self.down, self.up = {site: queue.Queue() for site in sites}, queue.Queue()

    def coordinate(self, coordinator, deployment, connection, overwrite):
        coordinator.run(lambda: nullcontext(self), overwrite)

    def take_part(self, site, kit, key, connection, overwrite):
        while not site.closed:
            request = self.down[site.name].get(timeout=120)
            self.up.put({site.name: site.answer(request)})

    def members(self):
        return set(self.down)

    online = members

    def send(self, site, content, seconds):
        self.down[site].put(content)
        return site

    def receive(self):
        return self.up.get(timeout=120)


def test_a_transport_carries_a_study(tmp_path, monkeypatch):
    monkeypatch.setitem(CARRIERS, "queues", Queues("ab"))
    data = save_npz(tmp_path / "data", vectors())
    kits = deploy.init(tmp_path / "study", sites=["a", "b"], transport="queues")
    with ThreadPoolExecutor() as threads:
        sites = [
            threads.submit(deploy.take_part, k, data, share=["moments"], min_count=1)
            for k in kits.values()
        ]
        (real,) = deploy.coordinate(tmp_path / "study").runs
        assert [site.result().runs[0].clients for site in sites] == [("a",), ("b",)]
    simulated = unskew.train(data, out=tmp_path / "simulated", diagnostics=False, workers=1)
    assert real.results["accuracy"] == simulated.results["accuracy"]
