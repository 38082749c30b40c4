"""Whether equal IDs at two sites are one patient's, or each site numbers its own."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from unskew.data.sources.raw import ACROSS_CLIENTS, PER_CLIENT, Datasets
from unskew.names import flag

_FEWEST_SHARED = 3
_AGREEING = 0.25
"""How often one patient's labels differ, at most, as a share of how often strangers' do."""


class Overlap:
    def __init__(self, datasets: Datasets, ids: Mapping[str, Sequence[str]]) -> None:
        """`ids` has each example's, by site. An empty one names nobody."""
        self._datasets = datasets
        labels: dict[str, dict[str, str]] = defaultdict(dict)
        for name, own in ids.items():
            for patient, each in zip(own, datasets[name].annotations, strict=True):
                if patient:
                    labels[patient][name] = each.label
        self.shared = {patient: held for patient, held in labels.items() if len(held) > 1}
        self._all = Counter(name for held in labels.values() for name in held)
        self._common = Counter(name for held in self.shared.values() for name in held)
        self.has_repeats = self._all.total() < sum(sum(map(bool, own)) for own in ids.values())

    @property
    def mostly_shared(self) -> str:
        """A site most of whose IDs occur elsewhere, if there is one."""
        counts = self._common.items()
        return next((n for n, c in counts if c >= _FEWEST_SHARED and 2 * c > self._all[n]), "")

    @property
    def is_chance(self) -> bool:
        """Whether many IDs are shared, and their labels agree little more than strangers' do."""
        if not self.mostly_shared:
            return False
        pairs = [list(held.values())[:2] for held in self.shared.values()]
        firsts, seconds = (Counter(side) for side in zip(*pairs, strict=True))
        by_chance = len(pairs) - sum(firsts[k] * seconds[k] for k in firsts) / len(pairs)
        return sum(first != second for first, second in pairs) >= _AGREEING * by_chance

    def advice(self, client: str, column: str) -> str:
        """Taking two patients for one leaks nothing, so it is what happens until the user says."""
        own, same = (
            flag("--column", f"group={scope}{f':{column}' * bool(column)}")
            for scope in (PER_CLIENT, ACROSS_CLIENTS)
        )
        return (
            f"{self._datasets[client].where}: {self._common[client]} of its {self._all[client]} "
            "patients have an ID that occurs at another site too, and each such ID counts as one "
            f"patient. If each site numbers its own, pass {own}, and more of them can be scored. "
            f"Otherwise {same} ends this warning."
        )
