"""A site's own rules for every study. They lie outside the kit, which the coordinator wrote."""

from pathlib import Path
from typing import Annotated, Self

import platformdirs
from pydantic import BeforeValidator, Field

from unskew.config.base import Options, one_or_many
from unskew.config.layers import read_toml, validate
from unskew.errors import InputError


class Policy(Options):
    site: str | None = None
    """The name that a kit must have, since the name picks the ledger."""
    approved: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] | None = None
    """The hashes of the only studies that the site may join."""
    min_patients: int = Field(1, ge=1)
    max_epsilon: float | None = Field(None, ge=0)

    @classmethod
    def read(cls, given: Path | None) -> Self:
        path = given or usual_policy()
        if not (given or path.exists()):
            return cls()
        values = read_toml(path)
        try:
            policy = validate(cls, values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if policy.max_epsilon is not None and not policy.site:
            raise InputError(
                f'{path}: add site = "NAME" to max_epsilon. A kit with another name would get an '
                "empty ledger."
            )
        return policy

    def check(self, name: str, study: str, shares_noise: bool) -> None:
        if shares_noise and self.max_epsilon is not None and self.approved is None:
            raise InputError(
                "The study's epsilon holds only if other sites can be trusted, and the coordinator "
                f"chose those. To accept them, add {study} to `approved` in this site's policy."
            )
        if self.site not in (None, name):
            raise InputError(
                f"This site's policy is for {self.site!r}, but the kit is for {name!r}. Ask for a "
                "kit with the right name."
            )
        if self.approved is not None and study not in self.approved:
            raise InputError(
                f"This site's policy has not approved the study {study}. Its settings or members "
                "may have changed. Show the page of `unskew deploy review` to the data steward, "
                "who can add that hash to `approved`."
            )


def usual_policy() -> Path:
    return platformdirs.user_config_path("unskew") / "policy.toml"
