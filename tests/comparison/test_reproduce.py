import csv
import json
from pathlib import Path
from statistics import mean, stdev

import pytest
from toy import images, save_npz, vectors

import unskew
from unskew.config.layers import gather, override
from unskew.research.protocol import BUILT_IN, is_edited_copy, read_protocol
from unskew.workflows.choose_settings import choose_settings

MACHINE = {"workers": 1, "device": "cpu"}


@pytest.fixture
def protocol(tmp_path):
    source = save_npz(tmp_path / "data", vectors([40] * 3))
    path = tmp_path / "mine.toml"
    path.write_text(f"""
        title = "Mine"
        note = "Read with care."
        quick.rounds = 1
        [settings]
        rounds = 2
        metric = "accuracy"
        diagnostics = false
        compare = {{ methods = ["fedavg", "local"], seeds = 2 }}
        [benchmarks.plain]
        source = '{source}'
        published.fedavg = "12.34 ± 0.56"
        [benchmarks.swept]
        source = '{source}'
        settings.compare = {{ methods = ["fedavg"], seeds = 1 }}
        sweep.clients_per_round = [1, 3]
        curves = ["validation_loss"]
    """)
    return path


def test_published_and_measured_values_stand_side_by_side(tmp_path, protocol):
    done = unskew.reproduce(protocol, out=tmp_path / "out", **MACHINE)
    own = [100 * row["own"] for row in done.comparisons["plain"].rows[:2]]
    assert stdev(own) > 0
    table = done.tables[0]
    assert table["columns"] == ["method", "published", "measured", "seeds"]
    half = 100 * done.comparisons["plain"].summary["methods"]["fedavg"]["own"]["interval"]
    assert half > 12.706205 * stdev(own) / 2**0.5  # Student's t for 2 seeds, and the test's noise
    assert table["rows"][0] == ["fedavg", "12.34 (0.56)", f"{mean(own):.2f} ± {half:.2f}", "2"]
    assert table["rows"][1][:2] == ["local", "-"]

    curves, sweep = json.loads((tmp_path / "out/report.json").read_text())["sweeps"]
    scores = [done.comparisons[f"swept-{count}"].rows[0]["own"] for count in (1, 3)]
    assert sweep["series"] == {"fedavg": {"x": [1, 3], "y": scores}}
    assert curves["title"] == "swept of fedavg"
    lines = {label: series["x"] for label, series in curves["series"].items()}
    assert lines == {"swept-1": [1, 2], "swept-3": [1, 2]}
    assert "12.34" in (tmp_path / "out/report.html").read_text()

    rounds = []
    again = unskew.reproduce(protocol, out=tmp_path / "out", callback=rounds.append, **MACHINE)
    assert (rounds, again.tables) == ([], done.tables)


@pytest.mark.parametrize(
    ("given", "marked"),
    [
        ({"methods": ["local"], "seeds": 1}, False),
        ({"config": "checkpoint_seconds = 5"}, False),
        ({"quick": True}, True),
        ({"lr": 0.001}, True),
        ({"config": "methods.fedavg.lr = 0.001"}, True),
    ],
)
def test_every_table_of_a_changed_protocol_says_so(tmp_path, protocol, given, marked):
    if "config" in given:
        (tmp_path / "config.toml").write_text(given["config"])
        given = {"config": tmp_path / "config.toml"}
    done = unskew.reproduce(protocol, out=tmp_path / "out", only="swept", **given, **MACHINE)
    assert ["changed" in table["note"] for table in done.tables] == [marked] * 2


def test_benchmarks_run_one_by_one_gather_in_one_folder(tmp_path, protocol):
    out = tmp_path / "out"
    plain = unskew.reproduce(protocol, out=out, only="plain", **MACHINE)
    swept = unskew.reproduce(protocol, out=out, only="swept", **MACHINE)
    results, curves = (
        list(csv.DictReader((out / name).read_text().splitlines()))
        for name in ("results.csv", "curves.csv")
    )
    comparisons = plain.comparisons | swept.comparisons
    assert [(row["benchmark"], float(row["own"])) for row in results] == [
        (label, row["own"]) for label, each in comparisons.items() for row in each.rows
    ]
    assert {row["data"] for row in results} == {"data"}
    sweep = [(row["x"], row["y"]) for row in curves if row["x_label"] == "clients_per_round"]
    assert sweep == [("1", results[4]["own"]), ("3", results[5]["own"])]
    html = (out / "report.html").read_text()
    assert "12.34" in html and html.count("Read with care.") == 1
    with pytest.raises(unskew.InputError, match="would overwrite"):
        unskew.reproduce("ablation", out=out)


def test_a_folder_with_other_results_is_left_alone(tmp_path, protocol):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(unskew.InputError, match="would overwrite"):
        unskew.reproduce(protocol, out=tmp_path, **MACHINE)
    with pytest.raises(unskew.InputError, match="reproduction would overwrite"):
        unskew.reproduce(protocol, out=tmp_path / "results.csv", **MACHINE)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_the_alexnet_block_runs_on_other_data_without_published_values(tmp_path):
    done = unskew.reproduce(
        "domainnet",
        out=tmp_path,
        only="alexnet-10",
        quick=True,
        source=images((20, 20)),
        methods=["fedbn"],
        rounds=1,
        **MACHINE,
    )
    assert done.tables[0]["columns"] == ["method", "figure", "a", "b", "mean", "seeds"]
    assert [row[:2] for row in done.tables[0]["rows"]] == [["fedbn", "measured"]]


@pytest.mark.parametrize("table", [path.stem for path in BUILT_IN.glob("*.toml")])
def test_built_in_protocols_hold_valid_settings_for_every_published_method(table):
    protocol = read_protocol(table)
    for benchmark in protocol.benchmarks.values():
        values = override(override(protocol.settings, benchmark.settings), protocol.quick)
        methods = values.pop("compare")["methods"]
        assert set(benchmark.published) <= set(methods)
        for method in methods:
            settings = choose_settings(values | {"method": method}).settings
            is_textbook = method in ("fedavg", "fedprox", "fedgen", "fedbn")
            assert settings.trains_part or settings.reestimate != is_textbook


def test_unknown_names_are_refused(tmp_path):
    with pytest.raises(unskew.InputError, match="Did you mean 'verification'"):
        unskew.reproduce("verifcation", out=tmp_path)
    with pytest.raises(unskew.InputError, match="Did you mean 'dsprites'"):
        unskew.reproduce("verification", out=tmp_path, only="sprites")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('title = "Mine"', "", "The setting title is missing"),
        ("source =", "# source =", "The setting benchmarks.plain.source is missing"),
        ("curves =", "curve =", "Unknown setting 'benchmarks.swept.curve'.*mean 'curves'"),
        ("[1, 3]", "[3, 3]", "benchmarks.swept.sweep = .*different values"),
        ("[1, 3]", "[1, -3]", "clients_per_round = -3"),
        ("settings.compare =", "settings.roundz = 1\nsettings.compare =", "mean 'rounds'"),
        ("published.fedavg", "published.fedavgg", "unknown method 'fedavgg'.*mean 'fedavg'"),
        ("quick.rounds = 1", 'extends = "mine.toml"', "mine.toml extends itself"),
        ('"12.34 ± 0.56"', "[1]", r"Setting benchmarks.plain.published.fedavg = \[1\]"),
    ],
)
def test_a_fault_in_a_protocol_is_named_before_anything_runs(tmp_path, protocol, old, new, message):
    protocol.write_text(protocol.read_text().replace(old, new))
    with pytest.raises(unskew.InputError, match=message):
        unskew.reproduce(protocol, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_extends_follows_the_whole_chain(tmp_path):
    benchmark = 'title = "Mine"\nbenchmarks.one.source = "demo"\n'
    (tmp_path / "base.toml").write_text(f'extends = "curves"\nsettings.rounds = 7\n{benchmark}')
    (tmp_path / "top.toml").write_text(f'extends = "base.toml"\n{benchmark}')
    settings = read_protocol(tmp_path / "top.toml").settings
    assert (settings["rounds"], settings["clients"], settings["backbone"]) == (7, 20, "tiny")


def test_an_edited_copy_does_not_pass_for_a_built_in_protocol(tmp_path):
    text = (BUILT_IN / "verification.toml").read_text()
    for rounds, edited in ((200, False), (2, True)):
        (tmp_path / "copy.toml").write_text(text.replace("rounds = 200", f"rounds = {rounds}"))
        assert is_edited_copy(read_protocol(tmp_path / "copy.toml")) == edited


def test_a_reproduction_marks_what_lacks_a_seed(tmp_path, protocol):
    options = {"only": "swept", "seeds": 2, "shard": (1, 2), **MACHINE}
    done = unskew.reproduce(protocol, out=tmp_path / "out", **options)
    own = 100 * done.comparisons["swept-1"].rows[0]["own"]
    half = 100 * done.comparisons["swept-1"].summary["methods"]["fedavg"]["own"]["interval"]
    assert done.tables[0]["rows"] == [["fedavg", "-", f"{own:.2f} ± {half:.2f}*", "1"]]
    assert done.tables[0]["note"].endswith("* fedavg has 1 of 2 seeds (own). It is not ranked.")
    curves = csv.DictReader((tmp_path / "out/curves.csv").read_text().splitlines())
    assert {row["series"] for row in curves} == {"swept-1*", "swept-3*", "fedavg*"}


def test_a_flag_does_not_flatten_a_sweep(tmp_path, protocol):
    done = unskew.reproduce(protocol, out=tmp_path / "out", clients_per_round=2, **MACHINE)
    steps = {label: each.rows[0]["steps"] for label, each in done.comparisons.items()}
    one = steps["swept-1"]
    assert steps == {"plain": 2 * one, "swept-1": one, "swept-3": 3 * one}


def test_an_interrupted_sweep_has_a_report(tmp_path, protocol):
    def stop_at_the_second_point(_):
        if (tmp_path / "out/swept-1/results.csv").exists():
            raise KeyboardInterrupt

    options = {"only": "swept", "callback": stop_at_the_second_point, **MACHINE}
    with pytest.raises(KeyboardInterrupt):
        unskew.reproduce(protocol, out=tmp_path / "out", **options)
    assert list(unskew.report(tmp_path / "out").numbers["comparisons"]) == ["swept-1", "swept-3"]


@pytest.mark.parametrize(("absent", "shown"), [("", "2.5"), (', d = "4"', "-")])
def test_a_published_mean_stands_only_over_the_same_clients(tmp_path, protocol, absent, shown):
    cells = f'{{ a = "1", b = "2", c = "3", mean = "2.5"{absent} }}'
    protocol.write_text(
        f"per_client = true\n{protocol.read_text()}".replace('"12.34 ± 0.56"', cells)
    )
    options = {"only": "plain", "methods": ["fedavg"], "seeds": 1, **MACHINE}
    (table,) = unskew.reproduce(protocol, out=tmp_path / "out", **options).tables
    assert table["rows"][1] == ["fedavg", "published", "1", "2", "3", shown, "-"]


@pytest.mark.parametrize(("short", "peers"), [(False, 64), (True, 1)])
@pytest.mark.parametrize("method", ["dfl-paper", "transfer-alone"])
def test_the_paper_has_all_its_peers_unless_it_is_shortened(method, short, peers):
    file = Path(__file__).parents[2] / "benchmarks/short.toml"
    (values,) = (
        read_protocol("ablation")
        .configs("colored-mnist", False, gather(file, {}) if short else {})
        .values()
    )
    assert values["methods"][method]["peers"] == peers
