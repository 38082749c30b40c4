"""A regression's settings.toml, and what its members must have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import tomli_w

from unskew.biostatistics.formula import Formula
from unskew.biostatistics.options import RegressionOptions
from unskew.config.layers import merge, read_toml, validate
from unskew.deploy.files.correspondence import run_id
from unskew.deploy.protocol.packets import Terms
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.study.folders import Deployment, Kit
from unskew.deploy.study.public_keys import PublicKeys
from unskew.errors import InputError
from unskew.runs.code_hash import own_source
from unskew.workflows.preparation import FEWEST_IN_A_SUM


def draft(values: Mapping[str, Any]) -> str:
    for key in sorted(values.keys() - RegressionOptions.model_fields.keys()):
        raise InputError(f"A study with --formula has no use for {key}. Leave it out.")
    options = validate(RegressionOptions, values)
    Formula.parse(options.formula, ["any column"])
    return tomli_w.dumps(options.model_dump(exclude_none=True))


@dataclass(frozen=True)
class Study:
    options: RegressionOptions
    keys: PublicKeys

    @classmethod
    def of(cls, member: Deployment | Kit, own: Mapping[str, Any]) -> Self:
        """Of a member's own settings, only the names of its columns matter."""
        for key in (key for key in ("class_map", "ignore_column") if own.get(key)):
            raise InputError(f"A regression has no use for {key}. Put spellings in its dictionary.")
        named = validate(RegressionOptions, {"formula": "", "column": own.get("column") or {}})
        values = merge(read_toml(member.settings), {"column": named.column})
        keys = PublicKeys.read(member.keys) if isinstance(member, Kit) else member.public_keys()
        study = cls(validate(RegressionOptions, values), keys)
        if study.options.secure_sum is True and not study.is_masked:
            raise InputError(f"--secure-sum needs at least {FEWEST_IN_A_SUM} sites.")
        return study

    @property
    def is_masked(self) -> bool:
        return bool(self.options.secure_sum) and len(self.keys.sites) >= FEWEST_IN_A_SUM

    @property
    def terms(self) -> Terms:
        settings = self.options.model_dump(exclude={"column"}) | {"keys": self.keys.fingerprint}
        return Terms(site="", version=version("unskew"), code=own_source(), settings=settings)

    @property
    def run(self) -> str:
        """Another formula or other members make another run."""
        return run_id(self.keys, self.terms, 0)

    @property
    def opening(self) -> Packet:
        """Over files a site writes this for itself, which saves a trip."""
        return Packet("describe", {"run": self.run, "terms": self.terms.model_dump()})
