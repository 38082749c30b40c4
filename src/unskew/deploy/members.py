"""Each member's part in a study, whether that is one run or a comparison."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unskew.config.layers import Config, gather
from unskew.data import Source
from unskew.data.masks import or_segmentation
from unskew.deploy import gains, launch
from unskew.deploy.files import Awaiting
from unskew.deploy.files.messages import Mailbox
from unskew.deploy.local import rehearsing
from unskew.deploy.regression import members as regression
from unskew.deploy.regression.coordinator import coordinate as coordinate_regression
from unskew.deploy.setting_up import Place
from unskew.deploy.site.consent import Consent
from unskew.deploy.site.policy import Policy
from unskew.deploy.site.preview import preview
from unskew.deploy.site.review import Review, write_review
from unskew.deploy.study import trials as comparison
from unskew.deploy.study.address import LOOPBACK
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.settings import OWN_SETTINGS
from unskew.deploy.transports import Carrier, Connection, carrier_of
from unskew.errors import InputError, explaining_failures
from unskew.runs.folder import RunFolder
from unskew.runs.ledger import Ledger
from unskew.runs.storage import check_new
from unskew.workflows.assess import Assessment, check_replaceable
from unskew.workflows.regress import Regression
from unskew.workflows.run import Run

TIMEOUT = 1800


@dataclass(frozen=True)
class Progress:
    """How far a member has come.

    Attributes:
        path: Its run folder, or the folder of a comparison.
        runs: The runs that have finished.
        remaining: In words, which files are awaited, or what a dry run would send. It is empty
            once the work is done.
        regression: The results of a study with a formula, once it has finished.
    """

    path: Path
    runs: list[Run]
    remaining: str
    regression: Regression | None = None


@explaining_failures()
def coordinate(
    folder: Place,
    *,
    out: Place | None = None,
    transport: str | None = None,
    mailbox: Place | None = None,
    wait: bool = False,
    listen: str = LOOPBACK,
    quorum: int | None = None,
    timeout: float = TIMEOUT,
    classes: Sequence[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> Progress:
    """Do the coordinator's part, as `unskew deploy coordinator` does. Call it again to go on."""
    deployment = Deployment(Path(folder))
    root = Path(out or deployment.run)
    carrier, boxes = _carrier(deployment, transport, mailbox, wait)
    if boxes and quorum is not None:
        raise InputError("Over files every site must answer. To go on without one, revoke it.")
    if deployment.trials:
        comparison.check_vacant(root, deployment.trials)

    if deployment.is_regression and (quorum is not None or classes):
        raise InputError("A regression needs every site, and has no --quorum or --class.")

    def run(trial: str | None, out: Path, box: Mailbox | None) -> Run | Regression:
        connection = Connection(timeout if wait or not box else 0, listen, box)
        if deployment.is_regression:
            return coordinate_regression(deployment, out, carrier, connection, overwrite)
        options: dict[str, Any] = {"quorum": quorum, "classes": classes, "overwrite": overwrite}
        return launch.run_coordinator(
            deployment, out, _own(settings), carrier, connection, trial=trial, **options
        )

    progress = _each_run(
        deployment.trials, root, boxes, lambda box: launch.coordinator_mailbox(deployment, box), run
    )
    if deployment.trials and not progress.remaining:
        comparison.tabulate(root, deployment.trials)
    return progress


@explaining_failures()
def take_part(
    kit: Place,
    data: Source,
    *,
    out: Place | None = None,
    key: Place | None = None,
    share: Sequence[str] = (),
    min_count: int = Consent.min_count,
    max_epsilon: float | None = None,
    ledger: Place | None = None,
    policy: Place | None = None,
    transport: str | None = None,
    mailbox: Place | None = None,
    wait: bool = False,
    timeout: float = TIMEOUT,
    dry_run: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Progress:
    """Do a site's part, as `unskew deploy site` does. Call it again to go on."""
    folder, own_key = Kit(Path(kit)), Path(key) if key else None
    root, (carrier, boxes) = Path(out or folder.run), _carrier(folder, transport, mailbox, wait)
    rules, consent, book = _rules_of(folder, policy, share, min_count, ledger)

    if max_epsilon is not None and not dry_run:
        book.set_ceiling(max_epsilon)

    def mailbox_in(box: Path) -> Mailbox:
        return launch.site_mailbox(folder, own_key, box, book)

    if folder.is_regression:
        own = own_key or folder.key, consent, book, _own(settings), overwrite
        member = regression.Member(folder, data, root, *own)
        text = "\n".join(member.preview()) if dry_run else ""
        with _noting(text):
            regression.check(member, rules)
        if dry_run:
            return Progress(root, [], text)
        return _each_run(
            (),
            root,
            boxes,
            mailbox_in,
            lambda _, __, box: regression.take_part(member, box, timeout * wait),
        )

    def open_site(trial: str | None, out: Path) -> Any:
        return launch.open_site(folder, data, out, consent, _own(settings), own_key, book, trial)

    def run(trial: str | None, out: Path, box: Mailbox | None) -> Run:
        if trial and not (box or overwrite) and RunFolder(out).latest().finished:
            return Run(out)
        site, key = open_site(trial, out), own_key or folder.key
        rules.check(folder.name, folder.hash, site.shares_noise)
        return launch.run_site(
            site, folder, key, carrier, Connection(timeout * wait, mailbox=box), overwrite
        )

    if dry_run:
        sites = [open_site(trial, root) for trial in _one_for_each_method(folder)]
        text = "\n\n".join("\n".join(preview(site)) for site in sites)
        with _noting(text):
            for site in sites:
                rules.check(folder.name, folder.hash, site.shares_noise)
                site.check_consent()
        return Progress(root, [], text)
    return _each_run(folder.trials, root, boxes, mailbox_in, run)


@explaining_failures()
def review(
    kit: Place,
    data: Source,
    *,
    out: Place | None = None,
    key: Place | None = None,
    share: Sequence[str] = (),
    min_count: int = Consent.min_count,
    ledger: Place | None = None,
    policy: Place | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Review:
    """Write the page that a site's data steward signs. It sends nothing, and spends nothing.

    It takes the site's arguments to `take_part`. The page is `review.html` in the kit, and any
    other `out` is replaced only with `overwrite`.
    """
    folder = Kit(Path(kit))
    path, own_key = Path(out or folder.review), Path(key) if key else None
    check_new([path], overwrite or path == folder.review)
    rules, consent, book = _rules_of(folder, policy, share, min_count, ledger)
    if folder.is_regression:
        own = own_key or folder.key, consent, book, _own(settings)
        return regression.write_review(
            path, regression.Member(folder, data, folder.run, *own), rules
        )
    sites = [
        launch.open_site(folder, data, folder.run, consent, _own(settings), own_key, book, trial)
        for trial in _one_for_each_method(folder)
    ]
    return write_review(path, folder, sites, rules)


@explaining_failures()
@or_segmentation
def rehearse(
    source: Place,
    *,
    out: Place,
    transport: str = "flower",
    share_extractor: bool = True,
    share_statistics: bool = True,
    min_count: int = Consent.min_count,
    timeout: float = TIMEOUT,
    overwrite: bool = False,
    config: Config = None,
    **settings: Any,
) -> Run:
    """Run a whole deployment on this machine, as `unskew deploy local` does."""
    values, consent = (
        gather(config, settings),
        Consent(share_extractor, share_statistics, min_count),
    )
    by_files = (carrier := carrier_of(transport)).uses_files
    with rehearsing(str(source), Path(out), values, consent, overwrite, transport) as rehearsal:
        deployment = rehearsal.deployment
        box = launch.coordinator_mailbox(deployment, deployment.mailbox) if by_files else None
        connection = Connection(timeout, mailbox=box, checks=[rehearsal.check])
        launch.run_coordinator(deployment, rehearsal.out, rehearsal.own, carrier, connection)
        for site in rehearsal.sites if by_files else ():
            site.watchdog.wait(timeout)  # nothing confirms the last message
    return Run(out, *rehearsal.code)


@explaining_failures()
def assess(
    folder: Place,
    data: Source | None = None,
    *,
    run: Place | None = None,
    out: Place | None = None,
    key: Place | None = None,
    mailbox: Place | None = None,
) -> Assessment:
    """After a run of `dfl-linear`: assess a site from its kit and `data`, or gather all sites'."""
    member = Deployment(Path(folder)) if data is None else Kit(Path(folder))
    root, box = Path(out or member.path / "assessment"), Path(mailbox or member.mailbox)
    finished = RunFolder(run or member.run)
    check_replaceable(root)
    if isinstance(member, Deployment):
        return gains.gather(finished, root, launch.coordinator_mailbox(member, box))
    own_key = Path(key) if key else None
    messages = launch.site_mailbox(member, own_key, box) if member.keys.exists() else None
    assert data is not None
    return gains.assess_site(finished, data, root, messages, launch.audit_log(member, None))


@contextmanager
def _noting(text: str) -> Iterator[None]:
    """A dry run lists what would be sent, also where the site could not take part."""
    try:
        yield
    except InputError as error:
        if text:
            error.add_note(text)
        raise


def _rules_of(
    kit: Kit, policy: Place | None, share: Sequence[str], min_count: int, ledger: Place | None
) -> tuple[Policy, Consent, Ledger]:
    """The site's flags, made as strict as its policy."""
    rules = Policy.read(Path(policy) if policy else None)
    others = tuple(sorted(set(share) - {"extractor", "statistics"}))
    floor = max(min_count, rules.min_patients)
    consent = Consent("extractor" in share, "statistics" in share, floor, others)
    folder = Path(ledger) if ledger else launch.usual_ledger(kit.name).folder
    return rules, consent, Ledger(folder, rules.max_epsilon)


def _one_for_each_method(kit: Kit) -> Iterable[str | None]:
    return {trial.partition("/")[0]: trial for trial in kit.trials}.values() or [None]


def _own(settings: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(settings.keys() - OWN_SETTINGS - {"method", "backbone"}):
        raise InputError(f"{key} is the same for all members, so it belongs in settings.toml.")
    return settings


def _carrier(
    member: Deployment | Kit, transport: str | None, box: Place | None, wait: bool
) -> tuple[Carrier, Path | None]:
    """With the mailbox's folder, if it uses one."""
    if (carrier := carrier_of(transport or member.transport)).uses_files:
        return carrier, Path(box or member.mailbox)
    if box or wait:
        raise InputError("--mailbox and --wait go with --transport files.")
    return carrier, None


def _each_run(
    trials: Sequence[str],
    root: Path,
    boxes: Path | None,
    mailbox_in: Callable[[Path], Mailbox],
    run: Callable[[str | None, Path, Mailbox | None], Run | Regression],
) -> Progress:
    """Over files, a comparison's runs go side by side, with a suffix for each one's messages."""
    runs, awaited, refusals = [], [], []
    every: Sequence[str | None] = trials or [None]
    for trial in every:
        box = mailbox_in(boxes) if boxes else None
        if box and trial:
            box.suffix = f".{trial.replace('/', '.')}{box.suffix}"
        try:
            runs.append(run(trial, root / "runs" / trial if trial else root, box))
        except Awaiting as waiting:
            awaited.append(str(waiting))
            refusals += box.refusals if box and not box.has_news else []
    if refusals:
        raise InputError(" ".join([*refusals, "Ask for the right file, and repeat this command."]))
    found = next((each for each in runs if isinstance(each, Regression)), None)
    trained = [each for each in runs if isinstance(each, Run)]
    return Progress(root, trained, "\n".join(awaited), found)
