"""`unskew deploy`: real sites, on Flower."""

from pathlib import Path
from typing import Annotated, Any

import typer

from unskew.cli.flags import (
    NAMING_FLAGS,
    TRAINING_FLAGS,
    ConfigOption,
    SourceArgument,
    with_settings,
)
from unskew.cli.training import show
from unskew.config.files import gather
from unskew.config.training import MACHINE_SETTINGS

app = typer.Typer(
    help="Train across real sites, whose data stays where it is.", no_args_is_help=True
)

SIMULATION_ONLY = ("hold_out", "workers", "show_images")
LOCAL_FLAGS = [flag for flag in ("method", *TRAINING_FLAGS) if flag not in SIMULATION_ONLY]
STUDY_FLAGS = [flag for flag in LOCAL_FLAGS if flag not in {*MACHINE_SETTINGS, "executor"}]
TIMEOUT = 1800
MIN_COUNT = 5
SHARE_HELP = "Give a consent that the method asks for; --dry-run names them. Repeat it for each."
EXTRACTOR_HELP = "Let DFL's specific branch go to the coordinator and on to other sites."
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


@app.command()
@with_settings(*STUDY_FLAGS)
def init(
    folder: FolderArgument,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A site; repeat it for each.")
    ] = None,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where the sites reach the coordinator.")
    ] = "127.0.0.1:9443",
    config: ConfigOption = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Make the coordinator's folder, and in it a kit for each site."""
    from unskew.deploy.address import Address
    from unskew.deploy.folders import Deployment
    from unskew.deploy.study import draft

    public, study = Address.parse(address), draft(gather(config, settings))
    deployment = Deployment.create(folder, public, study, site or [])
    for name in deployment.sites:
        print(f"Kit for {name}: {deployment.kit(name).path}")


@app.command()
def keygen(file: Annotated[Path, typer.Argument(help="The private key to write.")]) -> None:
    """At a site: make its own key, of which only FILE.pub goes to the coordinator."""
    from unskew.deploy.keys import make_site_key

    text, public = make_site_key(file), Path(f"{file}.pub")
    public.write_text(text + "\n")
    print(f"Send {public} to the coordinator, and keep {file} to yourself.")


@app.command()
def add(
    folder: FolderArgument,
    name: NameArgument,
    public_key: Annotated[
        Path | None, typer.Option(metavar="FILE.pub", help="A key that the site made itself.")
    ] = None,
) -> None:
    """Make a kit for one more site, which takes part from the coordinator's next start."""
    from unskew.deploy.folders import Deployment

    print(f"Kit for {name}: {Deployment(folder).add(name, public_key).path}")


@app.command()
def revoke(folder: FolderArgument, name: NameArgument) -> None:
    """Shut a site out, also from a run in progress."""
    from unskew.deploy.folders import Deployment

    Deployment(folder).revoke(name)
    print(f"Revoked {name}.")


@app.command()
@with_settings("method", "backbone", assignments=False)
def coordinator(
    folder: FolderArgument,
    out: OutOption = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="0.0.0.0 lets in other machines.")
    ] = "127.0.0.1",
    quorum: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Fewest sites to go on with.  [default: all]"),
    ] = None,
    timeout: TimeoutOption = TIMEOUT,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME", help="Each class, if some site lacks one."),
    ] = None,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run the training with the sites. Repeat the command to resume."""
    from unskew.cli.display import showing_progress
    from unskew.deploy.folders import Deployment
    from unskew.deploy.launch import run_coordinator

    deployment = Deployment(folder)
    with showing_progress():
        run = run_coordinator(
            deployment,
            out or deployment.run,
            settings,
            timeout=timeout,
            quorum=quorum,
            listen=listen,
            classes=classes or (),
            overwrite=overwrite,
        )
    show(run)


@app.command()
@with_settings("method", "backbone", "device", "data_dir", *NAMING_FLAGS, assignments=False)
def site(
    kit: Annotated[Path, typer.Argument(help="The site's kit.")],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="This site's data.")],
    out: OutOption = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A key that the site made itself.")
    ] = None,
    share: Annotated[list[str] | None, typer.Option(metavar="NAME", help=SHARE_HELP)] = None,
    share_extractor: Annotated[
        bool, typer.Option("--share-extractor", help=EXTRACTOR_HELP)
    ] = False,
    share_statistics: Annotated[
        bool, typer.Option("--share-statistics", help=STATISTICS_HELP)
    ] = False,
    min_count: MinCountOption = MIN_COUNT,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be sent, and do not connect.")
    ] = False,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Take part as a site. Repeat the command to rejoin."""
    from unskew.cli.display import showing_progress
    from unskew.deploy.consent import Consent
    from unskew.deploy.folders import Kit
    from unskew.deploy.launch import open_site, run_site
    from unskew.deploy.preview import preview

    folder = Kit(kit)
    consent = Consent(share_extractor, share_statistics, min_count, tuple(share or ()))
    with showing_progress():
        member = open_site(folder, data, out or folder.run, consent, settings)
        if dry_run:
            print("\n".join(preview(member)))
            member.check_consent()
            return
        run = run_site(member, folder, key or folder.key, overwrite)
    show(run)


@app.command()
@with_settings(*LOCAL_FLAGS)
def local(
    source: SourceArgument,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder to make.")],
    config: ConfigOption = None,
    share_extractor: Annotated[bool, typer.Option(help=EXTRACTOR_HELP)] = True,
    share_statistics: Annotated[bool, typer.Option(help=STATISTICS_HELP)] = True,
    min_count: MinCountOption = MIN_COUNT,
    timeout: TimeoutOption = TIMEOUT,
    overwrite: OverwriteOption = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Rehearse a deployment on this machine, with a real site for each client."""
    from unskew.cli.display import showing_progress
    from unskew.deploy.consent import Consent
    from unskew.deploy.launch import run_coordinator
    from unskew.deploy.rehearsal import rehearsing

    values, consent = (
        gather(config, settings),
        Consent(share_extractor, share_statistics, min_count),
    )
    with showing_progress(), rehearsing(source, out, values, consent, overwrite) as rehearsal:
        run = run_coordinator(
            rehearsal.deployment,
            out,
            rehearsal.own,
            timeout=timeout,
            classes=rehearsal.classes,
            checks=[rehearsal.check],
        )
    show(run)
