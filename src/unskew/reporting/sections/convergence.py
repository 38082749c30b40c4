"""Convergence, in the terms of DFL's theorem."""

from unskew.reporting import charts
from unskew.reporting.blocks import Topic
from unskew.reporting.sections.curves import by_method, curves_figure
from unskew.reporting.stored import Json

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
    colours = charts.colours_of(list(numbers["methods"]))

    def topic(title: str, text: str, quantities: dict[str, tuple[str, str]]) -> Topic:
        figures = []
        for key, (heading, axis) in quantities.items():
            curves = by_method(numbers, "convergence", key)
            figures += curves_figure(heading, curves, colours, axis, log=True)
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
