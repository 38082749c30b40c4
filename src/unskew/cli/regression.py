"""`unskew regress`: the statistics of a multi-site study's paper."""

from pathlib import Path
from typing import Annotated, Any

import typer

import unskew
from unskew.cli import flags
from unskew.cli.flags import option, switch, with_settings
from unskew.cli.progress import showing_progress


@with_settings("column", "dictionary", assignments=False)
def regress(
    source: Annotated[
        str,
        typer.Argument(help="A table (CSV, xlsx, Parquet), or a folder with one for each site."),
    ],
    formula: Annotated[
        str, option("FORMULA", 'As in R, such as "y ~ a + b" or "Surv(time, event) ~ a + b".')
    ],
    out: Annotated[Path, option("DIR", "The folder for the report and the tables.")],
    family: Annotated[str | None, option(*flags.FAMILY)] = None,
    min_count: flags.MinCount = flags.MIN_COUNT,
    overwrite: Annotated[bool, switch("--overwrite", "Replace a regression in --out.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Give adjusted odds, rate or hazard ratios, with Table 1 and survival curves."""
    from unskew.cli.printing.regression import print_regression

    settings |= {"family": family, "min_count": min_count, "overwrite": overwrite}
    with showing_progress():
        found = unskew.regress(source, formula=formula, out=out, **settings)
    print_regression(found)
