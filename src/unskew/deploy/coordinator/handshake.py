"""Before a run starts, the sites confirm the terms and say what their data looks like."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from unskew.deploy.coordinator.remote import Quorum
from unskew.deploy.coordinator.transport import Dialogue, Transport, send_and_receive
from unskew.deploy.protocol.invitation import hello
from unskew.deploy.protocol.packets import Description, Terms
from unskew.deploy.protocol.wire import quoted
from unskew.errors import InputError, UnskewError
from unskew.names import order_classes
from unskew.progress import log
from unskew.tasks import Task
from unskew.text import some


def describe_sites(
    transport: Transport, run: str, terms: Terms, quorum: Quorum, keys: str | None
) -> dict[str, Description]:
    """A site may be absent, within the quorum, but none that answers may disagree."""

    def dialogue(site: str) -> Dialogue[Description]:
        answer = yield hello(run, terms.model_copy(update={"site": site}), keys)
        return Description.of(answer.body)

    sites = sorted(transport.members())
    if quorum.timeout < math.inf:  # else the transport says whose file is awaited
        log.info("Waiting for the sites %s.", some(sites))
    responses = send_and_receive(
        transport, {site: dialogue(site) for site in sites}, len(sites), quorum.timeout
    )
    if responses.objections:
        raise InputError(
            f"{' '.join(responses.excuses())} Give every site the coordinator's settings.toml, "
            "keys.toml and version of unskew, then start again."
        )
    if len(responses.answers) < quorum.sites:
        raise UnskewError(
            f"Fewer than {quorum.sites} sites came within {quorum.timeout:g} s. "
            f"{' '.join(responses.excuses())} Start them, or raise --timeout, or lower --quorum."
        )
    return dict(sorted(responses.answers.items()))


def agree(sites: Mapping[str, Description], classes: Sequence[str], task: Task) -> Description:
    """Without given `classes` the lists must be equal, or a misspelt name would become a class."""
    if task.has_masks:  # each site says what its masks need
        finest = max(each.shape for each in sites.values())
        sites = {site: each.model_copy(update={"shape": finest}) for site, each in sites.items()}
    kind, shape = Counter((each.kind, each.shape) for each in sites.values()).most_common(1)[0][0]
    agreed = tuple(classes) or _named_classes(sites.values())
    columns = Counter(each.columns for each in sites.values()).most_common(1)[0][0]
    first = next(iter(sites.values()))
    for site, own in sites.items():
        if (own.kind, own.shape) != (kind, shape):
            raise InputError(
                f"Site {site!r} has {quoted(own.kind)} of shape {own.shape}, but others have "
                f"{quoted(kind)} of shape {shape}. Give all sites images, or the same features."
            )
        if own.code != first.code:
            raise InputError(
                f"Site {site!r} reads {quoted(kind)} with other code than the rest do."
            )
        if own.columns != columns:
            raise InputError(
                f"Site {site!r} has the columns ({quoted(some(own.columns))}), but others have "
                f"({quoted(some(columns))}). Give all sites the same ones, in the same order."
            )
        is_blank = own.unit and own.sums and shape == (0,)  # noise can hide all of a small table
        needs_sums = shape == (0,) or task.is_standardised  # columns beside images are optional
        if (shape == (0,) and not (own.is_table or is_blank)) or (
            needs_sums and (own.sums is None) != (first.sums is None)
        ):
            raise InputError(f"Site {site!r} sent too few sums of its columns, or too many.")
        may_lack = classes or own.has_rare_classes
        differences = {
            "also has": [name for name in own.classes if name not in agreed],
            "lacks": [name for name in agreed if name not in own.classes and not may_lack],
        }
        if how := [f"{verb} {quoted(some(names))}" for verb, names in differences.items() if names]:
            raise InputError(
                f"The classes are {quoted(some(agreed))}, but site {site!r} {' and '.join(how)}. "
                "Correct the names there, or name each of the run's classes with --class."
            )
    return Description(kind=kind, shape=shape, classes=agreed, columns=columns)


def _named_classes(sites: Collection[Description]) -> tuple[str, ...]:
    """The usual list of the sites that name all theirs, or else whatever any site names."""
    if whole := Counter(each.classes for each in sites if not each.has_rare_classes):
        return whole.most_common(1)[0][0]
    if named := order_classes({name for each in sites for name in each.classes}):
        return tuple(named)
    raise InputError("No site has a class of enough patients to name it. Name each with --class.")
