"""The model card that goes with an exported file."""

from collections.abc import Iterator, Sequence

from unskew.evaluation.estimate import CROSS_VALIDATION, Estimate, beats_a_constant
from unskew.evaluation.rule import Rule
from unskew.reporting.blocks import Table
from unskew.reporting.disclosure import FEWEST_SHOWN, shown_performance
from unskew.reporting.formats import escaped, markdown
from unskew.reporting.sections.operating_points import rates_table
from unskew.runs.answers_file import best_known, named_points, read_answers, unmet_sensitivities
from unskew.runs.trained import StoredRun
from unskew.serving.description import preprocessing, provenance
from unskew.tasks import TASKS

ROUGH = 50
"""Fewer held-out patients say little about a model's probabilities."""


def model_card(stored: StoredRun, client: str | None, rule: Rule, outputs: list[str]) -> str:
    """Like a report, it says nothing of a group of fewer than five patients."""
    whose = "The shared model" if client is None else f"The model of {client}"
    origin = [[k.replace("_", " "), str(v)] for k, v in provenance(stored).items() if v is not None]
    meanings = {name: _meaning(name, rule, stored.classes) for name in outputs}
    parts = [
        f"# {escaped(whose)}",
        escaped(f"Its task is {stored.spec.task}, with the outputs {', '.join(stored.classes)}."),
        "## Input",
        "\n".join(f"- {escaped(step)}" for step in preprocessing(stored, client)),
        "## Output",
        "\n".join(f"- `{name}`: {escaped(meaning)}" for name, meaning in meanings.items()),
        "## Performance",
        *(_over_sites(stored) if client is None else _at_site(stored, client, rule)),
        "## Origin",
        markdown(Table("How it was made", ["what", "value"], origin)),
        "## Limits",
        "These figures come from the sites' own data. They do not hold for another "
        "population, device or prevalence, and the file does not warn of unfamiliar inputs as "
        "`unskew predict` does. The model has not been validated for clinical use.",
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _meaning(output: str, rule: Rule, classes: Sequence[str]) -> str:
    if output == "mask":
        return "For each pixel of the input, 0 for the background, or a class counted from 1."
    if output == "probabilities" and rule.kind.has_masks:
        return "As (batch, row, column, class), and not calibrated. Resize these for a finer mask."
    if output == "probabilities":
        if not rule.strangeness:
            return "They are not calibrated."
        is_rough = len(rule.strangeness) < ROUGH
        return f"They are {'only roughly ' * is_rough}calibrated for the site."
    if output == "label":
        form = "The number of the class." if rule.kind.is_single_label else "True for each label."
        points = (
            f"{point['class']} is named from a probability of {point['threshold']:.4g} on, for a "
            f"sensitivity of {point['sensitivity']:g}."
            for point in named_points(rule, classes)
        )
        return " ".join([form, *points])
    if output == "logits":
        is_label = rule.kind.is_single_label and not rule.thresholds
        return "The highest is the label." if is_label else "The scores before any threshold."
    if output == "risk":
        return "The logarithm of the hazard, less that of an average patient."
    if output.startswith("survival_"):
        return f"The probability of no event by the time {output.partition('_')[2]}."
    return "The prediction, in the label's units."


def _over_sites(stored: StoredRun) -> Iterator[str]:
    scores = {name: stored.results[name]["shared"] for name in TASKS[stored.spec.task].shown}
    rows = [[name.replace("_", " "), f"{v:.4g}"] for name, v in scores.items() if v is not None]
    yield markdown(Table("Mean test score of the sites that trained", ["metric", "score"], rows))


def _at_site(stored: StoredRun, client: str, rule: Rule) -> Iterator[str]:
    if rule.thresholds == stored.rule(client).thresholds:
        yield from _measured(stored, client)
    else:
        yield (
            "The run's figures are for another operating point, so they are left out. To measure "
            "this one, give `unskew evaluate` new examples and the same `--sensitivity`."
        )
    points = {"operating_points": named_points(rule, stored.classes)}
    yield from map(escaped, unmet_sensitivities(client, points, FEWEST_SHOWN))


def _measured(stored: StoredRun, client: str) -> Iterator[str]:
    estimate = stored.results["clients"][client].get("estimate")
    if estimate and estimate["score"] is not None and estimate["groups"] >= FEWEST_SHOWN:
        yield _in_words(estimate, stored.results["metric"])
    performance = read_answers(stored.folder.client(client)) or {}
    if not (shown := shown_performance(best_known(performance))):
        yield "This run has no test figures for the site."
        return
    rows = [
        [name.replace("_", " "), f"{value:.4g}", f"{shown['always'][name] or 0:.4g}"]
        for name, value in shown["scores"].items()
        if value is not None
    ]
    title = f"On {shown['examples']:,} examples"
    yield markdown(Table(title, ["metric", "the model", "a constant answer"], rows))
    yield from map(markdown, rates_table("By class", shown))


def _in_words(estimate: Estimate, metric: str) -> str:
    how = "By cross-validation" if estimate["by"] == CROSS_VALIDATION else "On the test split"
    said = f"{how}, its {metric.replace('-', ' ')} at the site is {estimate['score']:.3f}"
    if interval := estimate["interval"]:
        said += f", with a 95% interval of {interval[0]:.3f} to {interval[1]:.3f}"
    others = {"Training alone": estimate["alone"], "A constant answer": estimate["constant"]}
    said += "." + "".join(f" {k} scores {v:.3f}." for k, v in others.items() if v is not None)
    if not beats_a_constant(estimate):
        said += " **The model cannot be told from a constant answer.**"
    return said
