"""What a finished run says first: how good each site's model is, and against what."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.cli.tables import UNDEFINED, percent, print_table
from unskew.evaluation.estimate import CROSS_VALIDATION, Estimate, beats_a_constant, estimate_of
from unskew.evaluation.performance import worst_class
from unskew.metrics import mean_of_defined
from unskew.runs.answers_file import best_known, read_answers
from unskew.runs.folder import RunFolder
from unskew.text import printable, some

Json = Mapping[str, Any]


def print_headline(path: Path, results: Json) -> None:
    folder, metric = RunFolder(path), results["metric"]
    estimates = {name: estimate_of(s, metric) for name, s in results["clients"].items()}
    answers = {name: read_answers(folder.client(name)) for name in estimates}
    known = {name: best_known(each) for name, each in answers.items() if each}
    rows = [_row(name, each, known.get(name)) for name, each in estimates.items()]
    mean = {
        key: percent(mean_of_defined(each[key] for each in estimates.values()))
        for key in ("score", "alone", "constant")
    }
    means = ["mean", "", mean["score"], mean["alone"], "", mean["constant"], ""]
    columns = ["site", "scored", metric.replace("-", " "), "alone", "gain", "constant"]
    table = [[*columns, "worst class"], *rows, *[means] * (len(rows) > 1)]
    kept = [i for i in range(len(means)) if any(row[i] not in ("", UNDEFINED) for row in rows)]
    head, *body = ([row[i] for i in kept] for row in table)
    print_table(head, body[: len(rows)], body[len(rows) :])
    print("\n" + printable(f"In %, with 95% intervals, {_method(estimates)}."))
    if useless := [name for name, each in estimates.items() if not beats_a_constant(each)]:
        print(printable(f"No better than a constant answer, beyond chance: {some(useless)}."))
    if asked := folder.read_config().get("sensitivity", ()):
        print("The scores are those at the thresholds, which give up specificity for sensitivity.")
    for name in asked:
        print_rates(name, {site: each["classes"].get(name) for site, each in known.items()})


def print_rates(name: str, by_client: Mapping[str, Json | None]) -> None:
    """What each site's threshold for one class gives."""
    shown = ("sensitivity", "specificity", "referred")
    rows = [[site, *(_rate((r or {}).get(key)) for key in shown)] for site, r in by_client.items()]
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
        _with_interval(score, found["interval"]),
        percent(alone),
        _with_interval(gain, found["gain_interval"], "+"),
        percent(found["constant"]),
        f"{worst[0]} {percent(worst[1]['value'])}" if worst else UNDEFINED,
    ]


def _method(estimates: Mapping[str, Estimate]) -> str:
    tested = [name for name, each in estimates.items() if each["by"] != CROSS_VALIDATION]
    if len(tested) == len(estimates):
        return "on the test split"
    but = f", but on the test split at {some(tested)}" * bool(tested)
    return f"by cross-validation of each site's examples{but}"


def _rate(rate: Json | None) -> str:
    return _with_interval(rate["value"], rate["interval"]) if rate else UNDEFINED


def _with_interval(value: float | None, interval: Sequence[float] | None, sign: str = "") -> str:
    if value is None:
        return UNDEFINED
    ends = " to ".join(f"{100 * end:{sign}.1f}" for end in interval or ())
    return f"{100 * value:{sign}.1f}" + f" ({ends})" * bool(ends)
