"""`unskew deploy keys`: who belongs to a study."""

from pathlib import Path
from typing import Annotated

import typer

import unskew
from unskew.cli.flags import option
from unskew.cli.help import group

NEW_KEYS = "Send every site the new keys.toml."

Study = Annotated[Path, typer.Argument(help="The coordinator's folder.")]
Member = Annotated[Path, typer.Argument(help="A site's kit, or the coordinator's folder.")]
Name = Annotated[str, typer.Argument(help="The site's name.")]
PublicKey = Annotated[Path | None, option("FILE.pub", "The public key that the site has made.")]


def new(file: Annotated[Path, typer.Argument(help="The private key to write.")]) -> None:
    """At a site, make its own key. Only FILE.pub goes to the coordinator."""
    print(f"Send {unskew.deploy.keygen(file)} to the coordinator, and keep {file} to yourself.")


def add(folder: Study, name: Name, public_key: PublicKey = None) -> None:
    """Make a kit for one more site. It takes part from the coordinator's next start."""
    kit = unskew.deploy.add(folder, name, public_key=public_key)
    print(f"Kit for {name}: {kit}\n{NEW_KEYS}")


def rotate(folder: Study, name: Name, public_key: PublicKey = None) -> None:
    """Replace a site's key. The old one is shut out at once."""
    kit = unskew.deploy.rotate(folder, name, public_key=public_key)
    print(f"Kit for {name}: {kit}\n{NEW_KEYS}")


def revoke(folder: Study, name: Name) -> None:
    """Shut a site out, also from a run in progress."""
    unskew.deploy.revoke(folder, name)
    print(f"Revoked {name}. {NEW_KEYS}")


def fingerprint(folder: Member) -> None:
    """Print the fingerprint of the members' keys. It must be the same for all of them."""
    print(unskew.deploy.fingerprint(folder))


_MEMBERSHIP = {command.__name__: command for command in (add, rotate, revoke, fingerprint)}
app = group("Make, add, replace, revoke and check keys.", {"Commands": {"new": new, **_MEMBERSHIP}})
WITHOUT_KEYS = {"keygen": new, **_MEMBERSHIP}
"""The same commands, as they are spelt directly under `unskew deploy`."""
