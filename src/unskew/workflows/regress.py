"""A table of adjusted odds, rate or hazard ratios, with Table 1 and survival curves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.findings import analyse
from unskew.biostatistics.messages import Description, Details, Question, Sums
from unskew.biostatistics.options import RegressionOptions
from unskew.biostatistics.site import Site
from unskew.biostatistics.tables import read_tables
from unskew.config.layers import gather, validate
from unskew.errors import InputError, explaining_failures
from unskew.names import warn
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.progress import log
from unskew.reporting import regression as files
from unskew.runs.folder import REGRESSION, REPORT, REPORT_NUMBERS
from unskew.runs.migrate import FORMAT
from unskew.runs.storage import check_new, write_json, write_text
from unskew.workflows.report import report


@dataclass(frozen=True)
class Regression:
    """What `regress` returns.

    Attributes:
        path: The folder with the report and the tables.
        results: The content of regression.json.
    """

    path: Path
    results: dict[str, Any] = field(repr=False)

    @property
    def coefficients(self) -> Any:
        """The content of coefficients.csv, as a pandas data frame with a row for each term."""
        import pandas as pd

        return pd.DataFrame(files.coefficient_rows(self.results)).set_index("term")


@explaining_failures()
def regress(
    source: Any,
    *,
    formula: str,
    out: str | os.PathLike[str],
    family: str | None = None,
    column: Mapping[str, str] | None = None,
    dictionary: str | os.PathLike[str] | None = None,
    min_count: int = FEWEST_PATIENTS,
    overwrite: bool = False,
) -> Regression:
    """Fit a linear, logistic, Poisson or Cox model, in which each site has its own baseline.

    The estimates are those of the pooled rows. A row with a gap in any variable is left out.

    Args:
        source: A table with a column of sites, a folder with a table for each site, a data frame,
            or a mapping from each site's name to one.
        formula: As in R, such as `y ~ age + sex` or `Surv(time, event) ~ age + sex`.
        out: The folder for the report and the tables.
        family: `linear`, `logistic`, `poisson` or `cox`. By default the outcome tells.
        column: The columns that name the `site`, and the patient as `group`.
        dictionary: A data dictionary, as for `train`.
        min_count: The fewest patients behind any figure that is written.
        overwrite: Replace an analysis that is already in `out`.

    Returns:
        The folder and its results.
    """
    given = {"formula": formula, "family": family, "column": column, "dictionary": dictionary}
    options = validate(RegressionOptions, gather(None, given))
    check_vacant(Path(out), overwrite)
    parsed, tables = read_tables(source, options)
    sites = {}
    for name in [*tables]:
        cohort = Cohort.of(parsed, tables.pop(name), options.naming.group)
        sites[name] = Site(name, cohort, options, max(min_count, 1))
        log_gaps(sites[name])
    cohorts = [site.cohort for site in sites.values() if len(site.cohort)]
    splines = [v for v in parsed.predictors if v.freedom and cohorts]
    pooled = {v.name: np.concatenate([each.numbers(v) for each in cohorts]) for v in splines}
    return store(Path(out), analyse(parsed, options, _Together(sites), pooled=pooled))


def log_gaps(site: Site) -> None:
    if lost := site.cohort.lost:
        log.info("%s lost %d of its %d rows to gaps.", site.name, lost, lost + len(site.cohort))


def check_vacant(out: Path, overwrite: bool) -> None:
    """Another kind of result is never replaced."""
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if (out / REGRESSION).exists():
        check_new([out / REGRESSION], overwrite)
    elif any((out / name).exists() for name in (REPORT, REPORT_NUMBERS, "run.json", *files.NAMES)):
        raise InputError(f"This regression would overwrite what is at {out}. Choose another --out.")


def store(out: Path, results: dict[str, Any]) -> Regression:
    texts = files.tables(results := {"format": FORMAT} | results)
    write_json(out / REGRESSION, results)
    for name in files.NAMES:
        (out / name).unlink(missing_ok=True)
        if name in texts:
            write_text(out / name, texts[name])
    for warning in results["warnings"]:
        warn(warning)
    return Regression(out, report(out).numbers)


@dataclass(frozen=True)
class _Together:
    sites: Mapping[str, Site]

    def describe(self) -> dict[str, Description]:
        return {name: site.describe() for name, site in self.sites.items()}

    def ask(self, question: Question) -> tuple[Sums, dict[str, Details]]:
        answers = {name: site.answer(question) for name, site in self.sites.items()}
        every = [sums for sums, _ in answers.values()]
        total = {name: np.sum([sums[name] for sums in every], 0) for name in every[0]}
        return total, {name: details for name, (_, details) in answers.items() if details}
