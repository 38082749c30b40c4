"""What `unskew inspect` found."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unskew.cli.printing.tables import print_table
from unskew.inputs import INPUTS
from unskew.tasks import TASKS
from unskew.text import printable, some

MOST_LISTED = 5
MOST_COLUMNS = 12
"""With more sites than this, classes are counted over all of them."""


def print_inspection(found: Mapping[str, Any]) -> None:
    _print_counts(found)
    print()
    _print_files(found)
    _print_columns(found)
    print()
    _print_skew(found["skew"])


def _print_counts(found: Mapping[str, Any]) -> None:
    clients, classes, shape = found["clients"], found["classes"], found["input_shape"]
    if found["columns"]:
        kind = f"rows of {len(found['columns'])} columns"
    elif INPUTS[found["input"]].has_pixels:  # the files' own sizes are listed below
        kind = f"{'groups' if found['per_group'] else found['input']}, read at {shape[0]} px"
    else:
        kind = INPUTS[found["input"]].describe(tuple(shape))
    classes = classes if TASKS[found["task"]].has_classes else {}
    kinds = f"{len(classes)} classes, " * bool(classes)
    print(f"{len(clients)} sites, {kinds}{found['examples']:,} {kind}.\n")
    counts = ["examples", "train", "validation", "test"]
    print_table(["site", *counts], [[n, *(c[key] for key in counts)] for n, c in clients.items()])
    if not classes:
        return
    print()
    shown = clients if len(clients) <= MOST_COLUMNS else {}
    rows = [[name, n, *(c["classes"][name] for c in shown.values())] for name, n in classes.items()]
    print_table(["class", "all", *shown], rows)


def _print_files(found: Mapping[str, Any]) -> None:
    for kind in ("sizes", "modes"):
        counts = sum((Counter(client[kind]) for client in found["clients"].values()), Counter())
        if common := [f"{value} ({count:,})" for value, count in counts.most_common() if value]:
            print(f"{kind.capitalize()}: {', '.join(_first_of(common))}")
    copies = [
        " = ".join(_first_of(same["names"]))
        + (" (with different labels)" if len(same["labels"]) > 1 else "")
        for same in found["duplicates"]
    ]
    problems = [
        file["problem"] if file["name"] in file["problem"] else f"{file['name']}: {file['problem']}"
        for file in found["unreadable"]
    ]
    for title, lines in {"Sets of identical examples": copies, "Unreadable": problems}.items():
        print(f"{title}: {len(lines) or 'none'}", *_first_of(lines), sep="\n  ")
    if problems:
        print("Training stops at these unless you pass --skip-unreadable.")


def _print_columns(found: Mapping[str, Any]) -> None:
    if unused := found["unused_columns"]:
        print(f"Unused columns: {some(unused, 30)}")
    if clues := sorted(set(found["grouped_by"].values())):
        print(printable(f"Patients are told apart by: {some(clues)}"))
    if found["doubts"]:
        print("Training stops until this is settled:", *found["doubts"], sep="\n  ")
    if found["columns"]:
        lines = list(map(printable, found["differences"]))
        print(f"Differences between sites' columns: {len(lines) or 'none'}", *lines, sep="\n  ")


def _print_skew(skew: Mapping[str, Any]) -> None:
    for kind, measured in skew.items():
        if measured is None:
            print(f"Skew in {kind}: too few sites or examples to tell.")
        else:
            print(f"Skew in {kind}: {measured['level']} ({measured['score']:.2f} of 1).")
    if probe := skew["appearance"]:
        print(
            f"A linear probe tells the site of {probe['probe_accuracy']:.0%} of examples; "
            f"chance is {probe['chance']:.0%}."
        )


def _first_of(items: Sequence[str]) -> list[str]:
    rest = len(items) - MOST_LISTED
    return [*map(printable, items[:MOST_LISTED]), *([f"and {rest:,} more"] if rest > 0 else [])]
