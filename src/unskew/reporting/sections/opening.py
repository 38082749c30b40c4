"""What a run's report says first: how good is it at each site, and is that better than alone?"""

from collections.abc import Iterator

from unskew.evaluation.estimate import CROSS_VALIDATION
from unskew.metrics import PARTIAL, mean_of_defined
from unskew.reporting.blocks import Card, Fact
from unskew.reporting.charts import class_colours
from unskew.reporting.disclosure import FEWEST_SHOWN
from unskew.reporting.sections.operating_points import (
    MOST_DESCRIBED,
    THRESHOLD_RATES,
    UNSHOWN,
    anchors,
    lacks_classes,
    weakest_first,
)
from unskew.reporting.stored import Json
from unskew.reporting.wording import between, capitalised, counted, metric_name, percent, points
from unskew.tasks import TASKS
from unskew.text import some

MOST_NAMED = 3
MOST_CLASSES = 2
"""On a card. That is both classes of a yes-or-no question."""
JOINING = {
    "helps": ("good", "Joining helps"),
    "hurts": ("bad", "Joining hurts"),
    "unclear": ("plain", "No clear effect of joining"),
}


def scored_sites(numbers: Json) -> Json:
    return {name: site for name, site in numbers["sites"].items() if site["score"] is not None}


def headline(numbers: Json) -> str:
    if not (sites := scored_sites(numbers)):
        private = "This study is private, so each site keeps its own scores"
        return private if numbers["privacy"] else "The models are ready, but have no score"
    useless = [name for name, site in sites.items() if not site["beats_constant"]]
    if len(useless) == len(sites):
        return "The model is no better than a constant answer"
    score, alone = (mean_of_defined(s[key] for s in sites.values()) for key in ("score", "alone"))
    reached = f"{percent(score)}% {metric_name(numbers['metric'])}"
    if len(numbers["clients"]) == 1:
        text = f"At {_named(list(sites))}, the model reaches {reached}"
    elif len(sites) < len(numbers["clients"]):
        text = f"The models average {reached} at the sites that have a score"
    else:
        text = f"The models average {reached}"
    if useless:
        return f"{text}, but are no better than a constant answer at {_named(useless)}"
    is_paired = all(site["alone"] is not None for site in sites.values())
    return f"{text}, against {percent(alone)}% alone" if is_paired else text


def answer(numbers: Json) -> list[str]:
    sites = scored_sites(numbers)
    sentences = [*_joining(numbers, sites), *_how_scored(sites)]
    if numbers["privacy"] and sites:
        sentences.append("The guarantee of privacy does not cover the figures on this page.")
    if numbers["coordinator"]:
        sentences.append(
            f"A site sees its {'own details' if sites else 'scores'} by running unskew report on "
            "its run folder."
        )
    elif not sites:
        sentences.append("A score takes labelled examples that the model was not trained on.")
    return sentences


def _named(sites: list[str]) -> str:
    if len(sites) > MOST_NAMED:
        return counted(len(sites), "site")
    return " and ".join(filter(None, [some(sites[:-1]), some(sites[-1:])]))


def _joining(numbers: Json, sites: Json) -> Iterator[str]:
    verdicts = {name: site["joining"] for name, site in sites.items() if site["joining"]}
    helped, hurt = ([n for n in verdicts if verdicts[n] == each] for each in ("helps", "hurts"))
    if helped:
        yield f"Joining is better than going alone at {_named(helped)}."
    if hurt:
        yield f"Joining is worse than going alone at {_named(hurt)}."
    if "unclear" in verdicts.values():
        start = "Elsewhere, the" if helped or hurt else "The"
        yield f"{start} data cannot tell whether joining is better than going alone."
    if len(sites) > 1 and all(s["alone"] is None for s in sites.values()) and numbers["federated"]:
        yield "This run has no score for going alone; unskew compare measures that."


def _how_scored(sites: Json) -> Iterator[str]:
    tested = [name for name, site in sites.items() if site["by"] != CROSS_VALIDATION]
    if len(tested) < len(sites):
        but = f", but from the test split at {_named(tested)}" * bool(tested)
        yield f"Scores come from cross-validation of each site's examples{but}."
    elif sites:
        yield "Scores come from each site's test split."
    if any(site["interval"] for site in sites.values()):
        yield "Ranges are 95% intervals."


def cards(numbers: Json) -> list[Card]:
    if len(numbers["sites"]) > MOST_DESCRIBED or not scored_sites(numbers):
        return []
    return [_card(name, numbers) for name in numbers["sites"]]


def _card(name: str, numbers: Json) -> Card:
    site, metric = numbers["sites"][name], metric_name(numbers["metric"])
    if site["score"] is None:
        return Card(name, "", "No score", f"Its examples give no {metric}.")
    size = counted(site["examples"], "example")
    if site["groups"] < site["examples"]:
        size += f" in {counted(site['groups'], 'group')}"
    tone, verdict = JOINING.get(site["joining"], ("plain", ""))
    if not site["beats_constant"]:
        tone, verdict = "bad", "No better than a constant answer"
    against = []
    if site["alone"] is not None:
        gain = points(site["score"] - site["alone"])
        against.append(Fact("Going alone", f"{percent(site['alone'])}%"))
        against.append(Fact("Gain", gain, between(site["gain_interval"], "+")))
    if site["constant"] is not None:
        against.append(Fact("A constant answer", f"{percent(site['constant'])}%"))
    groups, note = _what_matters(numbers, numbers["answers"].get(name))
    return Card(
        name,
        size,
        f"{percent(site['score'])}%",
        ", ".join(filter(None, [metric, between(site["interval"])])),
        verdict,
        tone,
        {title: facts for title, facts in (groups | {"Compared with": against}).items() if facts},
        note,
        anchors(numbers).get(name),
    )


def _what_matters(numbers: Json, performance: Json | None) -> tuple[dict[str, list[Fact]], str]:
    """The classes that were given a sensitivity, or else those that are missed most."""
    if performance is None or TASKS[numbers["task"]].has_masks:
        return {}, ""
    if not (task := TASKS[numbers["task"]]).has_classes:
        scores = {"This model": performance["scores"], "Always the mean": performance["always"]}
        if not (metric := task.always_defined):
            return {}, ""
        facts = [Fact(label, f"{each[metric]:.4g}") for label, each in scores.items()]
        name = metric_name(metric)
        title = f"Typical error ({name})" if metric in task.errors else capitalised(name)
        return {title: facts}, ""
    colours, classes = class_colours(numbers["classes"]), performance["classes"]

    def fact(label: str, rate: Json, colour: str | None = None) -> Fact:
        return Fact(label, f"{percent(rate['value'])}%", between(rate["interval"]), colour)

    if asked := numbers["sensitivity"]:
        groups = {
            f"Asked to find {100 * share:g}% of {name}": [
                fact(key.capitalize(), classes[name][key])
                for key in THRESHOLD_RATES
                if classes[name][key]
            ]
            for name, share in asked.items()
            if name in classes
        }
        scarce = some([name for name in asked if name not in classes])
        note = f"It has fewer than {FEWEST_SHOWN} scored examples of {scarce}, so it may miss them."
        return groups, note * bool(scarce)
    weakest = weakest_first(performance)[:MOST_CLASSES]
    title = "Found least often" if len(colours) > MOST_CLASSES else "Share found, by class"
    facts = [fact(name, classes[name]["sensitivity"], colours[name]) for name in weakest]
    if lacks_classes(performance, numbers):
        return {title + PARTIAL: facts}, f"{PARTIAL * bool(facts)} {UNSHOWN}".strip()
    return {title: facts}, ""
