"""Puts each example in its patient's group, or says what must be settled first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from unskew.data.patients import paths
from unskew.data.patients.clues import Clue
from unskew.data.patients.judging import is_patients_by_name, judge, meaning
from unskew.data.patients.overlap import Overlap
from unskew.data.patients.resemblance import Resemblance, Traits, could_inflate, resemblance
from unskew.data.repeats import comes_in_runs
from unskew.data.sources.raw import ACROSS_CLIENTS, NONE, PER_CLIENT, Datasets, Naming, RawDataset
from unskew.errors import InputError
from unskew.inputs.images.dicom.patients import patients_of, studies_of
from unskew.names import flag, key_of, warn
from unskew.text import printable, some

_MOST_JUDGED = 50
"""Of a very wide table, only the columns with most values are."""


def with_patients(datasets: Datasets, naming: Naming) -> dict[str, RawDataset]:
    if naming.group == NONE:
        return dict(datasets)
    finder = _Finder(datasets, naming)
    grouped = {name: finder.grouped(name) for name in datasets}
    if not naming.group:
        grouped |= _with_overlooked(grouped, naming)
        grouped = {name: _unless_in_runs(dataset) for name, dataset in grouped.items()}
    is_per_client = naming.scope == PER_CLIENT
    if naming.is_own and not naming.scope:
        overlap = Overlap(grouped, {name: each.groups for name, each in grouped.items()})
        if overlap.has_repeats and (name := overlap.mostly_shared):
            warn(overlap.advice(name, naming.group))
        is_per_client = not (overlap.has_repeats or naming.is_private) and overlap.is_chance
    if is_per_client:
        for name, dataset in grouped.items():
            own = [group and f"{name}/{group}" for group in dataset.groups]
            grouped[name] = _in_groups(dataset, own, replaces=True)
    return grouped


def summary(datasets: Datasets, naming: Naming) -> str:
    """One line on who the patients were taken to be."""
    groups = [group for dataset in datasets.values() for group in dataset.groups]
    if not (count := len(set(groups) - {""})):
        return "No examples are grouped by patient, so all but copies count as separate patients."
    clues = set()
    for dataset in (d for d in datasets.values() if any(d.groups)):
        has_headers = any(info.patient for info in dataset.infos)
        unnamed = "the DICOM headers" if has_headers else "'group'"
        clues.add(repr(name) if (name := dataset.grouped_by or naming.group) else unnamed)
    rest = f" The other {groups.count('')} count as one patient each." * ("" in groups)
    return (
        f"Grouped by {some(sorted(clues))}: {len(groups) - groups.count('')} examples of {count} "
        f"patients or groups.{rest}"
    )


class _Finder:
    """The sites are judged together, since a small one shows too little."""

    def __init__(self, datasets: Datasets, naming: Naming) -> None:
        self.datasets, self.naming = datasets, naming
        self.traits = {name: Traits(each, naming.task) for name, each in datasets.items()}
        self.holders: dict[str, list[tuple[Clue, Traits]]] = defaultdict(list)
        for name, dataset in datasets.items():
            for clue in dataset.clues:
                self.holders[key_of(clue.name)].append((clue, self.traits[name]))
        self.shared = _at_several_clients(datasets, naming)
        self.alike = cache(self._alike)

    def grouped(self, client: str) -> RawDataset:
        dataset = self.datasets[client]
        is_given = any(each.group for each in dataset.annotations)
        if self.naming.group and not is_given and (clue := self._asked_for(dataset)):
            return _by_clue(dataset, clue)
        dataset = _in_groups(dataset, patients_of(dataset.infos))
        if is_given and not self.naming.group:
            dataset = self._checked(dataset)
        elif not is_given and not all(each.group for each in dataset.annotations):
            dataset = self._found(dataset, self.traits[client])
            if self.naming.is_private and dataset.grouped_by:
                # Else one patient's second visit would decide where all the others go.
                dataset = dataset.doubting(
                    f"{dataset.where}: {dataset.grouped_by!r} seems to name the patient. Under "
                    f"--epsilon you must say whom to protect, so pass {_flag(dataset.grouped_by)} "
                    f"or, to protect single examples, {_flag(NONE)}."
                )
        return _by_study(dataset)

    def _asked_for(self, dataset: RawDataset) -> Clue | None:
        clues = {key_of(clue.name): clue for clue in dataset.clues}
        wanted = key_of(self.naming.group)
        if wanted not in clues and paths.NAMES.fullmatch(wanted) and self.naming.is_own:
            raise InputError(
                f"{dataset.where} has no {self.naming.group!r} to group by. Choose one of: "
                f"{some([*clues, NONE])}."
            )
        return clues.get(wanted)

    def _checked(self, dataset: RawDataset) -> RawDataset:
        """A column may be called `group` without being the widest that there is."""
        groups = [group or row for row, group in enumerate(dataset.groups)]
        for clue in dataset.clues:
            if clue.kind == "column" and _names_patients(clue):
                pairs = {pair for pair in zip(clue.texts(), groups, strict=True) if pair[0]}
                if len(pairs) > len(clue.values):
                    return dataset.doubting(
                        f"{dataset.where}: rows with the same {clue.name!r} lie in different "
                        "groups, so a patient could be both trained on and tested. Pass "
                        f"{_flag(clue.name)} if it names the patient, or else {_flag('group')}."
                    )
        return dataset

    def _found(self, dataset: RawDataset, traits: Traits) -> RawDataset:
        named = [c for c in dataset.clues if self._is_named(c) and self._recurs(c)]
        if named:  # the fullest and then the widest, so that a patient wins over a lesion
            return _by_clue(dataset, min(named, key=_rank))
        if any(map(_names_patients, dataset.clues)):
            return dataset  # each example is of another patient
        columns = [c for c in dataset.clues if c.kind == "column" and c.repeats]
        columns.sort(key=lambda c: (not meaning(c), c.numbers is not None, -len(c.values)))
        others = [clue for clue in dataset.clues if clue.kind != "column" and clue.repeats]
        for clue in columns[:_MOST_JUDGED] + others:
            key = key_of(clue.name)
            spread = sum(len(each.values) for each, _ in self.holders[key])
            if clue.kind == "column":  # every site has the same few categories
                spread = len({value for each, _ in self.holders[key] for value in each.values})
            verdict = judge(clue, traits.labels.values, spread, partial(self.alike, key))
            if verdict == "surely":
                return _by_clue(dataset, clue)
            if verdict == "perhaps":
                return replace(dataset, suspect=clue.name).doubting(_question(dataset, clue))
        return dataset

    def _is_named(self, clue: Clue) -> bool:
        """A later file may hold a single patient, who must still be recognised."""
        is_later = not self.naming.is_own and meaning(clue) == "patient" and not clue.repeats
        return is_later or is_patients_by_name(clue)

    def _recurs(self, clue: Clue) -> bool:
        """An ID that occurs once says nothing, and so leaves the splits as they are without it."""
        if clue.repeats or meaning(clue) != "patient":
            return clue.repeats
        return not self.naming.is_own or not self.shared.isdisjoint(clue.values)

    def _alike(self, key: str) -> Resemblance:
        found = resemblance(self.holders[key])
        # Labels also agree by the index of joined frames that were each sorted by label, and by a
        # column that was left out for giving the label away.
        is_explained = key in ("index", *map(key_of, self.naming.ignored))
        return found._replace(in_labels=False) if is_explained else found


def _with_overlooked(datasets: Datasets, naming: Naming) -> dict[str, RawDataset]:
    """Asks about an identifier whose values span the groups, if that could raise the scores."""
    holders: dict[str, dict[str, tuple[Clue, Traits]]] = defaultdict(dict)
    features = set(map(key_of, naming.features))
    for name, dataset in datasets.items():
        if dataset.suspect or _knows_patients(dataset):
            continue
        traits = Traits(dataset, naming.task)
        for clue in dataset.clues:
            is_open = clue.name != dataset.grouped_by and key_of(clue.name) not in features
            if clue.kind == "column" and clue.repeats and meaning(clue) and is_open:
                holders[key_of(clue.name)][name] = clue, traits
    asked: dict[str, RawDataset] = {}
    for held in holders.values():
        pairs = list(held.values())
        if all(_numbers_classes(*pair) for pair in pairs) or not could_inflate(pairs):
            continue
        for name, (clue, _) in held.items():
            dataset = datasets[name]
            question = _question(dataset, clue, dataset.grouped_by or "group" * any(dataset.groups))
            asked.setdefault(name, replace(dataset, suspect=clue.name).doubting(question))
    return asked


def _knows_patients(dataset: RawDataset) -> bool:
    """Then a wider identifier is a ward's or a doctor's."""
    return all(info.patient for info in dataset.infos) or any(map(_names_patients, dataset.clues))


def _names_patients(clue: Clue) -> bool:
    return meaning(clue) == "patient" and is_patients_by_name(clue)


def _numbers_classes(clue: Clue, traits: Traits) -> bool:
    """As `class_id` does beside the name of the class."""
    pairs = set(zip(clue.codes.tolist(), traits.strata.tolist(), strict=True))
    is_one_to_one = len(pairs) == len(clue.values) == len({label for _, label in pairs})
    return is_one_to_one and meaning(clue) != "patient"


def _at_several_clients(datasets: Datasets, naming: Naming) -> set[str]:
    """The IDs of patients who went to more than one."""
    columns: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for name, dataset in datasets.items():
        for place, clue in enumerate(c for c in dataset.clues if meaning(c) == "patient"):
            columns[place][name] = clue.texts()
    overlaps = (Overlap(datasets, held) for held in columns.values())
    is_said = naming.scope == ACROSS_CLIENTS
    return {patient for o in overlaps if is_said or not o.is_chance for patient in o.shared}


def _rank(clue: Clue) -> tuple[bool, bool, int, int]:
    is_frames = clue.name == "stem" and clue.kind == "file"
    return meaning(clue) != "patient", is_frames, -int(clue.counts.sum()), len(clue.values)


def _by_clue(dataset: RawDataset, clue: Clue) -> RawDataset:
    return replace(_in_groups(dataset, clue.texts()), grouped_by=clue.name)


def _unless_in_runs(dataset: RawDataset) -> RawDataset:
    if not (dataset.cells and comes_in_runs(*dataset.ungrouped()[1:])):
        return dataset
    return dataset.doubting(
        f"{dataset.where}: equal rows come in runs, as if each patient had several, and the scores "
        "would then be too high. Keep one row a patient, or add their IDs in a column named group. "
        "If the rows are unrelated and merely sorted, pass --column group=none."
    )


def _by_study(dataset: RawDataset) -> RawDataset:
    """For DICOM images whose patient nothing else has told."""
    rows = [row for row, each in enumerate(dataset.annotations) if not each.group]
    if not (rows := [row for row in rows if dataset.infos[row].is_dicom]):
        return dataset
    studies = studies_of(dataset.infos)
    if len(rows) > 1 and all(dataset.infos[row].patient and not studies[row] for row in rows):
        return dataset.doubting(
            f"{dataset.where}: the DICOM images all have one patient ID or one study, so no other "
            "patient is left to test on. If an anonymiser made them so, put each patient's in a "
            f"folder of their own. If each is of another patient, pass {_flag(NONE)}."
        )
    warn(
        f"{dataset.where}: {len(rows)} DICOM images, such as {dataset.annotations[rows[0]].name}, "
        "have no patient ID of their own, so only their study, if they name one, keeps them "
        "together. If a patient has several, put each patient's images in a folder of their own."
    )
    return _in_groups(dataset, studies)


def _in_groups(dataset: RawDataset, groups: Sequence[str], replaces: bool = False) -> RawDataset:
    annotations = [
        replace(each, group=group) if group and (replaces or not each.group) else each
        for each, group in zip(dataset.annotations, groups, strict=True)
    ]
    return replace(dataset, annotations=annotations)


def _question(dataset: RawDataset, clue: Clue, otherwise: str = "") -> str:
    repeated = some([v for v, count in zip(clue.values, clue.counts, strict=True) if count > 1], 3)
    seen = {
        "column": f"rows with the same {clue.name!r} are alike, as one patient's are",
        "folder": f"the folders {repeated} may each hold one patient's images",
        "file": f"the files whose names begin with {repeated} may each be one patient's",
    }
    return printable(
        f"{dataset.where}: {seen[clue.kind]}. A patient who is both trained on and tested makes "
        f"the scores too high. If they are, pass {_flag(clue.name)}. If not, pass "
        f"{_flag(otherwise or NONE)}."
    )


def _flag(name: str) -> str:
    return flag("--column", f"group={name}")
