"""How training went, and its convergence in the terms of DFL's theorem."""

from collections.abc import Collection, Mapping

from unskew.metrics import PARTIAL
from unskew.reporting import charts
from unskew.reporting.blocks import Figure, Topic
from unskew.reporting.stored import Json
from unskew.reporting.wording import MARKED, capitalised, metric_name

COSTS = {"round": "Round", "seconds": "Seconds", "megabytes": "Megabytes sent and received"}
GRADIENT = {
    "gradient_norm": ("Gradient of the global objective", "‖∇f‖"),
    "running_mean": ("Its running mean", "Mean of ‖∇f‖ so far"),
    "drift": ("Site drift", "Distance from the server's weights"),
}
INFORMATION = {
    "separation_moment": ("Between a site's two branches", "Mean of ‖∇Is‖²"),
    "alignment_moment": ("Between local and global invariant branches", "Mean of ‖∇Ic‖²"),
}


def topics(numbers: Json) -> list[Topic]:
    return [_progress(numbers), _losses(numbers)]


def convergence_topics(numbers: Json) -> list[Topic]:
    colours = charts.colours_of(numbers["methods"])

    def topic(title: str, text: str, quantities: dict[str, tuple[str, str]]) -> Topic:
        figures = []
        for key, (heading, axis) in quantities.items():
            curves = _by_method(numbers, "convergence", key)
            figures += _figure(heading, curves, colours, axis, log=True)
        return Topic(title, text, figures)

    gradient = (
        "f is the mean of the sites' cross-entropies. Its gradient is over the averaged weights, "
        "with each site's private ones as they stand; DFL's theorem bounds the running mean. It "
        "is measured on a small fixed sample, so it levels off above zero. Drift is how far a "
        "round of local training moves those weights, and shrinks with the learning rate."
    )
    information = (
        "The theorem assumes that these second moments stay bounded. Steady growth is a bad sign."
    )
    return [
        topic("Gradient and drift", gradient, GRADIENT),
        topic("Gradients of the mutual information", information, INFORMATION),
    ]


def _figure(
    title: str,
    curves: Mapping[str, Json],
    colours: Mapping[str, str],
    y_label: str,
    x: str = "round",
    scale: float = 1,
    log: bool = False,
) -> list[Figure]:
    """One figure, or none if there is nothing to draw."""
    series = []
    for label, curve in curves.items():
        mean, low, high = ([scale * v for v in curve[key]] for key in ("mean", "low", "high"))
        if any(curve[x]):  # `pooled` and `local` send nothing
            name = label + PARTIAL * curve["partial"]
            series.append(charts.Line(name, colours[label], curve[x], mean, (low, high)))
    return [Figure(title, charts.lines(series, COSTS[x], y_label, log))] if series else []


def _by_method(numbers: Json, group: str, key: str) -> dict[str, Json]:
    return {label: m[group][key] for label, m in numbers["methods"].items() if key in m[group]}


def progress_figures(numbers: Json, costs: Collection[str]) -> list[Figure]:
    colours, metric = charts.colours_of(numbers["methods"]), metric_name(numbers["metric"])
    figures = []
    for key, name, unit, scale in [
        ("validation", metric, " (%)", 100),
        ("validation_loss", "loss", "", 1),
    ]:
        curves = _by_method(numbers, "curves", key)
        for x in costs:
            heading = f"{capitalised(name)} by {x}"
            figures += _figure(heading, curves, colours, f"Validation {name}{unit}", x, scale)
    return figures


def _progress(numbers: Json) -> Topic:
    text = "On validation data."
    if any(method["runs"] > 1 for method in numbers["methods"].values()):
        text += " A line is the mean over seeds, and its band spans the lowest to the highest."
    if any(c["partial"] for m in numbers["methods"].values() for c in m["curves"].values()):
        text += f" {MARKED}"
    # Time and traffic tell something only beside another method's.
    costs = list(COSTS) if len(numbers["methods"]) > 1 else ["round"]
    return Topic("Progress", text, progress_figures(numbers, costs))


def _losses(numbers: Json) -> Topic:
    """A figure for each phase that has several terms, and one for all the other methods."""
    losses = {label: method["losses"] for label, method in numbers["methods"].items()}
    plain = {n: next(iter(terms.values())) for n, terms in losses.items() if len(terms) == 1}
    figures = _figure("Methods with one term", plain, charts.colours_of(losses), "Loss")
    for label in [label for label in losses if label not in plain]:
        phases: dict[str, dict[str, Json]] = {}
        for name, curve in losses[label].items():
            phase, _, term = name.partition("/")
            phases.setdefault(phase, {})[term.replace("_", "-")] = curve
        colours = charts.colours_of(dict.fromkeys(t for p in phases.values() for t in p))
        for phase, terms in phases.items():
            figures += _figure(f"{label}, {phase} phase", terms, colours, "Loss")
    text = "On training data, each with its weight, averaged over a round's steps and sites."
    return Topic("Loss terms", text, figures)
