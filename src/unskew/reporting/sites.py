"""The numbers of a single finished run: how good each site's model is, and against what."""

from itertools import chain

from unskew.evaluation.estimate import beats_a_constant, estimate_of
from unskew.metrics import metric_key
from unskew.metrics.uncertainty import verdict_of
from unskew.reporting.disclosure import FEWEST_SHOWN, shown_performance
from unskew.reporting.stored import Json, ReportedRun
from unskew.runs.answers_file import best_known, read_answers, unmet_sensitivities
from unskew.tasks import TASKS


def describe_sites(run: ReportedRun) -> tuple[Json, list[str]]:
    """Also returns a warning for each sensitivity that a site cannot reach."""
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
        "answers": {name: shown for name, each in stored.items() if (shown := _shown(each))},
        "sensitivity": run.config.get("sensitivity", {}),
        "privacy": results.get("privacy"),
    }
    unmet = (unmet_sensitivities(name, each, FEWEST_SHOWN) for name, each in stored.items())
    return numbers, list(chain(*unmet))


def _site(scores: Json, stored: Json, metric: str, metrics: tuple[str, ...]) -> Json:
    found, key = estimate_of(scores, metric), metric_key(metric)
    if found["constant"] is None and found["score"] is not None and stored:
        found = found | {"constant": best_known(stored)["always"].get(key)}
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


def _shown(stored: Json) -> Json | None:
    known = best_known(stored)
    if not (shown := shown_performance(known)):
        return None
    alone = shown_performance(known.get("alone", {}))
    points = [{k: v for k, v in p.items() if k != "examples"} for p in stored["operating_points"]]
    return shown | {
        "operating_points": points,
        "alone": alone and {key: alone[key] for key in ("scores", "classes")},
    }
