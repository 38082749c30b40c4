"""Small cells of a table, rounded at random to no patient or to the floor.

Setting them all to zero would reverse a risk factor wherever the ill are few. Leaving their
patients out would make other cells small, until few were left.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.identities import group_keys, patients_in
from unskew.inputs.example import Indices
from unskew.inputs.tables.encoding import Cells, Encoded
from unskew.randomness import generator

Mask = NDArray[np.bool_]
GAP = 0


def without_rare_cells(examples: Examples, strata: Sequence[Mask], floor: int) -> Examples:
    """Each column's cells are counted within each stratum, such as a class."""
    table = examples.store if isinstance(examples.store, Encoded) else None
    values = np.array(table.cells[examples.rows] if table else examples.inputs())
    fields = table.cells.fields if table else ()
    is_text = np.isin(np.arange(values.shape[1]), [i for i, f in enumerate(fields) if f.levels])
    keys, patients = np.unique(group_keys(examples), return_inverse=True)
    has_cells = is_text | np.any([_has_cells(values[rows]) for rows in strata], 0)
    for place in np.flatnonzero(has_cells).tolist():
        column = _Column(values[:, place], bool(is_text[place]), patients, floor)
        rng = generator(int(keys.sum()), place)  # the same for the same patients, and secret
        for rows in strata:
            column.round(np.flatnonzero(rows), rng)
    store = Encoded(Cells(values, fields), table.features) if table else values
    return replace(examples, store=store, rows=np.arange(len(values)))


def patients_off_the_usual(values: NDArray[Any], patients: Indices) -> int:
    """Of a column of numbers, how many patients its mean and spread tell of."""
    is_filled = ~np.isnan(values)
    return patients_in(patients[is_filled & (values != _middle(values[is_filled]))])


@dataclass(frozen=True)
class _Column:
    """Gaps and categories are cells. Numbers have two more: one that most hold, and the rest."""

    values: NDArray[Any]
    """They are changed in place."""
    is_text: bool
    patients: Indices
    floor: int

    def round(self, rows: Indices, rng: np.random.Generator) -> None:
        every = self._cells(rows)
        cells, patients = every[rows], self.patients[rows]
        sizes = _sizes(cells, patients)
        if not (small := np.flatnonzero((sizes > 0) & (sizes < self.floor))).size:
            return
        at_site = _sizes(every, self.patients)
        if sizes.max() < self.floor:
            host = self._host(at_site)
            self.values[rows] = self._typical(every == host if at_site[host] >= self.floor else [])
            return
        host = self._host(sizes)
        # A cell is raised only if the site has enough of it to name it, and to give it a value.
        raised = [
            c for c in small if at_site[c] >= self.floor > sizes[c] > self.floor * rng.random()
        ]
        fills = {cell: self._typical(every == cell) for cell in raised}
        self.values[rows[np.isin(cells, small)]] = self._typical(rows[cells == host])
        spare = rng.permutation(np.unique(patients[cells == host]))[self.floor :]
        for cell in raised:
            lent = spare[~np.isin(spare, patients[cells == cell])]
            if len(lent := lent[: self.floor - sizes[cell]]) == self.floor - sizes[cell]:
                spare, is_lent = spare[~np.isin(spare, lent)], np.isin(patients, lent)
                self.values[rows[(cells == cell) | (is_lent & (cells == host))]] = fills[cell]

    def _cells(self, rows: Indices) -> Indices:
        """For all of the site's rows, by what is usual in some."""
        is_filled = ~np.isnan(self.values)
        if self.is_text:
            return np.asarray(np.nan_to_num(self.values + 1), np.int64)
        is_usual = self.values == _middle(self.values[rows[is_filled[rows]]])
        is_common = 2 * is_usual[rows].sum() >= is_filled[rows].sum()
        return np.asarray(2 * is_filled - (is_usual & is_common))

    def _host(self, sizes: Indices) -> int:
        """The largest cell. Gaps take the others only if nothing else can."""
        return int(sizes[1:].argmax()) + 1 if sizes[1:].max(initial=0) >= self.floor else GAP

    def _typical(self, rows: Any) -> float:
        """Of some rows of one cell."""
        values = self.values[rows]
        return float(values.mean(dtype=float)) if len(values) else np.nan


def _sizes(cells: Indices, patients: Indices) -> Indices:
    step = int(patients.max()) + 1
    return np.bincount(np.unique(cells * step + patients) // step)


def _has_cells(block: NDArray[Any]) -> Mask:
    """Whether each column has gaps, or a value that half of its rows hold."""
    return np.asarray(np.isnan(block).any(0) | ((block == _middle(block)).mean(0) >= 0.5))


def _middle(values: NDArray[Any]) -> Any:
    """A median that is one of the values. If most rows hold one value, it is that."""
    return np.quantile(values, 0.5, 0, method="lower") if len(values) else np.nan
