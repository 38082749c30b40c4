"""What a run, an evaluation, an adaptation and an assessment say when they end."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unskew.cli.printing.tables import (
    headings,
    in_units,
    print_filled,
    print_table,
    score_cells,
    switches,
)
from unskew.evaluation.estimate import CROSS_VALIDATION, Estimate, beats_a_constant, estimate_of
from unskew.evaluation.performance import worst_class
from unskew.metrics import PARTIAL, mean_of_defined, metric_key
from unskew.reporting.wording import (
    UNDEFINED,
    assessment_rows,
    calibration_rows,
    counted,
    in_range,
    metric_name,
    percent,
    rate_in_range,
    structure_rows,
    subgroup_rows,
    verdict_sentence,
)
from unskew.runs.answers_file import best_known, read_answers
from unskew.runs.folder import REPORT, RunFolder
from unskew.tasks import TASKS
from unskew.text import printable, some

if TYPE_CHECKING:
    from unskew.workflows.assess import Assessment
    from unskew.workflows.run import Run

Json = Mapping[str, Any]


def print_run(run: "Run") -> None:
    print_headline(run.path, run.results)
    print_test_scores(run.results)
    print("\n" + printable(f"Run: {run.path}"))
    mention_report(run.path)


def mention_report(folder: Path) -> None:
    if (folder / REPORT).exists():
        print(printable(f"Report: {folder / REPORT}"))


def print_headline(path: Path, results: Json) -> None:
    """How good each site's model is, and against what."""
    folder, metric = RunFolder(path), results["metric"]
    estimates = {name: estimate_of(s, metric) for name, s in results["clients"].items()}
    answers = {name: read_answers(folder.client(name)) for name in estimates}
    known = {name: best_known(each) for name, each in answers.items() if each}
    rows = [_row(name, each, known.get(name)) for name, each in estimates.items()]
    mean = {
        key: percent(mean_of_defined(each[key] for each in estimates.values()))
        for key in ("score", "alone", "constant")
    }
    if any(each["alone"] is None and each["score"] is not None for each in estimates.values()):
        mean["alone"] = UNDEFINED  # it would be of other sites than the score
    means = ["mean", "", mean["score"], mean["alone"], "", mean["constant"], ""]
    columns = ["site", "scored", metric_name(metric), "alone", "gain", "constant"]
    print_filled([*columns, "worst class"], rows, [means] * (len(rows) > 1))
    intervals = ", with 95% intervals" * any(each["interval"] for each in estimates.values())
    print("\n" + printable(f"In %{intervals}, {_method(estimates)}."))
    if useless := [name for name, each in estimates.items() if not beats_a_constant(each)]:
        print(printable(f"No better than a constant answer, beyond chance: {some(useless)}."))
    if asked := folder.read_config().get("sensitivity", ()):
        print("The scores are those at the thresholds, which give up specificity for sensitivity.")
    for name in asked:
        _print_rates(name, {site: each["classes"].get(name) for site, each in known.items()})


def print_test_scores(results: Json) -> None:
    """Every metric over the sites, for their own models and for the shared one."""
    task, left_out = results["task"], results["left_out"]
    kinds = [
        kind
        for kind in ("own", "worst", "shared", "unseen")
        if kind == "own" or results[metric_key(results["metric"])][kind] is not None
    ]
    summary = []
    for kind in kinds:
        scores = {metric: results[metric][kind] for metric in TASKS[task].shown}
        partial = [metric for metric, lacking in left_out.items() if kind in lacking]
        summary.append([kind, *score_cells(scores, task, partial)])
    on = switches(results)
    stage = f"round {results['selected_round']} of {results['rounds']}"
    stage = stage if results["rounds"] else "without rounds"
    method = results["method"] + f" ({on})" * (on != UNDEFINED)
    stage = "adapted" if results.get("adapted") else stage
    tested = sum(each["test"] or 0 for each in results["clients"].values())
    if all(results[metric]["own"] is None for metric in TASKS[task].shown):
        print(f"\n{method}, {stage}. No site has enough test patients to tell their scores.")
    else:
        print(f"\nScores {in_units(task)} on the {tested} test examples alone. {method}, {stage}.")
        print_table(["model", *headings(task)], summary)
        print("own is the mean of the sites' own models, and worst the worst of them.")
    if privacy := results.get("privacy"):
        print(
            "The shared model is private at epsilon {epsilon:g} and delta {delta:g}, for each "
            "{unit}. Own models and scores are not, so a real site keeps them.".format(**privacy)
        )
    lacking = {name for each in left_out.values() for kind in kinds for name in each.get(kind, [])}
    if lacking:
        print(f"{PARTIAL} Over fewer sites, for lack of that score from {some(sorted(lacking))}.")


def print_evaluation(scores: Json, whose: str) -> None:
    task, sites = scores["task"], scores["clients"]
    rows = [[name, s["examples"], *score_cells(s, task)] for name, s in sites.items()]
    means = ["mean", "", *score_cells(scores["mean"], task, scores["left_out"])]
    print_table(["site", "examples", *headings(task)], rows, [means] * (len(rows) > 1))
    print(f"\nScores {in_units(task)} of {whose}.")
    if scores["left_out"]:
        print(f"{PARTIAL} Over fewer sites, since some have no such score.")
    for name, each in sites.items():
        if sentences := [*_change(each["since_training"]), *_drift(each["drift"])]:
            print(printable(f"{name}: {' '.join(sentences)}"))
    for columns, *cells in (structure_rows(sites), subgroup_rows(sites), calibration_rows(sites)):
        if cells:
            print()
            print_table(columns, [[*map(printable, row)] for row in cells])
    for name in scores["thresholds"]:
        _print_rates(name, {site: s["rates"].get(name) for site, s in sites.items()})
    if any(each["trained_on"] is None for each in sites.values()):
        print("Whether the run trained on these examples cannot be told from this folder.")


def print_adaptation(client: str, scores: Json, task: str) -> None:
    if "unlabelled" in scores:
        kept = "Kept the shared model, since there was no clear offset"
        done = {None: "Re-estimated statistics", True: "Centred the model", False: kept}
        print(f"{done[scores.get('centred')]} on {scores['unlabelled']} unlabelled examples.")
        return
    rounds = f" for {scores['personal_rounds']} rounds" * bool(scores["personal_rounds"])
    if scores.get("kept_shared"):
        print(
            f"Kept the shared model: on {scores['train']} labelled examples it does not clearly "
            "trail what the run's sites scored. To train it anyway, pass --rounds."
        )
    else:
        print(f"Trained on {scores['train']} labelled examples{rounds}.")
    if not scores["test"]:
        print("None was kept for testing: score the model on others with `unskew evaluate`.")
        return
    models = {client: scores, "shared": scores["shared"]}
    print()
    print_table(
        ["model", *headings(task)], [[n, *score_cells(s, task)] for n, s in models.items() if s]
    )
    print(f"\nScores {in_units(task)} on {scores['test']} test examples.")


def print_assessment(assessment: "Assessment") -> None:
    columns, *rows = assessment_rows(assessment.clients)
    print_table(columns, rows)
    print(f"\nTest {assessment.metric} in %, over {counted(assessment.splits, 'split')}.\n")
    for name, site in assessment.clients.items():
        print(printable(verdict_sentence(name, site)))
    mention_report(assessment.path)


def _change(found: Json | None) -> Iterator[str]:
    if found and not found["same_classes"]:
        yield "Other classes were scored in training, so no change is given."
    elif found:
        low, high = found["interval"] or (0, 0)
        verdict = "a fall" if high < 0 else "a rise" if low > 0 else "which may be chance"
        yield (
            f"Its {found['metric'].replace('-', ' ')} was {percent(found['then'])} in training, "
            f"and has changed by {in_range(found['change'], found['interval'], '+')}, {verdict}."
        )


def _drift(found: Json | None) -> Iterator[str]:
    if found and not found["drifted"]:
        yield "The inputs show no drift."
    elif found:
        moved = [f"{name} by {shift:+.1f}" for name, shift in found["moved"].items()]
        yield f"The inputs have drifted, and {found['unusual']:.0%} are unusual, where 5% were."
        yield from [f"In deviations, the means have moved: {some(moved, 5)}."] * bool(moved)


def _print_rates(name: str, by_client: Mapping[str, Json | None]) -> None:
    """What each site's threshold for one class gives."""
    shown = ("sensitivity", "specificity", "referred")
    rows = [
        [site, *(rate_in_range((r or {}).get(key)) for key in shown)]
        for site, r in by_client.items()
    ]
    if rows:
        print("\n" + printable(f"At the threshold for {name}, in %:"))
        print_table(["site", *shown], rows)


def _row(name: str, found: Estimate, performance: dict[str, Any] | None) -> list[str]:
    score, alone = found["score"], found["alone"]
    gain = None if score is None or alone is None else score - alone
    worst = performance and worst_class(performance)
    return [
        name,
        str(found["examples"]),
        in_range(score, found["interval"]),
        percent(alone),
        in_range(gain, found["gain_interval"], "+"),
        percent(found["constant"]),
        f"{worst[0]} {percent(worst[1]['value'])}" if worst else UNDEFINED,
    ]


def _method(estimates: Mapping[str, Estimate]) -> str:
    tested = [name for name, each in estimates.items() if each["by"] != CROSS_VALIDATION]
    if len(tested) == len(estimates):
        return "on the test split"
    but = f", but on the test split at {some(tested)}" * bool(tested)
    return f"by cross-validation of each site's examples{but}"
