"""A mean over fewer seeds or sites is marked, and decides nothing."""

import numpy as np
import pytest
from toy import QUICK, train, vectors

import unskew
from unskew.analysis.summary import summarise
from unskew.cli.printing.comparisons import print_comparison
from unskew.cli.printing.runs import print_test_scores
from unskew.errors import Diverged
from unskew.reporting.pages import read_page
from unskew.research import comparison
from unskew.runs.score_warnings import score_warnings, weak_spots


def row(method, own, seed=0, hold_out="", without=()):
    figures = {"own": own, "worst": None, "shared": None, "unseen": None}
    left_out = {"own": list(without)}
    return {"method": method, "seed": seed, "hold_out": hold_out, "left_out": left_out, **figures}


def site(test_counts):
    rng = np.random.default_rng(test_counts)

    def part(counts):
        y = np.repeat(range(3), counts)
        return (rng.normal(size=(len(y), 3)) + 2 * np.eye(3)[y]).astype(np.float32), y

    return {"train": part([20] * 3), "validation": part([5] * 3), "test": part(test_counts)}


@pytest.mark.parametrize(
    ("second", "covered"),
    [
        ([], "1 of 2 seeds"),
        ([row("lucky", None, 1)], "1 of 2 seeds"),
        ([row("lucky", 0.9, 1, without="b")], "no score from b"),
    ],
)
def test_a_baseline_that_lacks_something_is_not_the_best(second, covered):
    rows = [row("plain", 0.5), row("plain", 0.6, 1), row("lucky", 0.9), *second]
    summary = summarise(rows, {"plain", "lucky"})
    lucky = summary["methods"]["lucky"]
    assert summary["best_baseline"] == "plain"
    assert (lucky["partial"], lucky["ranked"], lucky["difference"]) == (
        {"own": covered},
        False,
        None,
    )


def test_a_seed_that_lacks_a_hold_out_is_not_whole():
    rows = [row("fedavg", 0.5, hold_out="a")]
    summary = summarise(rows, {"fedavg"}, [(0, "a"), (0, "b")], ["dfl"])
    assert summary["best_baseline"] is None
    assert [each["partial"]["own"] for each in summary["methods"].values()] == [
        "0 of 2 runs",
        "1 of 2 runs",
    ]


def test_a_client_that_no_method_can_score_is_named_and_the_rest_are_compared():
    rows = [row("fedavg", 0.5, without="b"), row("dfl", 0.75, without="b")]
    dfl = summarise(rows, {"fedavg"})["methods"]["dfl"]
    assert (dfl["partial"], dfl["difference"]["mean"]) == ({"own": "no score from b"}, 0.25)


def test_a_diverged_seed_shows_in_the_table_and_the_report(tmp_path, monkeypatch, capsys):
    def carry_on(folder, run_config, *rest):
        if run_config.settings.seed == 0:
            raise Diverged("The loss is not finite.")
        really_carry_on(folder, run_config, *rest)

    really_carry_on = comparison.carry_on
    monkeypatch.setattr(comparison, "carry_on", carry_on)
    with pytest.warns(unskew.UnskewWarning, match="left out"):
        done = unskew.compare(vectors(), out=tmp_path, methods=["local"], seeds=2, **QUICK)
    print_comparison(done.summary)
    printed = capsys.readouterr().out
    assert f"{100 * done.rows[0]['worst']:.1f}*" in printed
    assert "* local has 1 of 2 seeds (own, worst). It is not ranked." in printed
    numbers, page = read_page(tmp_path)
    assert (done.summary["best_baseline"], numbers["verdict"]) == (None, None)
    assert page.headline == "No method has all of its scores, so none is ranked"


def test_a_run_names_the_client_whose_auroc_is_undefined(tmp_path, capsys):
    source = {"a": site([5, 5, 5]), "b": site([9, 0, 0])}
    with pytest.warns(unskew.UnskewWarning, match="no test auroc for b"):
        results = train(tmp_path, source, method="fedavg", metric="auroc").results
    assert results["left_out"]["auroc"] == {"own": ["b"], "worst": ["b"], "shared": ["b"]}
    print_test_scores(results)
    printed = capsys.readouterr().out
    assert f"{100 * results['clients']['a']['auroc']:.1f}*" in printed
    assert printed.count("*") == 7 and printed.endswith("that score from b.\n")
    page = read_page(tmp_path)[1]
    assert page.headline.endswith("at the sites that have a score")
    assert page.warnings[0].startswith("There is no test auroc for b")


def test_a_member_that_sent_no_scores_is_left_out(tmp_path):
    results = train(tmp_path, method="local").results
    left_out = weak_spots(results, ["a", "b", "gone"], {})["left_out"]
    assert left_out["accuracy"] == {"own": ["gone"], "worst": ["gone"]}


@pytest.mark.parametrize(("metric", "warns"), [("balanced-accuracy", True), ("accuracy", False)])
def test_a_balanced_score_on_single_examples_is_flagged(tmp_path, recwarn, metric, warns):
    source = {"enough": site([9, 3, 3]), "scarce": site([9, 9, 2])}
    run = train(tmp_path, source, method="fedavg", metric=metric)
    said = [str(each.message) for each in recwarn if "one or two" in str(each.message)]
    assert run.results["rare_test_classes"] == ["scarce"]
    assert ["of scarce rests" in each for each in said] == [True] * warns
    assert read_page(tmp_path)[0]["warnings"] == said


def test_a_loss_far_above_a_uniform_guess_warns_without_a_report(tmp_path):
    source = {"a": site([5, 5, 5])}
    x, y = source["a"]["validation"]
    source["a"]["validation"] = 20 * x, (y + 1) % 3
    with pytest.warns(unskew.UnskewWarning, match="far above the 1.1 of a uniform guess"):
        results = train(tmp_path, source, method="fedavg").results
    for last, expected in ((2.1, []), (2.3, ["divergence"])):
        history = [{"validation_loss": 9.0}, {"validation_loss": last}]
        assert list(score_warnings(results | {"validation_loss": 1.0}, history, 3)) == expected
