import pytest
from toy import QUICK, vectors

import unskew

RESULTS = """\
benchmark,method,seed,hold_out,metric,own,worst,shared,unseen,baseline
skin_1,fedavg,0,,auroc,0.5,,,0.4,True
skin_1,fedavg,1,,auroc,0.7,,,0.4,True
skin_1,a&b,0,,auroc,0.6,,,0.3,False
skin_1,a&b,1,,auroc,0.8,,,0.3,False
pacs,fedavg,0,,accuracy,0.9,,,,True
pacs,fedavg,1,,accuracy,0.9,,,,True
pacs,a&b,0,,accuracy,0.85,,,,False
pacs,a&b,1,,accuracy,0.85,,,,False
"""


def table(tmp_path, text=RESULTS, **options):
    (tmp_path / "results.csv").write_text(text, "utf-8")
    return unskew.table(tmp_path, **options)


def test_latex_has_means_the_best_in_bold_and_paired_leads(tmp_path):
    lines = table(tmp_path).splitlines()
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r"method & skin\_1 & pacs & mean \\",
        r"\midrule",
        r"fedavg & 60.0 $\pm$ 127.1 & \textbf{90.0 $\pm$ 0.0} & 75.0 \\",
        r"a\&b & \textbf{70.0 $\pm$ 127.1} & 85.0 $\pm$ 0.0 & \textbf{77.5} \\",
        r"\midrule",
        r"lead of a\&b & +10.0 $\pm$ 0.0 & $-$5.0 $\pm$ 0.0 & +2.5 \\",
    ]
    assert "The metric is AUROC, and accuracy on pacs." in lines[2]


def test_a_mean_that_lacks_a_seed_is_marked_and_never_bold(tmp_path):
    text = table(
        tmp_path, RESULTS.replace("skin_1,a&b,0,,auroc,0.6,,,0.3,False\n", ""), format="markdown"
    )
    assert r"| a\&b | 80.0\* | 85.0 ± 0.0 | 82.5\* |" in text
    assert "has 1 of 2 seeds" in text


def test_another_score_has_its_own_best_and_no_mean_over_gaps(tmp_path):
    text = table(tmp_path, score="unseen", format="markdown")
    assert "| fedavg | **40.0 ± 0.0** | \N{EN DASH} | \N{EN DASH} |" in text


def test_results_that_a_spreadsheet_saved_give_the_same_table(tmp_path):
    saved = "\ufeff" + RESULTS.replace(",", ";").replace(".", ",").replace("True", "TRUE")
    assert table(tmp_path, saved.replace("\n", "\r\n")) == table(tmp_path)


def test_comparisons_become_columns_under_their_folders_names(tmp_path):
    done = [
        unskew.compare(vectors(seed=k), out=tmp_path / name, methods=["local"], seeds=1, **QUICK)
        for k, name in enumerate(["heart", "lung"])
    ]
    scores = (each.summary["methods"]["local"]["own"] for each in done)
    cells = " | ".join(f"**{100 * s['mean']:.1f} ± {100 * s['interval']:.1f}**" for s in scores)
    text = unskew.table([each.path for each in done], format="markdown")
    assert "| method | heart | lung | mean |" in text
    assert f"| local | {cells} |" in text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (RESULTS, {"score": "shared"}, "No run has the score"),
        (RESULTS, {"methods": ["fedav"]}, "Did you mean 'fedavg'"),
        (RESULTS + RESULTS.splitlines()[1], {}, "repeats seed 0 of fedavg on skin_1"),
        (RESULTS.replace("0.85", "high"), {}, "no number"),
        (RESULTS.replace("0.85", "nan"), {}, "`own` for seed .* is no number: 'nan'"),
        (RESULTS.replace("0.85", "inf"), {}, "no number"),
        (RESULTS.replace("1,,auroc", ",,"), {}, "a row without a method, seed or metric"),
        (RESULTS.replace("1,,auroc", "1,,r2"), {}, "mix the metrics"),
        ("a,b\n1,2\n", {}, "no `method` column"),
    ],
)
def test_what_makes_no_table_is_refused(tmp_path, text, options, message):
    with pytest.raises(unskew.InputError, match=message):
        table(tmp_path, text, **options)


def test_each_column_keeps_its_own_baseline(tmp_path):
    swapped = RESULTS.replace(",,,,True", ",,,,x").replace(",,,,False", ",,,,True")
    text = table(tmp_path, swapped, format="markdown")
    assert r"the best baseline: fedavg on skin\_1, a\&b on pacs." in text


def test_folders_of_one_name_stay_apart(tmp_path):
    folders = [tmp_path / data / "compare" for data in ("pacs", "skin")]
    for folder in folders:
        folder.mkdir(parents=True)
        lines = [line.partition(",")[2] for line in RESULTS.splitlines()[:3]]
        (folder / "results.csv").write_text("\n".join(lines))
    assert "| pacs/compare | skin/compare |" in unskew.table(folders, format="markdown")


def test_a_weaker_baseline_gets_no_lead(tmp_path):
    rows = [
        f"{m},0,,accuracy,{own},,,\n"
        for m, own in {"local": 0.5, "fedavg": 0.6, "dfl": 0.7}.items()
    ]
    (file := tmp_path / "results.csv").write_text(
        "".join(["method,seed,hold_out,metric,own,worst,shared,unseen\n", *rows])
    )
    lines = unskew.table(file, format="markdown").splitlines()
    assert [line for line in lines if "| lead of" in line] == ["| lead of dfl | +10.0 |"]
