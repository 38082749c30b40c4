"""What all groups of settings share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """A frozen group of typed settings in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # `unskew --help` reads the fields and validates nothing
    )

    when_not_stored: ClassVar[Mapping[str, Any]] = {}
    """What an option means in a run folder that is older than the option."""
