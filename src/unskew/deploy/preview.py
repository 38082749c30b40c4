"""In words, everything that a site would send."""

from collections.abc import Iterator

from unskew.data.names import some
from unskew.deploy.site import Site
from unskew.tensors import size_in_bytes


def preview(site: Site) -> Iterator[str]:
    consent, schema, data = site.consent, site.preview, site.data
    examples = len(data.clients[site.name].train)
    yield f"Site {site.name!r} would send, for the method {site.run_config.settings.method}:"
    stages = {
        "greet": (
            "On joining",
            f"its input shape {data.spec.shape} and its number of training examples, {examples}",
            f"its class names: {some(data.classes)}",
        ),
        "train": (
            "Each round",
            "the mean of each term of the loss, and the number of steps",
            "the size of its validation set, with the metric and the loss on it",
        ),
        "personalise": (
            "At the end",
            "validation scores once more, and the size of its test set",
            "test scores of its own and the shared model, and a confusion matrix",
        ),
    }
    for task, (when, *values) in stages.items():
        yield f"\n{when}"
        yield from (f"  {line}" for line in values)
        sent = consent.allowed(schema, task)
        if sent:
            yield f"  {len(sent)} tensors, {size_in_bytes(sent) / 1e6:.3f} MB:"
            yield from (f"    {name} {list(value.shape)}" for name, value in sent.items())
        if withheld := len(schema.replies[task]) - len(sent):
            flag = "--share-extractor" if task == "train" else "--share-statistics"
            yield f"  not sent without {flag}: {withheld} tensors"
    yield f"\nCounts below {consent.min_count} are sent as 0, and scores on so few are withheld."
