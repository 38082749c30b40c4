"""The numbers of a single finished run: how good each site's model is, and against what."""

from unskew.evaluation.estimate import beats_a_constant, estimate_of
from unskew.metrics import metric_key
from unskew.metrics.uncertainty import verdict_of
from unskew.reporting.disclosure import FEWEST_SHOWN, shown_answers
from unskew.reporting.stored import Json, ReportedRun
from unskew.runs.answers_file import best_known, read_answers, unmet_sensitivities
from unskew.tasks import TASKS


def describe_sites(run: ReportedRun) -> tuple[Json, list[str]]:
    """Also returns a warning for each sensitivity that a site cannot promise."""
    results = run.results
    stored = {name: read_answers(run.folder.client(name)) or {} for name in results["clients"]}
    metrics = TASKS[results["task"]].shown
    numbers = {
        "sites": {
            name: _site(scores, stored[name], results["metric"], metrics)
            for name, scores in results["clients"].items()
        },
        "held_out": {
            name: {key: scores.get(key) for key in ("examples", *metrics)}
            for name, scores in results["held_out"].items()
        },
        "answers": {name: shown for name, each in stored.items() if (shown := _answers(each))},
        "sensitivity": run.config.get("sensitivity", {}),
        "privacy": results.get("privacy"),
    }
    return numbers, [
        warning
        for name in stored
        for warning in unmet_sensitivities(name, stored[name], FEWEST_SHOWN)
    ]


def _site(scores: Json, answers: Json, metric: str, metrics: tuple[str, ...]) -> Json:
    found, key = estimate_of(scores, metric), metric_key(metric)
    if found["constant"] is None and found["score"] is not None and answers:
        found = found | {"constant": best_known(answers)["always"].get(key)}
    gain = found["gain_interval"]
    return {
        **found,
        "beats_constant": beats_a_constant(found),
        "joining": verdict_of(*gain) if gain else None,
        "test": {
            "examples": scores["test"],
            **{name: scores.get(name) for name in metrics},
            "shared": (scores["shared"] or {}).get(key),
        },
    }


def _answers(answers: Json) -> Json | None:
    known = best_known(answers)
    if not (shown := shown_answers(known)):
        return None
    alone = shown_answers(known.get("alone", {}))
    points = [{k: v for k, v in p.items() if k != "examples"} for p in answers["operating_points"]]
    return shown | {
        "operating_points": points,
        "alone": alone and {key: alone[key] for key in ("scores", "classes")},
    }
