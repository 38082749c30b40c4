"""Notices a site whose labels mean the opposite of the others'."""

import numpy as np

from unskew.data import Examples, Federation, group_numbers
from unskew.engine.client.folds import head_outputs
from unskew.errors import InputError
from unskew.methods.closed_form import Company
from unskew.metrics import binary_score
from unskew.tasks import TASKS

MOST_ROWS, FEWEST_PATIENTS_A_SIDE = 5000, 20
REVERSED = 0.35
"""An AUROC that is surely below this is no difference between patients."""


def check_labels(site: str, train: Examples, federation: Federation, company: Company) -> None:
    """The other sites' model must not rank this site's patients of a class below the rest."""
    task = TASKS[federation.spec.task]
    if not (company.others and federation.spec.table and task.has_classes):
        return
    some = train.take(slice(None, None, -(-len(train) // MOST_ROWS)))
    some = some.take(np.sort(np.unique(group_numbers(some), return_index=True)[1]))
    outputs = head_outputs(company.head, company.head.shared(company.others), some)
    held, predicted = task.marked(some.truth, len(federation.classes)), task.predicted(outputs)
    for place, name in enumerate(federation.classes):
        fewest = min(held[:, place].sum(), (~held[:, place]).sum())
        is_known = not task.is_single_label or company.others.known[place]
        if (
            fewest >= FEWEST_PATIENTS_A_SIDE
            and is_known
            and company.others.counts.sum() > len(some) / 2
        ):
            auroc = binary_score("auroc", predicted[:, place], held[:, place], held[:, place])
            if auroc is not None and auroc + 2 * (auroc * (1 - auroc) / fewest) ** 0.5 < REVERSED:
                raise InputError(
                    f"At {site}, the patients with {name!r} are those whom the other sites' model "
                    f"finds least likely to have it (AUROC {auroc:.2f}). The labels seem to mean "
                    "the opposite here or there. Correct them, as --class-map can at a real site, "
                    "and have all sites start again. If they are right, the sites cannot help each "
                    "other, so use --method local-linear."
                )
