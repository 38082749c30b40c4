"""`unskew deploy`: real sites, on Flower or over files."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli.assess import show_assessment
from unskew.cli.flags import (
    NAMING_FLAGS,
    TRAINING_FLAGS,
    ConfigOption,
    SourceArgument,
    with_settings,
)
from unskew.cli.train import mention_report, show
from unskew.config.settings import MACHINE_SETTINGS

app = typer.Typer(
    help="Train across real sites, whose data stays where it is.", no_args_is_help=True
)

SIMULATION_ONLY = ("hold_out", "workers", "show_images")
LOCAL_FLAGS = [flag for flag in ("method", *TRAINING_FLAGS) if flag not in SIMULATION_ONLY]
STUDY_FLAGS = [flag for flag in LOCAL_FLAGS if flag not in {*MACHINE_SETTINGS, "executor"}]
TIMEOUT = 1800
MIN_COUNT = 5
SHARE_HELP = "Give a consent that the method asks for; --dry-run names them. Repeat it for each."
EXTRACTOR_HELP = "Let DFL's specific branch go to the coordinator, and from there to other sites."
STATISTICS_HELP = "Let a table's sums, restyle's statistics and FedBN's layers go likewise."

FolderArgument = Annotated[Path, typer.Argument(help="The coordinator's folder.")]
NameArgument = Annotated[str, typer.Argument(help="The site's name.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run folder.  [default: run, in the folder]")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace a run in RUN.")]
TimeoutOption = Annotated[
    int, typer.Option(min=1, metavar="SECONDS", help="How long to wait for the sites each time.")
]
MinCountOption = Annotated[
    int, typer.Option(min=1, metavar="N", help="Smaller counts leave a site as 0.")
]
NewTransportOption = Annotated[
    str, typer.Option(metavar="flower|files", help="A live connection, or files.")
]
TransportOption = Annotated[
    str | None, typer.Option(metavar="flower|files", help="[default: as given to init]")
]
MailboxOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where files come and go.  [default: mailbox, in the folder]"),
]
WaitOption = Annotated[bool, typer.Option("--wait", help="Watch a shared mailbox, and go on.")]
ClassOption = Annotated[
    list[str] | None,
    typer.Option("--class", metavar="NAME", help="Each class, if some site lacks one."),
]
KeyOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A key that the site made itself.")
]
PublicKeyOption = Annotated[
    Path | None, typer.Option(metavar="FILE.pub", help="A key that the site made itself.")
]
MemberArgument = Annotated[Path, typer.Argument(help="A site's kit, or the coordinator's folder.")]
NEW_KEYS = "For files or a secure sum, send every site the new keys.toml."


def _pem(help: str) -> Any:
    return typer.Option(metavar="FILE.pem", help=help)


@app.command()
@with_settings(*STUDY_FLAGS)
def init(
    folder: FolderArgument,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A site; repeat it for each.")
    ] = None,
    transport: NewTransportOption = "flower",
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the sites reach the coordinator.")
    ] = "127.0.0.1:9443",
    classes: ClassOption = None,
    methods: Annotated[str, typer.Option(metavar="A,B", help="Compare these methods.")] = "",
    seeds: Annotated[int, typer.Option(min=1, help="The seeds of a comparison.")] = 1,
    certificate: Annotated[Path | None, _pem("The coordinator's, from your authority.")] = None,
    certificate_key: Annotated[Path | None, _pem("Its private key.")] = None,
    authority: Annotated[Path | None, _pem("That authority's own certificate.")] = None,
    config: ConfigOption = None,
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
        methods=[name.strip() for name in methods.split(",") if name.strip()],
        seeds=seeds,
        certificate=certificate,
        certificate_key=certificate_key,
        authority=authority,
        config=config,
        **settings,
    )
    for name, kit in kits.items():
        print(f"Kit for {name}: {kit}")


@app.command()
def keygen(file: Annotated[Path, typer.Argument(help="The private key to write.")]) -> None:
    """At a site: make its own key, of which only FILE.pub goes to the coordinator."""
    print(f"Send {unskew.deploy.keygen(file)} to the coordinator, and keep {file} to yourself.")


@app.command()
def add(folder: FolderArgument, name: NameArgument, public_key: PublicKeyOption = None) -> None:
    """Make a kit for one more site, which takes part from the coordinator's next start."""
    print(f"Kit for {name}: {unskew.deploy.add(folder, name, public_key=public_key)}\n{NEW_KEYS}")


@app.command()
def rotate(folder: FolderArgument, name: NameArgument, public_key: PublicKeyOption = None) -> None:
    """Replace a site's key. The old one is shut out at once."""
    print(
        f"Kit for {name}: {unskew.deploy.rotate(folder, name, public_key=public_key)}\n{NEW_KEYS}"
    )


@app.command()
def revoke(folder: FolderArgument, name: NameArgument) -> None:
    """Shut a site out, also from a run in progress."""
    unskew.deploy.revoke(folder, name)
    print(f"Revoked {name}. {NEW_KEYS}")


@app.command()
def fingerprint(folder: MemberArgument) -> None:
    """Print the fingerprint of the members' keys, which must be the same for all of them."""
    print(unskew.deploy.fingerprint(folder))


@app.command()
@with_settings("method", "backbone", assignments=False)
def coordinator(
    folder: FolderArgument,
    out: OutOption = None,
    transport: TransportOption = None,
    mailbox: MailboxOption = None,
    wait: WaitOption = False,
    listen: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="0.0.0.0 lets in other machines.")
    ] = "127.0.0.1",
    quorum: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Fewest sites to go on with.  [default: all]"),
    ] = None,
    timeout: TimeoutOption = TIMEOUT,
    classes: ClassOption = None,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run the training with the sites. Repeat the command to go on."""
    from unskew.cli.display import showing_progress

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
            **settings,
        )
    _show(progress)


@app.command()
@with_settings("method", "backbone", "device", "data_dir", *NAMING_FLAGS, assignments=False)
def site(
    kit: Annotated[Path, typer.Argument(help="The site's kit.")],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="This site's data.")],
    out: OutOption = None,
    key: KeyOption = None,
    share: Annotated[list[str] | None, typer.Option(metavar="NAME", help=SHARE_HELP)] = None,
    share_extractor: Annotated[
        bool, typer.Option("--share-extractor", help=EXTRACTOR_HELP)
    ] = False,
    share_statistics: Annotated[
        bool, typer.Option("--share-statistics", help=STATISTICS_HELP)
    ] = False,
    min_count: MinCountOption = MIN_COUNT,
    max_epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="The site's ceiling over all its studies.")
    ] = None,
    ledger: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the site's spending is recorded.")
    ] = None,
    transport: TransportOption = None,
    mailbox: MailboxOption = None,
    wait: WaitOption = False,
    timeout: TimeoutOption = TIMEOUT,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be sent, and send nothing.")
    ] = False,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Take part as a site. Repeat the command to go on."""
    from unskew.cli.display import showing_progress

    flagged = ["extractor"] * share_extractor + ["statistics"] * share_statistics
    try:
        with showing_progress():
            progress = unskew.deploy.take_part(
                kit,
                data,
                out=out,
                key=key,
                share=[*(share or ()), *flagged],
                min_count=min_count,
                max_epsilon=max_epsilon,
                ledger=ledger,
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
    _show(progress)


@app.command()
def assess(
    folder: MemberArgument,
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help="A site's data.")] = None,
    run: Annotated[Path | None, typer.Option(help="The finished run of dfl-linear.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For the report.")] = None,
    key: KeyOption = None,
    mailbox: MailboxOption = None,
) -> None:
    """At a site, say whether joining helped. At the coordinator, gather the sites' verdicts."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        found = unskew.deploy.assess(folder, data, run=run, out=out, key=key, mailbox=mailbox)
    show_assessment(found)


@app.command()
@with_settings(*LOCAL_FLAGS)
def local(
    source: SourceArgument,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder to make.")],
    transport: NewTransportOption = "flower",
    config: ConfigOption = None,
    share_extractor: Annotated[bool, typer.Option(help=EXTRACTOR_HELP)] = True,
    share_statistics: Annotated[bool, typer.Option(help=STATISTICS_HELP)] = True,
    min_count: MinCountOption = MIN_COUNT,
    timeout: TimeoutOption = TIMEOUT,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Rehearse a deployment on this machine, with a real site for each site."""
    from unskew.cli.display import showing_progress

    with showing_progress():
        run = unskew.deploy.rehearse(
            source,
            out=out,
            transport=transport,
            share_extractor=share_extractor,
            share_statistics=share_statistics,
            min_count=min_count,
            timeout=timeout,
            overwrite=overwrite,
            config=config,
            **settings,
        )
    show(run)


def _show(progress: "unskew.deploy.Progress") -> None:
    if progress.remaining:
        print(progress.remaining)
        return
    for run in progress.runs:
        show(run)
    if progress.runs[0].path != progress.path:
        mention_report(progress.path)
