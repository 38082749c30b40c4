"""In words, everything that a site would send."""

from collections import defaultdict
from collections.abc import Iterator

from unskew.deploy.site import Site
from unskew.engine.exchanges import ScheduledExchange
from unskew.methods.exchange import Part
from unskew.tensors import Tensors, size_in_bytes
from unskew.text import printable, some

_USES = {
    "mean": "which the coordinator averages",
    "sum": "which the coordinator adds up",
    "each": "which the method uses site by site",
}


def preview(site: Site) -> Iterator[str]:
    schedule, data = site.preview.schedule, site.data
    examples = len(data.clients[site.name].train)
    yield f"Site {site.name!r} would send, for the method {site.run_config.settings.method}:"
    yield "\nOn joining"
    yield f"  its input shape {data.spec.shape} and its number of training examples, {examples}"
    yield f"  its class names: {some(data.classes)}"
    if columns := site.description.columns:
        yield f"  its column names: {some(columns)}"
    if sums := site.description.sums:
        for name in [*sums.numbers, *["the label"] * bool(sums.target.examples)]:
            yield printable(f"  the count, mean and variance of {name}, under --share statistics")
        for name, counts in sums.categories.items():
            yield printable(f"  how often {name} is each of these: {some(list(counts), 100)}")
    for step in schedule.steps.values():
        if step is schedule.round:
            yield f"\nEach round, in the exchange {step.name!r}"
            yield "  the mean of each term of the loss, and the number of steps"
            yield "  the size of its validation set, with the metric and the loss on it"
        else:
            yield f"\nOnce, in the exchange {step.name!r}"
        yield from _tensors(site, step)
    yield "\nAt the end"
    yield "  validation scores, and the sizes of its validation and test sets"
    yield "  test scores of its own and the shared model, and a confusion matrix"
    fewest = site.consent.min_count
    yield f"\nCounts below {fewest} are sent as 0, and scores on so few are withheld."
    if any(step.exchange.measure for step in schedule.steps.values()):
        yield f"The method measures no class with fewer than {fewest} training examples."


def _tensors(site: Site, step: ScheduledExchange) -> Iterator[str]:
    by_part: dict[Part, Tensors] = defaultdict(dict)
    for name, part in site.preview.parts(step.name).items():
        by_part[part][name] = site.preview.replies[step.name][name]
    for part, tensors in by_part.items():
        count = f"{len(tensors)} tensor{'s' * (len(tensors) > 1)}"
        if site.consent.covers(part):
            flag = f", under --share {part.consent}" if part.consent else ""
            yield f"  {count} of {size_in_bytes(tensors) / 1e6:.3f} MB, {_USES[part.reduce]}{flag}:"
            yield from (f"    {name} {list(value.shape)}" for name, value in tensors.items())
        else:
            flag = f"--share {part.consent}{'' if part.optional else ', which it needs to join'}"
            yield f"  not sent without {flag}: {count}"
            yield from (f"  - {name} {list(value.shape)}" for name, value in tensors.items())
