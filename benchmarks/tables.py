"""The tables of docs/results.md, from the results.csv of a reproduction.

    python benchmarks/tables.py benchmarks/results/suite.csv
    python benchmarks/tables.py benchmarks/results/additions.csv --against dfl

Each accuracy gets a table of means in %. The last table is the lead in `own`, paired by seed, over
each benchmark's best baseline, or over the method named by --against.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from unskew.analysis.summary import KINDS, summarise
from unskew.experiments.protocol import read_protocol
from unskew.methods import BASELINES

Summaries = dict[str, dict[str, Any]]


def read_summaries(path: Path, against: str | None) -> Summaries:
    rows = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            scores = {kind: 100 * float(row[kind]) if row[kind] else None for kind in KINDS}
            rows[row["benchmark"]].append(row | scores)
    methods = {row["method"] for each in rows.values() for row in each}
    variants = read_protocol(Path(__file__).with_name("suite.toml")).settings["methods"]
    rivals = {name for name in methods if variants.get(name, {}).get("method", name) in BASELINES}
    return {name: summarise(each, [against] if against else rivals) for name, each in rows.items()}


def print_table(summaries: Summaries, key: str, cell: Callable[[dict[str, Any]], str]) -> None:
    lines = []
    for method in dict.fromkeys(name for each in summaries.values() for name in each["methods"]):
        found = [each["methods"].get(method, {}).get(key) for each in summaries.values()]
        if any(found):
            mean = {"mean": fmean(each["mean"] for each in found)} if all(found) else None
            lines.append([f"`{method}`", *(cell(each) if each else "-" for each in [*found, mean])])
    if lines:
        header = [f"`{key}`", *summaries, "mean"]
        for line in [header, ["---"] * len(header), *lines]:
            print("|", " | ".join(line), "|")
        print()


def with_interval(found: dict[str, Any]) -> str:
    return f"{found['mean']:+.1f}" + (
        f" ± {found['interval']:.1f}" if found.get("interval") else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--against", metavar="METHOD")
    arguments = parser.parse_args()
    summaries = read_summaries(arguments.results, arguments.against)
    for kind in ("own", "shared", "unseen"):
        print_table(summaries, kind, lambda found: f"{found['mean']:.1f}")
    print_table(summaries, "difference", with_interval)
    print("Against:", ", ".join(f"{n} {each['best_baseline']}" for n, each in summaries.items()))


if __name__ == "__main__":
    main()
