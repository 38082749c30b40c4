"""What the user says of a regression. A study keeps it in settings.toml."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from unskew.config.base import Options
from unskew.config.data import Columns, DataSettings
from unskew.config.dictionary import as_text
from unskew.data.sources.raw import Naming

FamilyName = Literal["linear", "logistic", "poisson", "cox"]
_IN_R = {"gaussian": "linear", "binomial": "logistic"}


def _named(family: Any) -> Any:
    return _IN_R.get(family.lower(), family.lower()) if isinstance(family, str) else family


class RegressionOptions(Options):
    formula: str
    family: Annotated[FamilyName, BeforeValidator(_named)] | None = None
    column: Columns | None = None
    dictionary: Annotated[str, BeforeValidator(as_text)] | None = None
    secure_sum: bool | Literal["auto"] = "auto"

    @property
    def naming(self) -> Naming:
        return Naming.of(DataSettings(column=self.column, dictionary=self.dictionary))
