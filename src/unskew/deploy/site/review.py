"""The page on which a data steward sees and signs what a site would send."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unskew.data import Examples, group_numbers
from unskew.data.identities import patients_in
from unskew.data.scaling import cells_in
from unskew.deploy.site.offer import Offer
from unskew.deploy.site.policy import Policy
from unskew.deploy.site.site import Site
from unskew.deploy.study.folders import Kit
from unskew.engine.stages.exchange import STATISTICS
from unskew.errors import InputError
from unskew.methods.closed_form import MOMENTS
from unskew.methods.exchange import Part
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.reporting.output import from_template
from unskew.runs.storage import write_text

_PARTS = {
    None: "The shared model's weights, as trained on this site's patients",
    MOMENTS: "For each class, the number of examples and the sum of each measurement, and how the "
    "measurements vary together. For a large table, the same of curves and products of its columns",
    STATISTICS: "Averages and spreads of the measurements, over all of this site's patients",
    "extractor": "The weights of this site's own part of the model",
    "prototypes": "For each class, the average of the model's measurements",
    "control": "The direction in which this site's patients pull the model",
}
_COORDINATOR, _EVERYONE = "The coordinator", "The coordinator, and the other sites"


@dataclass(frozen=True)
class Review:
    """What `review` returns.

    Attributes:
        path: The page.
        study: The hash by which a policy approves the study.
        obstacles: Why the site could not take part as things are.
        faults: Any signs that the record of what it has sent was changed.
    """

    path: Path
    study: str
    obstacles: list[str]
    faults: list[str]


class Item(NamedTuple):
    what: str
    patients: int | str
    readers: str


class Value(NamedTuple):
    """One column among the patients of one class."""

    group: str
    column: str
    value: str
    patients: int


def write_review(path: Path, kit: Kit, sites: Sequence[Site], policy: Policy) -> Review:
    """`sites` has one for each method of the study."""
    site, offer = sites[0], sites[0].next_offer()
    obstacles = [*dict.fromkeys(_obstacles(kit, sites, policy))]
    review = Review(path, kit.hash, obstacles, list(site.audit_log.faults()))
    values = [] if site.is_private else list(_values(offer))
    cells = cells_in(offer.train)
    columns = dict.fromkeys(field.column for field in (cells.fields if cells else ()))
    page = from_template(
        "review.html",
        kit=kit,
        site=site,
        offer=offer,
        review=review,
        policy=policy,
        settings=site.run_config.settings,
        account=site.account(None),
        day=datetime.now(UTC).date(),
        methods=[each.run_config.settings.method for each in sites],
        items=[*dict.fromkeys(item for each in sites for item in _items(each, offer))],
        values=values,
        withheld=[]
        if site.is_private
        else [c for c in columns if c not in {v.column for v in values}],
        columns=list(columns or site.data.spec.columns),
    )
    write_text(path, page)
    return review


def _obstacles(kit: Kit, sites: Sequence[Site], policy: Policy) -> Iterator[str]:
    for site in sites:
        allowed = partial(policy.check, kit.name, kit.hash, site.shares_noise)
        for check in (allowed, site.check_consent):
            try:
                check()
            except InputError as error:
                yield str(error)


def _items(site: Site, offer: Offer) -> Iterator[Item]:
    (client,), spec = offer.data.clients.values(), offer.data.spec
    trained, floor = _patients(offer.train), offer.floor.patients
    measured = trained if site.is_private else _patients(offer.visible)
    kind = "a table" if spec.table else spec.input.describe(spec.shape)
    yield Item(f"That the data is {kind}", "", _EVERYONE)
    if not site.is_private:
        yield Item(
            f"The number of training examples, {site.examples(offer):,}", measured, _COORDINATOR
        )
    if site.preview.agrees_on_scale:
        what = "Each column's name, its average and spread or its categories, and its gaps"
        has_cells = spec.table or spec.beside
        what = what if has_cells else "The average and the spread of the label"
        yield Item(what, measured, f"{_COORDINATOR}, who tells the sites the totals")
        if has_cells and not site.is_private:
            what = "For each column of numbers, the averages of up to 50 bands from low to high"
            fewest = f"{max(floor, FEWEST_PATIENTS)} or more a band"
            yield Item(what, fewest, f"{_COORDINATOR}, who tells the sites quantiles of the whole")

    for part in sorted(site.preview.all_parts(), key=repr):
        if site.consent.covers(part) or not part.optional:
            yield Item(_in_words(part), measured if part.consent else trained, _readers(site, part))
    scored = {"validation": client.validation, "test": client.test} if not site.is_private else {}
    for split, examples in scored.items():
        if (patients := _patients(examples)) >= floor:
            what = f"The number of {split} examples, and the models' scores on them"
            what += ", with how often each class was taken for another" * (
                split == "test" and offer.task.is_single_label
            )
            yield Item(what, patients, _COORDINATOR)
    if site.preview.stages.method.final_head and not site.is_private:
        what = "This site's score alone and joined. A fuller assessment leaves only if you send it"
        yield Item(what, sum(map(_patients, client.splits().values())), _COORDINATOR)


def _in_words(part: Part) -> str:
    if part.counts:
        return "Counts of the training examples"
    return _PARTS.get(part.consent, f"What the method calls {part.consent!r}; ask its author")


def _readers(site: Site, part: Part) -> str:
    if part.reduce == "each":
        return f"{_COORDINATOR}, who may pass it on to the other sites"
    if site.masks:
        return "Nobody. The coordinator and the sites get only the total of all sites"
    return f"{_COORDINATOR}. The other sites get the total, from which one other site can tell it"


def _values(offer: Offer) -> Iterator[Value]:
    """Of a table, the figures behind the summaries and the class sums."""
    visible, task, classes = offer.visible.tabular, offer.task, offer.data.classes
    if not (cells := cells_in(visible)):
        return
    sums, patients = offer.sums(), group_numbers(visible)
    for name, rows in zip(classes, task.marked(visible.truth, len(classes)).T, strict=True):
        group = name if task.has_classes else "everyone"
        for field, values in zip(cells.fields, cells[visible.rows[rows]].T, strict=True):
            is_filled = ~np.isnan(values)
            if field.levels is None and field.column in sums.numbers and is_filled.any():
                count = patients_in(patients[rows][is_filled])
                mean, spread = values[is_filled].mean(), values[is_filled].std()
                yield Value(group, field.column, f"average {mean:.4g}, spread {spread:.3g}", count)
            if field.column in (sums.numbers | sums.categories) and not is_filled.all():
                yield Value(group, field.column, "a gap", patients_in(patients[rows][~is_filled]))
            for code, level in enumerate(field.levels or ()):
                if level in sums.categories.get(field.column, ()) and code in values:
                    yield Value(
                        group, field.column, level, patients_in(patients[rows][values == code])
                    )


def _patients(examples: Examples) -> int:
    return patients_in(group_numbers(examples))
