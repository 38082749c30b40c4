"""`unskew deploy`: real sites, on Flower or over files."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli import flags, keys
from unskew.cli.flags import (
    MIN_COUNT,
    NAMING_FLAGS,
    MinCount,
    all_flags_but,
    names_in,
    option,
    switch,
    with_settings,
)
from unskew.cli.help import CONNECTION, PRIVACY, RESEARCH, group
from unskew.cli.progress import showing_progress
from unskew.config.settings import MACHINE_SETTINGS
from unskew.text import printable

SIMULATION_ONLY = ("init", "transform", "hold_out", "workers", "show_images")
TIMEOUT = 1800

Out = Annotated[Path | None, option("DIR", "The run folder.  [default: run, in the folder]")]
Timeout = Annotated[
    int, option("SECONDS", "How long to wait for the sites each time.", CONNECTION, min=1)
]
NewTransport = Annotated[
    str, option("flower|files", "Whether messages go over a live connection or as files.")
]
Transport = Annotated[
    str | None, option("flower|files", "How messages go.  [default: as given to init]", CONNECTION)
]
Mailbox = Annotated[
    Path | None,
    option("DIR", "Where files come and go.  [default: mailbox, in the folder]", CONNECTION),
]
Wait = Annotated[bool, switch("--wait", "Watch a shared mailbox until the run ends.", CONNECTION)]
Classes = Annotated[
    list[str] | None,
    typer.Option("--class", metavar="NAME", help="A class. Name them all if some site lacks one."),
]
Share = Annotated[
    list[str] | None,
    option("NAME", "Allow a part that --dry-run names to leave the site. Repeat it for each."),
]
Ledger = Annotated[
    Path | None, option("DIR", "Where the site records what its studies have sent.", PRIVACY)
]
Policy = Annotated[
    Path | None, option("FILE.toml", "The site's own rules, in place of the usual file.", PRIVACY)
]
Kit = Annotated[Path, typer.Argument(help="The site's kit.")]
Data = Annotated[str, option("SOURCE", "This site's data.")]
Key = Annotated[Path | None, option("FILE", "The private key, if the site made its own.")]


def _pem(help: str) -> Any:
    return option("FILE.pem", help, CONNECTION)


@with_settings(*all_flags_but(*SIMULATION_ONLY, *MACHINE_SETTINGS, "executor"))
def init(
    folder: keys.Study,
    site: Annotated[list[str] | None, option("NAME", "A site. Repeat it for each.")] = None,
    transport: NewTransport = "flower",
    address: Annotated[
        str, option("HOST:PORT", "Where the sites reach the coordinator.")
    ] = "127.0.0.1:9443",
    classes: Classes = None,
    formula: Annotated[
        str | None, option("FORMULA", "Make the study a regression, as for `unskew regress`.")
    ] = None,
    family: Annotated[str | None, option(*flags.FAMILY, flags.MODEL)] = None,
    methods: Annotated[str | None, option("A,B", "Compare these methods.", RESEARCH)] = None,
    seeds: Annotated[int, option("N", "The runs of each compared method.", RESEARCH, min=1)] = 1,
    certificate: Annotated[Path | None, _pem("The coordinator's, from your own authority.")] = None,
    certificate_key: Annotated[Path | None, _pem("The private key of --certificate.")] = None,
    authority: Annotated[Path | None, _pem("The certificate of your own authority.")] = None,
    config: flags.Config = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Make the coordinator's folder, and in it a kit for each site."""
    kits = unskew.deploy.init(
        folder,
        sites=site or (),
        transport=transport,
        address=address,
        classes=classes or (),
        methods=names_in(methods) or (),
        seeds=seeds,
        formula=formula,
        family=family,
        certificate=certificate,
        certificate_key=certificate_key,
        authority=authority,
        config=config,
        **settings,
    )
    for name, kit in kits.items():
        print(f"Kit for {name}: {kit}")


@with_settings("device", "data_dir", "subgroup", *NAMING_FLAGS, assignments=False)
def site(
    kit: Kit,
    data: Data,
    dry_run: Annotated[
        bool, switch("--dry-run", "List what would be sent, and send nothing.")
    ] = False,
    share: Share = None,
    share_extractor: Annotated[bool, typer.Option("--share-extractor", hidden=True)] = False,
    share_statistics: Annotated[bool, typer.Option("--share-statistics", hidden=True)] = False,
    key: Key = None,
    out: Out = None,
    overwrite: flags.Overwrite = False,
    min_count: MinCount = MIN_COUNT,
    max_epsilon: Annotated[
        float | None, option("E", "The most that the site spends over all its studies.", PRIVACY)
    ] = None,
    ledger: Ledger = None,
    policy: Policy = None,
    transport: Transport = None,
    mailbox: Mailbox = None,
    wait: Wait = False,
    timeout: Annotated[
        int, option("SECONDS", "With --wait, how long to wait for each file.", CONNECTION, min=1)
    ] = TIMEOUT,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Take part as a site. To go on, repeat the command."""
    aliased = ["extractor"] * share_extractor + ["statistics"] * share_statistics
    settings |= {"method": method, "backbone": backbone}
    try:
        with showing_progress():
            progress = unskew.deploy.take_part(
                kit,
                data,
                out=out,
                key=key,
                share=[*(share or ()), *aliased],
                min_count=min_count,
                max_epsilon=max_epsilon,
                ledger=ledger,
                policy=policy,
                transport=transport,
                mailbox=mailbox,
                wait=wait,
                timeout=timeout,
                dry_run=dry_run,
                overwrite=overwrite,
                **settings,
            )
    except unskew.InputError as error:
        print(*getattr(error, "__notes__", ()), end="\n" * dry_run)  # what a dry run lists
        raise
    _print_progress(progress)


@with_settings("data_dir", *NAMING_FLAGS, assignments=False)
def review(
    kit: Kit,
    data: Data,
    share: Share = None,
    key: Key = None,
    out: Annotated[
        Path | None, option("FILE", "The page.  [default: review.html, in the kit]")
    ] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace the file in --out.")] = False,
    min_count: MinCount = MIN_COUNT,
    ledger: Ledger = None,
    policy: Policy = None,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a page of all that the site would send, for its data steward to sign."""
    settings |= {"method": method, "backbone": backbone, "ledger": ledger, "policy": policy}
    with showing_progress():
        found = unskew.deploy.review(
            kit,
            data,
            out=out,
            key=key,
            share=share or (),
            min_count=min_count,
            overwrite=overwrite,
            **settings,
        )
    for line in (f"Page: {found.path}", f"Study: {found.study}", *found.obstacles):
        print(printable(line))
    if found.faults:
        raise unskew.UnskewError(" ".join(found.faults))


def coordinator(
    folder: keys.Study,
    listen: Annotated[
        str, option("HOST[:PORT]", "The address to listen on. 0.0.0.0 lets in other machines.")
    ] = "127.0.0.1",
    quorum: Annotated[
        int | None, option("N", "The fewest sites to go on with.  [default: all]", min=1)
    ] = None,
    classes: Classes = None,
    out: Out = None,
    overwrite: flags.Overwrite = False,
    transport: Transport = None,
    mailbox: Mailbox = None,
    wait: Wait = False,
    timeout: Timeout = TIMEOUT,
    method: flags.OwnMethod = None,
    backbone: flags.OwnBackbone = None,
) -> None:
    """Run the study with the sites. To go on, repeat the command."""
    with showing_progress():
        progress = unskew.deploy.coordinate(
            folder,
            out=out,
            transport=transport,
            mailbox=mailbox,
            wait=wait,
            listen=listen,
            quorum=quorum,
            timeout=timeout,
            classes=classes or (),
            overwrite=overwrite,
            method=method,
            backbone=backbone,
        )
    _print_progress(progress)


class _Withheld(StrEnum):
    EXTRACTOR = "extractor"
    STATISTICS = "statistics"


@with_settings(*all_flags_but(*SIMULATION_ONLY))
def local(
    source: flags.Source,
    out: flags.NewRun,
    transport: NewTransport = "flower",
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    no_share: Annotated[
        list[_Withheld] | None,
        option(
            "extractor|statistics",
            "Withhold DFL's specific branch, or the sites' statistics. All else is allowed.",
            PRIVACY,
            "--no-share",
        ),
    ] = None,
    share_extractor: Annotated[bool, typer.Option(hidden=True)] = True,
    share_statistics: Annotated[bool, typer.Option(hidden=True)] = True,
    min_count: MinCount = MIN_COUNT,
    timeout: Timeout = TIMEOUT,
    *,
    settings: dict[str, Any],
) -> None:
    """Rehearse a study on this machine, with a process for each site."""
    from unskew.cli.printing.runs import print_run

    with showing_progress():
        run = unskew.deploy.rehearse(
            source,
            out=out,
            transport=transport,
            share_extractor=share_extractor and "extractor" not in (no_share or ()),
            share_statistics=share_statistics and "statistics" not in (no_share or ()),
            min_count=min_count,
            timeout=timeout,
            overwrite=overwrite,
            config=config,
            **settings,
        )
    print_run(run)


def assess(
    folder: keys.Member,
    data: Annotated[str | None, option("SOURCE", "At a site, its data.")] = None,
    run: Annotated[
        Path | None, option("DIR", "The study's finished run of the closed form.")
    ] = None,
    out: Annotated[Path | None, option("DIR", "The folder for the report.")] = None,
    key: Key = None,
    mailbox: Mailbox = None,
) -> None:
    """Say whether joining helped a site, or gather the sites' verdicts."""
    from unskew.cli.printing.runs import print_assessment

    with showing_progress():
        found = unskew.deploy.assess(folder, data, run=run, out=out, key=key, mailbox=mailbox)
    print_assessment(found)


def _print_progress(progress: "unskew.deploy.Progress") -> None:
    from unskew.cli.printing.regression import print_regression
    from unskew.cli.printing.runs import mention_report, print_run

    if progress.remaining:
        print(progress.remaining)
        return
    if progress.regression:
        print_regression(progress.regression)
        return
    for run in progress.runs:
        print_run(run)
    if progress.runs[0].path != progress.path:
        mention_report(progress.path)


app = group(
    "Train across real sites, whose data stays where it is.",
    {
        "Running a study": {"init": init, "site": site, "coordinator": coordinator},
        "Before and after": {"review": review, "local": local, "assess": assess, "keys": keys.app},
        None: keys.WITHOUT_KEYS,
    },
)
