import csv
import importlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from toy import QUICK, train, vectors

import unskew
from unskew.analysis.summary import estimate, summarise

WITH_REPORT = {"methods": ["fedavg"], "diagnostics": True}


def compare(out, source=None, **settings):
    """The comparison, and how many runs it trained."""
    rounds = []
    settings = QUICK | {"methods": ["local", "fedavg"], "seeds": 2, "rounds": 2} | settings
    result = unskew.compare(source or vectors(), out=out, callback=rounds.append, **settings)
    return result, sum(record["round"] == 1 for record in rounds)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    """A finished comparison with its report, for tests to copy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
        return compare(tmp_path_factory.mktemp("one"), seeds=1, **WITH_REPORT)[0]


def test_tables_hold_each_runs_results(tmp_path):
    comparison, trained = compare(tmp_path / "all")
    rows = table(tmp_path / "all/results.csv")
    header = "method,seed,hold_out,metric,own,worst,shared,unseen,steps,seconds,megabytes"
    assert ",".join(rows[0]) == f"{header},rounds,baseline"
    assert [(r["method"], r["seed"]) for r in rows] == [
        (m, s) for m in ("local", "fedavg") for s in "01"
    ]
    assert (trained, len(table(tmp_path / "all/clients.csv")), rows[0]["shared"]) == (4, 8, "")
    alone = unskew.train(
        vectors(), out=tmp_path / "one", method="fedavg", seed=1, **QUICK | {"rounds": 2}
    )
    own = alone.results["balanced_accuracy"]["own"]
    assert float(rows[3]["own"]) == comparison.rows[3]["own"] == own


def test_repeating_reuses_exactly_the_unchanged_runs(tmp_path):
    assert compare(tmp_path)[1] == 4
    assert compare(tmp_path, workers=2)[1] == 0
    assert compare(tmp_path, seeds=3)[1] == 2
    assert compare(tmp_path, method_settings={"fedavg": {"lr": 0.2}})[1] == 2
    assert compare(tmp_path, vectors(seed=1))[1] == 4
    assert compare(tmp_path)[1] == 0


def test_a_change_to_a_methods_code_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = tmp_path / "edited_method.py"
    source.write_text("import unskew\nclass Mine(unskew.Method):\n    pass\n")
    os.utime(source, (1, 1))  # code that is newer than the import of unskew is never reused
    importlib.invalidate_caches()
    module = importlib.import_module("edited_method")
    settings = {"methods": ["fedavg", "edited_method:Mine"], "seeds": 1}
    before, trained = compare(tmp_path / "out", **settings)
    assert (trained, compare(tmp_path / "out", **settings)[1]) == (2, 0)
    source.write_text(source.read_text().replace("pass", "personal_rounds = 1"))
    os.utime(source, (2, 2))
    importlib.reload(module)
    after, trained = compare(tmp_path / "out", **settings)
    # The personal round makes three rounds of steps out of two, so it was the new code that ran.
    assert (trained, 2 * after.rows[1]["steps"]) == (1, 3 * before.rows[1]["steps"])


@pytest.mark.parametrize("name", ["shared.safetensors", "clients/a/model.safetensors"])
def test_a_run_is_not_reused_when_the_weights_of_its_init_have_changed(tmp_path, name):
    for seed in (0, 1):
        train(tmp_path / f"start{seed}", method="fedbn", seed=seed, rounds=1)
    settings = {"methods": ["fedbn"], "seeds": 1, "init": str(tmp_path / "start0")}
    assert [compare(tmp_path / "out", **settings)[1] for _ in range(2)] == [1, 0]
    (tmp_path / "start1" / name).replace(tmp_path / "start0" / name)
    assert compare(tmp_path / "out", **settings)[1] == 1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("results.json", lambda content: content.replace(b'"own": 0', b'"own": 1')),
        ("results.json", None),
        ("shared.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("clients/a/model.safetensors", None),
        ("config.toml", lambda content: content[: content.index(b"rounds")]),
        ("metrics.jsonl", lambda content: b""),
        ("checksums.json", lambda content: b"{}"),
    ],
)
def test_a_damaged_run_is_run_again(tmp_path, one_run, monkeypatch, name, spoil):
    monkeypatch.setattr("unskew.research.comparison.leave_report", lambda folder: None)
    settings = WITH_REPORT | {"seeds": 1}
    shutil.copytree(one_run.path, tmp_path, dirs_exist_ok=True)
    path = tmp_path / one_run.summary["runs"][0]["run"] / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.warns(unskew.UnskewWarning, match=f"starts again.*{name}"):
        again, trained = compare(tmp_path, **settings)
    assert (trained, again.summary) == (1, one_run.summary)
    assert compare(tmp_path, **settings)[1] == 0


def test_a_damaged_checkpoint_does_not_block_a_comparison(tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    settings = {"methods": ["fedavg"], "seeds": 1}
    with pytest.raises(KeyboardInterrupt):
        unskew.compare(vectors(), out=tmp_path, callback=interrupt, **settings, **QUICK)
    next(tmp_path.rglob("server-*")).write_bytes(b"")
    with pytest.warns(unskew.UnskewWarning, match="starts again"):
        assert compare(tmp_path, rounds=3, **settings)[0].finished == 1


@pytest.mark.parametrize(
    "last", ["checksums.json", "clients.csv", "comparison.json", "report.json", "report.html"]
)
def test_repeating_finishes_the_tables_and_the_report(tmp_path, one_run, monkeypatch, last):
    def replace(source, target):
        if Path(target).name == last:
            raise KeyboardInterrupt
        really_replace(source, target)

    really_replace, settings = os.replace, WITH_REPORT
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
    shutil.copytree(one_run.path, tmp_path, dirs_exist_ok=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        compare(tmp_path, **settings)
    assert compare(tmp_path, **settings)[1] == 0
    numbers = json.loads((tmp_path / "report.json").read_text())
    assert numbers["methods"]["fedavg"]["scores"]["seeds"] == 2
    assert "2 runs" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"seeds": 10**6}, "1000"),
        ({"config": {"compare": {"seeds": 10**6}}}, "1000"),
        ({"grid": {"rounds": range(1, 10**12)}}, "10,000"),
        ({"grid": dict.fromkeys(["rounds", "local_steps", "batch_size"], range(2, 999))}, "10,000"),
        ({"shard": (1, 10**9)}, "10,000"),
    ],
)
def test_too_much_is_refused_before_the_data_is_read(tmp_path, settings, limit):
    with pytest.raises(unskew.InputError, match=limit):
        unskew.compare(tmp_path / "no such data", out=tmp_path / "out", **settings)
    with pytest.raises(unskew.InputError, match=limit):
        unskew.reproduce("ablation", out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["compare demo", "reproduce ablation"])
def test_the_command_refuses_too_many_seeds_without_pytorch(tmp_path, command):
    script = "import sys; sys.modules['torch'] = None; from unskew.cli import main; main()"
    words = [*command.split(), "--out", str(tmp_path), "--seeds", "1000000"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "equal to 1000." in done.stderr


def test_tuning_without_validation_data_says_that_it_chooses_nothing(tmp_path):
    with pytest.warns(unskew.UnskewWarning, match="tuning keeps the grid's first"):
        compare(tmp_path, grid={"lr": [0.01, 0.1]}, validation_share=0, dry_run=True)


def test_an_interrupted_comparison_goes_on(tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        unskew.compare(
            vectors(), out=tmp_path, methods=["local"], callback=interrupt, **QUICK | {"rounds": 2}
        )
    comparison, started = compare(tmp_path)
    assert (comparison.finished, started) == (4, 3)


@pytest.mark.parametrize(("search", "tried"), [("grid", 6), ("axes", 4)])
def test_tuning_goes_by_validation_on_the_first_seed(tmp_path, search, tried):
    config = tmp_path / "config.toml"
    config.write_text(f'[compare]\nsearch = "{search}"')
    grid = {"lr": [1e-6, 0.03, 1e30], "local_epochs": [1, 2]}
    with pytest.warns(unskew.UnskewWarning, match="lr=1e.30.* is left out"):
        comparison, _ = compare(tmp_path / "out", methods=["fedavg"], grid=grid, config=config)
    tuning = table(tmp_path / "out/tuning.csv")
    (chosen,) = (row for row in tuning if row["chosen"] == "True")
    assert len(tuning) == tried and {row["seed"] for row in tuning} == {"0"}
    assert float(chosen["validation"]) == max(float(row["validation"] or 0) for row in tuning)
    assert chosen["setting"].startswith("lr=0.03")
    assert [run["setting"] for run in comparison.summary["runs"]] == [chosen["setting"]] * 2
    assert comparison.finished == comparison.planned == tried + 1


def test_tuning_follows_validation_even_where_test_data_says_otherwise(tmp_path):
    x, y = vectors((150,))["a"]
    splits = {"train": (x[:90], y[:90]), "validation": (x[90:120], y[90:120])}
    source = {"a": splits | {"test": (x[120:], (y[120:] + 1) % 3)}}
    compare(tmp_path, source, methods=["local"], seeds=1, rounds=5, grid={"lr": [1e-9, 0.03]})
    idle, trained = table(tmp_path / "tuning.csv")
    own = [unskew.load(tmp_path / row["run"]).results["accuracy"]["own"] for row in (idle, trained)]
    assert own[0] > own[1]
    assert (idle["chosen"], trained["chosen"]) == ("False", "True")


def test_an_ablation_takes_the_tuned_settings_but_for_its_own(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        'compare.tuned_as = { plain = "fedprox", slow = "fedprox" }\n'
        '[methods]\nplain = { method = "fedprox", mu = 0 }\n'
        'slow = { method = "fedprox", lr = 1e-5 }'
    )
    settings = {"methods": ["plain", "fedprox", "slow"], "grid": {"lr": [1e-6, 0.03]}}
    assert compare(tmp_path / "out", config=config, dry_run=True, **settings)[0].planned == 7
    comparison, trained = compare(tmp_path / "out", config=config, **settings)
    assert (trained, comparison.finished) == (7, 7)
    assert {row["method"] for row in table(tmp_path / "out/tuning.csv")} == {"fedprox"}
    used = {}
    for run in comparison.summary["runs"]:
        saved = tomllib.loads((tmp_path / "out" / run["run"] / "config.toml").read_text())
        used[run["method"], run["seed"]] = saved["lr"], saved["methods"]["fedprox"]["mu"]
    expected = {"plain": (0.03, 0), "fedprox": (0.03, 0.01), "slow": (1e-5, 0.01)}
    assert used == {(name, seed): each for name, each in expected.items() for seed in (0, 1)}


def test_an_ablation_of_a_variant_takes_its_fixed_settings_too(tmp_path):
    tables = {"mine": {"method": "fedprox", "lr": 0.007}, "plain": {"method": "fedprox", "mu": 0}}
    config = {"compare": {"tuned_as": {"plain": "mine"}}, "methods": tables}
    comparison, _ = compare(tmp_path, config=config, methods=["mine", "plain"], seeds=1)
    folder = tmp_path / comparison.summary["runs"][1]["run"]
    saved = tomllib.loads((folder / "config.toml").read_text())
    assert (saved["lr"], saved["methods"]["fedprox"]["mu"]) == (0.007, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuned_as": {"local": "dfl"}}, "dfl must be among the methods"),
        ({"tuned_as": {"local": "local"}}, "tuned itself"),
        ({"tuned_as": {"local": "fedavg", "fedavg": "local"}}, "tuned itself"),
        ({"tuned_as": {"locl": "fedavg"}}, "unknown method 'locl'.*local"),
        ({"tuned_as": {"local": "fedavg"}, "grids": {"local": {"lr": [1]}}}, "cannot have a grid"),
    ],
)
def test_impossible_borrowed_tuning_is_refused(tmp_path, options, message):
    with pytest.raises(unskew.InputError, match=message):
        compare(tmp_path, config={"compare": options})


def test_an_option_that_a_follower_lacks_is_traced_to_its_leader(tmp_path):
    options = {"tuned_as": {"fedavg": "fedprox"}, "grids": {"fedprox": {"mu": [0.1, 1]}}}
    with pytest.raises(unskew.InputError, match=r"fedavg is tuned as fedprox.*mu"):
        compare(tmp_path, config={"compare": options}, methods=["fedavg", "fedprox"])


def test_shards_share_the_work_and_give_the_same_table(tmp_path):
    grid = {"lr": [0.01, 0.1]}
    whole, total = compare(tmp_path / "whole", grid=grid)
    first, some = compare(tmp_path / "shared", grid=grid, shard=(1, 2))
    second, others = compare(tmp_path / "shared", grid=grid, shard=(2, 2))
    assert (some, others, total, first.finished) == (2, 4, 6, 2)
    assert second.summary == whole.summary


def test_each_client_is_held_out_in_turn(tmp_path):
    comparison, _ = compare(
        tmp_path, vectors([40] * 3), methods=["fedavg"], seeds=1, hold_out="each"
    )
    assert [row["hold_out"] for row in comparison.rows] == ["a", "b", "c"]
    mean = sum(row["unseen"] for row in comparison.rows) / 3
    # Three hold-outs of one seed are one draw, so only the 120 test examples make the interval.
    noise = pytest.approx(1.96 * (mean * (1 - mean) / 120) ** 0.5, abs=0.025)
    expected = {"mean": pytest.approx(mean), "deviation": None, "interval": noise}
    assert comparison.summary["methods"]["fedavg"]["unseen"] == expected


def test_a_dry_run_writes_nothing_and_foretells_runs_and_disk(tmp_path):
    plan, trained = compare(tmp_path / "out", grid={"lr": [0.01, 0.1]}, dry_run=True)
    assert (plan.planned, trained, (tmp_path / "out").exists()) == (6, 0, False)
    compare(tmp_path / "out", grid={"lr": [0.01, 0.1]})
    used = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert plan.disk_megabytes == pytest.approx(used / 1e6, rel=0.3)


def test_a_named_variant_is_its_method_with_other_settings(tmp_path):
    tables = {"dfl": {"separation": 0}, "no-peers": {"method": "dfl", "peers": 0}}
    comparison, _ = compare(tmp_path, methods=["no-peers"], seeds=1, method_settings=tables)
    run = unskew.load(tmp_path / comparison.summary["runs"][0]["run"])
    assert not [
        term for term in run.history[-1]["losses"] if term.endswith(("transfer", "separation"))
    ]
    assert list(comparison.summary["methods"]) == ["no-peers"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": ["fedavg", "fedvag"]}, "Did you mean 'fedavg'"),
        ({"methods": ["fedavg", "fedavg"]}, "named twice"),
        ({"grid": {"lr": [0.1, -1]}}, "greater than 0"),
        ({"grid": {"seed": [0, 1]}}, "cannot be tuned"),
        ({"grid": {"test_share": [0.1, 0.5]}}, "cannot be tuned"),
        ({"method_settings": {"fedavg": {"metric": "auroc"}}}, "metric is set for fedavg alone"),
        ({"method_settings": {"local": {"hold_out": "a"}}}, "hold_out is set for local alone"),
        ({"config": {"compare": {"grids": {"fedavgg": {"lr": [1]}}}}}, "Did you mean 'fedavg'"),
        ({"method": "fedbn"}, "takes `methods`"),
        ({"shard": (0, 2)}, "count from 1"),
        ({"hold_out": "z"}, "no such site"),
    ],
)
def test_bad_requests_are_refused_before_any_run(tmp_path, settings, message):
    with pytest.raises(unskew.InputError, match=message):
        compare(tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_setting_beats_the_files_grid_and_an_axis_can_be_one_methods(tmp_path):
    config = {"compare": {"grid": {"lr": [0.01, 0.1]}, "grids": {"local": {"lr": [1, 2]}}}}
    assert compare(tmp_path, config=config, dry_run=True)[0].planned == 6
    assert compare(tmp_path, config=config, lr=0.5, dry_run=True)[0].planned == 4
    grid = {"methods.local.lr": [0.01, 0.03, 0.1]}
    assert compare(tmp_path, grid=grid, dry_run=True)[0].planned == 6


def test_a_users_own_table_is_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(unskew.InputError, match="would overwrite"):
        compare(tmp_path)


def test_interval_and_paired_difference_by_hand():
    assert estimate([1, 2, 3]) == pytest.approx({"mean": 2, "deviation": 1, "interval": 2.484138})
    own = {"weak": [0.1, 0.2], "strong": [0.5, 0.7], "ours": [0.6, 0.8], "pooled": [1.0, 1.0]}
    blank = {"hold_out": "", "worst": None, "shared": None, "unseen": None}
    rows = [{"method": m, "seed": s, "own": own[m][s], **blank} for m in own for s in (0, 1)]
    summary = summarise(rows, baselines={"weak", "strong"})
    assert summary["best_baseline"] == "strong"
    # The seeds differ by 0.2, but pairing cancels that.
    assert summary["methods"]["ours"]["difference"] == pytest.approx(
        {"mean": 0.1, "deviation": 0, "interval": 0}
    )
