"""The answer: which method is best, by how much, and which sites gain."""

from unskew.analysis.summary import KINDS, explain_partial
from unskew.metrics import PARTIAL
from unskew.metrics.uncertainty import verdict_of
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Table, Topic
from unskew.reporting.disclosure import counts_table
from unskew.reporting.numbers import FEWEST_SEEDS
from unskew.reporting.stored import Json
from unskew.reporting.wording import (
    MARKED,
    PAIRED,
    PLUS_MINUS,
    UNDEFINED,
    amount,
    counted,
    metric_name,
    percent,
    with_interval,
)

MOST_NAMED_CLIENTS = 24
MEANINGS = {
    "own": "each site's model on its own test data",
    "worst": "the lowest of those",
    "shared": "the model that a stranger gets",
    "unseen": "that model on held-out sites",
}


def headline(numbers: Json) -> str:
    verdict, metric = numbers["verdict"], metric_name(numbers["metric"])
    if verdict is None:
        if any(m["scores"] and m["scores"]["partial"] for m in numbers["methods"].values()):
            return "No method has all of its scores, so none is ranked"
        return "No test scores to compare yet" if _unfinished(numbers) else "Training has finished"
    best, lead = verdict["best"], verdict["lead"]
    scores = numbers["methods"][best]["scores"]
    where = " at the sites that have a score" * ("own" in scores["partial"])
    if lead is None:
        return f"{best} reaches {percent(scores['own']['mean'])}% test {metric}{where}"
    if percent(lead["mean"]) == "0.0":
        return f"{best} and {verdict['runner_up']} are level{where}"
    standing = "is best here" if verdict["supported"] else "leads"
    gap = f"{percent(lead['mean'])} points ahead of {verdict['runner_up']}"
    return f"{best} {standing}, {gap}{where}"


def answer(numbers: Json) -> list[str]:
    sentences = [
        f"{label} has not finished: it has done {method['rounds']['done']} of "
        f"{method['rounds']['planned']} rounds."
        for label, method in _unfinished(numbers).items()
    ]
    if (verdict := numbers["verdict"]) is None:
        return sentences
    best, lead = numbers["methods"][verdict["best"]], verdict["lead"]
    if lead is None:
        worst = percent(best["scores"]["worst"]["mean"])
        sentences.append(f"That is the mean over sites; the worst gets {worst}%.")
        if len(numbers["methods"]) == 1:
            sentences.append(
                "To set it against other methods or training alone, use unskew compare."
            )
    elif verdict["supported"] is None:
        seeds = counted(verdict["seeds"], "seed")
        sentences.append(f"With {seeds} that may be luck; run {FEWEST_SEEDS} or more to find out.")
    else:
        low, high = (100 * (lead["mean"] + side * lead["interval"]) for side in (-1, 1))
        support = "support" if verdict["supported"] else "do not establish"
        sentences.append(
            f"The seeds and the test examples {support} a lead: its 95% interval runs from "
            f"{low:+.1f} to {high:+.1f} points of test {metric_name(numbers['metric'])}."
        )
    gains = {name: c["gain"]["mean"] for name, c in best["clients"].items() if c["gain"]}
    if gains:
        least = min(gains, key=gains.__getitem__)
        fate = "gains least" if gains[least] > 0 else "fares worst"
        sentences.append(
            f"With {verdict['best']}, {sum(gain > 0 for gain in gains.values())} of "
            f"{counted(len(gains), 'site')} do better than by training alone; {least} {fate} "
            f"({100 * gains[least]:+.1f})."
        )
        if verdicts := [v for client in best["clients"].values() if (v := _verdict(client))]:
            sentences.append(
                f"Beyond what chance explains, joining helps {verdicts.count('helps')} of them "
                f"and hurts {verdicts.count('hurts')}."
            )
    return sentences


def topics(numbers: Json) -> list[Topic]:
    counts = counts_table(numbers["test_counts"], numbers["classes"])
    return [methods_topic(numbers), _clients_topic(numbers), Topic("Test examples", tables=counts)]


def methods_topic(numbers: Json) -> Topic:
    scored = {n: m for n, m in numbers["methods"].items() if m["scores"] and m["scores"]["own"]}
    if not scored:
        return Topic("Methods")
    scores = {label: method["scores"] for label, method in scored.items()}
    order = sorted(scores, key=lambda n: (not scores[n]["ranked"], -scores[n]["own"]["mean"]))
    methods, metric = [scored[n] for n in order], f"Test {metric_name(numbers['metric'])}"
    columns = {
        "method": order,
        **{
            kind: [with_interval(scores[n][kind], kind in scores[n]["partial"]) for n in order]
            for kind in KINDS
        },
        "seeds": [str(m["scores"]["seeds"]) for m in methods],
        "seconds": [amount(m["cost"]["seconds"]) for m in methods],
        "MB": [amount(m["cost"]["megabytes"], 1) for m in methods],
        "with": [_switches(m) for m in methods],
    }
    kinds = [kind for kind in KINDS if any(m["scores"][kind] for m in methods)]
    note = "; ".join(f"{kind}: {MEANINGS[kind]}" for kind in kinds) + "."
    if any(m["scores"]["own"]["interval"] is not None for m in methods):
        note += f" {PLUS_MINUS} {PAIRED}"
    note += "".join(f" {PARTIAL} {sentence}" for sentence in explain_partial(scores))
    marked = {label: label + PARTIAL * ("own" in scores[label]["partial"]) for label in order}
    own = {marked[label]: scores[label]["own"] for label in order}
    usual = charts.colours_of(numbers["methods"])
    colours = {marked[label]: usual[label] for label in order}
    draw = charts.intervals(own, colours, f"{metric} (%)")
    figures = [Figure("Each site's own model", draw, 0.8 + 0.4 * len(own))] * (len(own) > 1)
    return Topic("Methods", "", figures, [Table.of(f"{metric} by method (%)", columns, note)])


def _clients_topic(numbers: Json) -> Topic:
    methods = {label: m["clients"] for label, m in numbers["methods"].items() if m["clients"]}
    names = sorted({name for clients in methods.values() for name in clients})
    if not names:
        return Topic("Sites")

    def column(label: str, key: str) -> list[float | None]:
        estimates = [methods[label].get(name, {}).get(key) for name in names]
        return [estimate and 100 * estimate["mean"] for estimate in estimates]

    gains = {label: column(label, "gain") for label in methods}
    gains = {label: values for label, values in gains.items() if set(values) != {None}}
    cells = {label: [_client_cell(each.get(n)) for n in names] for label, each in methods.items()}
    for label in gains:
        cells[f"{label} gain"] = [_gain_cell(methods[label].get(name, {})) for name in names]
    title = f"Test {metric_name(numbers['metric'])} by site (%)"
    rows = list(zip(names, *cells.values(), strict=True))
    note = f"A gain is in points, over training alone with the same seed. {PLUS_MINUS} {PAIRED}"
    note *= bool(gains)
    if any(client["partial"] for each in methods.values() for client in each.values()):
        note = f"{note} {MARKED}".strip()
    figures = [_gains_figure(names, gains, numbers["methods"])] if gains else []
    return Topic("Sites", "", figures, [Table(title, ["site", *cells], rows, note)])


def _client_cell(client: Json | None) -> str:
    return percent(client["score"]["mean"]) + PARTIAL * client["partial"] if client else UNDEFINED


def _verdict(client: Json) -> str | None:
    gain = client.get("gain")
    if not gain or gain["interval"] is None:
        return None
    return verdict_of(gain["mean"] - gain["interval"], gain["mean"] + gain["interval"])


def _gain_cell(client: Json) -> str:
    text = with_interval(client.get("gain"), False, "+")
    return f"{text}, {_verdict(client)}" if _verdict(client) else text


def _gains_figure(names: list[str], gains: dict[str, list[float | None]], methods: Json) -> Figure:
    title, axis = "Gain or loss against training alone", "Points"
    colours = charts.colours_of(methods)
    if len(names) <= MOST_NAMED_CLIENTS:
        return Figure(title, charts.dots(names, gains, colours, axis), 1.1 + 0.25 * len(names))
    ranked = {label: sorted(g for g in values if g is not None) for label, values in gains.items()}
    series = [charts.Line(n, colours[n], range(1, len(y) + 1), y) for n, y in ranked.items()]
    return Figure(title, charts.lines(series, "Sites, from the least gain to the most", axis))


def _unfinished(numbers: Json) -> Json:
    return {label: m for label, m in numbers["methods"].items() if m["finished"] < m["runs"]}


def _switches(method: Json) -> str:
    labels = {"reestimate": "own statistics", "restyle": "restyled"}
    return ", ".join(label for key, label in labels.items() if method[key]) or UNDEFINED
