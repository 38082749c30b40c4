"""What a regression says when it ends."""

from typing import TYPE_CHECKING

from unskew.cli.printing.runs import mention_report
from unskew.cli.printing.tables import print_table
from unskew.reporting.regression import coefficient_table, nearness
from unskew.reporting.wording import counted
from unskew.text import printable

if TYPE_CHECKING:
    from unskew.workflows.regress import Regression


def print_regression(regression: "Regression") -> None:
    found = regression.results
    table = coefficient_table(found)
    sizes = f"{counted(found['patients'], 'patient')} at {counted(len(found['sites']), 'site')}"
    print(printable(f"{table.title}, in {sizes}") + "\n")
    print_table(table.columns, [[*map(printable, row)] for row in table.rows])
    print("\n" + printable(table.note))
    if found["is_robust"]:
        print("The standard errors are robust, since patients have several rows.")
    if found.get("is_study"):
        print(f"These are the estimates of the pooled rows{nearness(found)}.")
    print(printable(f"Tables: {regression.path}"))
    mention_report(regression.path)
