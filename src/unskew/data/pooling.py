"""Several examples as one, so that a patient or a lesion gets one answer and counts once."""

from dataclasses import replace

import numpy as np

from unskew.data.federation import Client, Examples, Federation
from unskew.data.identities import has_groups, units_of
from unskew.data.scaling import cells_in
from unskew.errors import InputError
from unskew.inputs.example import Indices
from unskew.inputs.stacks import Several, Stored


def per_group(federation: Federation) -> Federation:
    spec = federation.spec
    if spec.has_masks or not (spec.input.has_pixels or spec.input.is_in_tables):
        raise InputError(
            "--per group is for the classes or values of images, volumes or texts. Leave it out: "
            "a patient stays in one split, and counts once in the intervals, all the same."
        )
    parts = (each for client in federation.clients.values() for each in client.splits().values())
    if not any(map(has_groups, parts)):
        raise InputError(
            "One answer for each group needs the groups. Name their column or folder, as in "
            "--column group=lesion."
        )
    clients = {
        name: Client(*map(_by_group, client.splits().values()))
        for name, client in federation.clients.items()
    }
    return replace(federation, clients=clients, spec=replace(spec, per_group=True))


def pooled(examples: Examples, groups: Indices) -> Examples:
    """Each group is shown by its first example, and has each column's first filled cell."""
    members = _members(examples, groups)
    _fill_first_rows(examples, members)
    firsts = examples.take(np.array([rows[0] for rows in members], np.int64))
    if examples.input.is_features:
        means = [examples.store[examples.rows[rows]].mean(0) for rows in members]
        store = np.array(means or examples.store[examples.rows])
        return replace(firsts, store=store, rows=np.arange(len(members)))
    stacks = (
        Stored(examples.store, examples.rows[rows])
        if examples.stacks is None
        else Several(list(examples.stacks[rows]))
        for rows in members
    )
    return replace(firsts, stacks=np.fromiter(stacks, object, len(members)))


def _fill_first_rows(examples: Examples, members: list[Indices]) -> None:
    """In place, since all of a site's splits must keep one store of cells."""
    if examples.columns and (cells := cells_in(examples.tabular)):
        for rows in (examples.columns.rows[each] for each in members):
            firsts = np.isnan(cells[rows]).argmin(0)[None]
            cells.values[rows[0]] = np.take_along_axis(cells[rows], firsts, 0)[0]


def _by_group(examples: Examples) -> Examples:
    members = _members(examples, groups := units_of(examples))
    for rows in members:
        if (differs := (examples.truth[rows] != examples.truth[rows[0]]).nonzero()[0]).size:
            raise InputError(
                f"{examples.names[rows[0]]} and {examples.names[rows[differs[0]]]} are of one "
                "group but have different labels, so it has no one answer. Name a narrower group, "
                "as in --column group=lesion, or leave out --per group."
            )
    assert examples.identities is not None
    every = ([key for keys in examples.identities[rows] for key in keys] for rows in members)
    keys = (tuple(dict.fromkeys(each[::-1]))[::-1] for each in every)  # the group's stays last
    return replace(pooled(examples, groups), identities=np.fromiter(keys, object, len(members)))


def _members(examples: Examples, groups: Indices) -> list[Indices]:
    """The groups come as they first appear, and their rows by name."""
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups.tolist()):
        members.setdefault(group, []).append(row)
    return [np.array(sorted(rows, key=examples.names.__getitem__)) for rows in members.values()]
