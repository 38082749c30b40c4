"""In words, everything that a site would send."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from unskew.deploy.protocol.packets import Description
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.site.site import Site
from unskew.engine.stages.exchange import ExchangeStage
from unskew.methods.exchange import Part
from unskew.tensors import Tensors, size_in_bytes
from unskew.text import printable, some
from unskew.workflows.privacy import unit_of

_USES = {
    "mean": "which the coordinator averages",
    "sum": "which the coordinator adds up",
    "each": "which the method uses site by site",
}
_NOTHING = "only word that the site has done what was asked"
_CONSENTS = {
    None: "the weights of the shared model, as trained here",
    "moments": "each class's count and sum of features, and the features' second moments",
    "extractor": "the weights of this site's specific branch",
}


def preview(site: Site) -> Iterator[str]:
    stages, data, offer = site.preview.stages, site.data, site.next_offer()
    examples = site.examples(offer)
    yield f"Site {site.name!r} would send, for the method {site.run_config.settings.method}:"
    if site.masks:
        yield "Whatever is averaged or added up is masked, so only the total can be read."
    if site.is_private:
        yield from _private_preview(site)
        return
    yield "\nOn joining"
    yield f"  its input shape {data.spec.shape} and its number of training examples, {examples}"
    yield f"  its class names: {some(site.classes or offer.classes)}"
    if columns := () if data.spec.table else data.spec.columns:
        yield f"  its column names: {some(columns)}"
    if sums := site.preview.agrees_on_scale and offer.sums():
        for name in [*sums.numbers, *["the label"] * bool(sums.target.examples)]:
            yield printable(f"  the count, mean and variance of {name}, under --share statistics")
        for name, counts in sums.categories.items():
            yield printable(f"  how often {name} is each of these: {some(list(counts), 100)}")
    for step in stages.exchanges.values():
        if step is stages.rounds:
            yield f"\nEach round, in the exchange {step.name!r}"
            yield "  the mean of each term of the loss, and the number of steps"
            yield "  the size of its validation set, with the metric and the loss on it"
        elif site.preview.parts(step.name):
            yield f"\nOnce, in the exchange {step.name!r}"
        yield from _tensors(site, step)
    yield "\nAt the end"
    yield "  validation scores, and the sizes of its validation and test sets"
    yield "  test scores of its own and the shared model, and a confusion matrix"
    fewest = site.consent.min_count
    yield f"\nCounts of fewer than {fewest} patients are sent as 0, and their scores are withheld."
    if any(step.measures for step in stages.exchanges.values()):
        yield f"The method measures no class with fewer than {fewest} patients in training."
    yield "`unskew deploy review` says this in plain words, on a page that can be signed."


def in_words(site: Site, answers: Iterable[Packet]) -> Iterator[str]:
    """What some answers do hold."""
    lines = (line for answer in answers for line in _held(site, answer))
    yield from (f"  {printable(line)}" for line in dict.fromkeys(lines) or [_NOTHING])
    if site.is_private:
        yield _guarantee(site)


def _held(site: Site, answer: Packet) -> Iterator[str]:
    body, values = answer.body, answer.body.get("values", {})
    if answer.kind == "hello":
        yield f"the input shape {body['shape']}, and the classes {some(body['classes'], 20)}"
        if "masking_key" in body:
            yield "the public half of the key for its masks"
        sums = Description.of(body).sums
        if sums and (
            columns := [
                *sums.numbers,
                *sums.categories,
                *["the label"] * bool(sums.target.examples),
            ]
        ):
            yield f"the counts, means, spreads and common categories of {some(columns, 100)}"
    if answer.kind == "join" and not site.is_private:
        yield f"the number of training examples, {body['examples']}"
    by_consent: dict[tuple[str | None, bool], Tensors] = defaultdict(dict)
    for name, value in answer.tensors.items():
        part = site.schema.stages.exchanges[body["task"]].part_of(name)
        by_consent[part.consent, bool(site.masks) and part.reduce != "each"][name] = value
    for (consent, is_masked), tensors in by_consent.items():
        what = _CONSENTS.get(consent, f"what --share {consent} allows")
        masked = ", masked so that only their sum over all sites can be read" * is_masked
        yield f"{what} ({size_in_bytes(tensors) / 1e6:.3g} MB){masked}"
    if values.get("losses"):
        yield "the mean training loss"
    if "validation" in values:
        yield f"its scores on {values['validation']['count']} validation examples"
    if tested := values.get("test", {}).get("test"):
        yield f"its scores on {tested} test examples, with a confusion matrix for classes"
    if estimate := values.get("test", {}).get("estimate"):
        yield f"its score on {estimate['examples']} examples, alone and joined, with intervals"


def _private_preview(site: Site) -> Iterator[str]:
    """It draws no noise, so it spends nothing."""
    yield "\nOn joining\n  its input shape, and whether its examples are in groups"
    if site.preview.agrees_on_scale:
        yield "  noisy counts, means and spreads of its columns, under --share statistics"
    for step in site.preview.stages.exchanges.values():
        if site.preview.parts(step.name):
            yield f"\nIn the exchange {step.name!r}"
            yield from _tensors(site, step)
    yield f"\n{_guarantee(site)}"


def _guarantee(site: Site) -> str:
    account, unit = site.account(None), unit_of(site.data)
    return (
        f"All of this is private at epsilon {account.epsilon:g} and delta {account.delta:g}, for "
        f"each {unit}. No score and no exact count leaves. The ledger in {account.ledger.folder} "
        f"stands at epsilon {account.ledger.spent():g}."
    )


def _tensors(site: Site, step: ExchangeStage) -> Iterator[str]:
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
