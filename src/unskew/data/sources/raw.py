"""One site's own data between reading and splitting."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from unskew.config.data import ROLES, DataSettings
from unskew.config.dictionary import Dictionary, Entry, parsed
from unskew.data.patients.clues import Clue
from unskew.data.patients.words import NOBODY
from unskew.errors import HoldsMasks, InputError
from unskew.inputs import Input, InputSpec
from unskew.inputs.example import ExampleInfo
from unskew.inputs.files import input_of_files
from unskew.inputs.masks import Mask
from unskew.inputs.spec import Feature
from unskew.inputs.stacks import Source, Stored
from unskew.inputs.tables.encoding import Cells, Field
from unskew.names import key_of, tidy
from unskew.tasks import TASKS, Task
from unskew.tasks.classification import SEPARATOR

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NONE = "none"
"""As a column's name, it sets aside the groups, splits or sites that the data seems to have."""
PER_CLIENT = "per-client"
"""Says that each site numbers its own patients. The name of their column may follow a colon."""
ACROSS_CLIENTS = "across-clients"
"""Likewise, that an ID means the same patient at every site."""


@dataclass(frozen=True)
class Naming:
    """What a table calls its columns."""

    columns: dict[str, str] = field(default_factory=dict)
    """By role."""
    ignored: tuple[str, ...] = ()
    task: str = "classification"
    skip_missing: bool = False
    is_own: bool = True
    """False for the names of a finished run's data, which a later file need not have."""
    features: tuple[str, ...] = ()
    """Columns that are features, whatever they look like."""
    scope: str = ""
    """Where a patient's ID holds, if the user said so."""
    is_private: bool = False
    splits_anew: bool = False
    dictionary: Dictionary | None = None
    subgroups: tuple[str, ...] | None = None
    text_model: str = TEXT_MODEL
    takes_series: bool = True
    """Whether a folder of DICOM slices is one example."""
    joins_columns: bool = False
    """Whether the columns beside an image or a text are inputs too."""
    known: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By the key of each column that a model takes, the categories that it knows."""

    @classmethod
    def of(cls, settings: DataSettings, is_own: bool = True) -> Self:
        dictionary = parsed(settings.dictionary) if settings.dictionary else None
        columns = (dictionary.roles if dictionary else {}) | (settings.column or {})
        feature = columns.pop("feature", "")
        if dictionary and feature:
            dictionary.require_features(feature)
        if splits_anew := columns.get("split") == NONE:
            del columns["split"]
        if roles := TASKS[settings.task].label_roles:
            columns["label"] = ",".join(columns.pop(role, role) for role in roles)
        if "mask" in columns and not TASKS[settings.task].has_masks:
            raise HoldsMasks("The manifest")
        if TASKS[settings.task].has_masks:
            columns["label"] = columns.pop("mask", columns.get("label", "mask"))
        scope, _, group = columns.get("group", "").partition(":")
        if is_scoped := scope in (PER_CLIENT, ACROSS_CLIENTS):
            columns = {role: name for role, name in (columns | {"group": group}).items() if name}
        return cls(
            columns,
            settings.ignore_column or (),
            settings.task,
            settings.skip_unreadable,
            is_own,
            features=(feature, *feature.split(",")) if feature else (),
            scope=scope * is_scoped,
            is_private=settings.epsilon is not None,
            splits_anew=splits_anew,
            dictionary=dictionary,
            subgroups=settings.subgroup,
            text_model=settings.text_model or TEXT_MODEL,
            takes_series=settings.per != "example",
        )

    def for_model(self, table: Sequence[Feature]) -> Self:
        """Its columns are features, and their cells mean what they did in training."""
        known: dict[str, frozenset[str]] = {}
        for each in table:
            key = key_of(each.column)
            known[key] = known.get(key, frozenset()) | {each.level} - {""}
        return replace(self, features=(*self.features, *(f.column for f in table)), known=known)

    @property
    def group(self) -> str:
        """What the user said to group by, if anything."""
        return self.columns.get("group", "")

    @property
    def label(self) -> str:
        return self.columns.get("label", "label")

    @property
    def label_entry(self) -> Entry | None:
        return self.dictionary.entries.get(key_of(self.label)) if self.dictionary else None

    @property
    def settled(self) -> set[str]:
        """The keys of the columns that the user has vouched for. A drafted range is too wide."""
        entries = self.dictionary.entries if self.dictionary else {}
        stated = (
            key for key, e in entries.items() if e.levels or (e.has_range and not e.quantiles)
        )
        return {*map(key_of, self.features), *stated}

    @property
    def is_one_site(self) -> bool:
        return self.columns.get("client") == NONE

    def candidates(self) -> dict[str, list[str]]:
        """By role, every name that may stand in the header."""
        names = {role: [role, self.columns.get(role, role)] for role in ROLES}
        names = {role: each + self._beside_masks(role) for role, each in names.items()}
        return names | {"label": [*names["label"], *self._marks]}

    def column_for(self, role: str, header: Collection[str]) -> list[str]:
        """The keys of a role's columns. Only a label may have several."""
        options = [[self.columns.get(role, role)], self._marks * (role == "label")]
        options += [] if self.is_own else [[role]]
        options += [self._beside_masks(role)] * (role not in self.columns or not self.is_own)
        keys = ([key_of(name) for name in names] for names in options)
        return next((each for each in keys if each and set(each) <= set(header)), [])

    def _beside_masks(self, role: str) -> list[str]:
        """Another usual name. Beside a label it could be an ID, or a site of the body."""
        name = {"path": "image", "client": "site"}.get(role)
        return [name] if name and TASKS[self.task].has_masks else []

    @property
    def _marks(self) -> list[str]:
        has_several = TASKS[self.task].is_multi_label or TASKS[self.task].label_roles
        return self.columns.get("label", "").split(",") if has_several else []


@dataclass(slots=True)
class Annotation:
    """What the user said about one example."""

    name: str
    label: str
    split: str = ""
    """Empty where the choice is left to us."""
    group: str = ""
    subgroups: tuple[tuple[str, str], ...] = ()
    mask: Mask | None = None


def group_of(annotation: Annotation) -> str:
    """Empty for a cell such as NA, which is how many programs write an empty one."""
    return "" if annotation.group.casefold() in NOBODY else annotation.group


@dataclass(frozen=True)
class RawDataset:
    """A site's examples, unreadable ones included. Row i of each field is the same example."""

    where: str
    """How a message refers to this site's data."""
    input: Input
    annotations: list[Annotation]
    inputs: NDArray[Any]
    infos: list[ExampleInfo]
    fields: tuple[Field, ...] | None = None
    """Of a table, whose `inputs` are raw cells."""
    unused: Sequence[str] = ()
    """The columns that play no part."""
    clues: Sequence[Clue] = ()
    """What may tell who the patient is."""
    grouped_by: str = ""
    suspect: str = ""
    """The names of the clue that does, or of one that only the user can judge."""
    doubts: tuple[str, ...] = ()
    """What the user must settle before this data is trained on, each with the way to do so."""
    keys_as_read: Sequence[tuple[str, ...]] = ()
    """What each row shared with its copies before columns were left out."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """By the key of a column, why it cannot be read. That matters only if it is a feature."""
    beside: Cells | None = None
    """Those of the other columns of a manifest, or of a table of texts."""

    @property
    def cells(self) -> Cells | None:
        return None if self.fields is None else Cells(self.inputs, self.fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example. A table has no features until the sites agree on them."""
        return (0,) if self.cells else self.inputs.shape[1:]

    def doubting(self, *doubts: str) -> Self:
        return replace(self, doubts=(*self.doubts, *doubts))

    @property
    def readable(self) -> list[int]:
        return [row for row, info in enumerate(self.infos) if not info.problem]

    @property
    def unreadable(self) -> list[str]:
        """Their names."""
        return [annotation.name for annotation, info in self.described() if info.problem]

    @property
    def groups(self) -> list[str]:
        return list(map(group_of, self.annotations))

    def ungrouped(self) -> tuple[list[int], list[str], list[str]]:
        """The rows that have no group, with their digests and their labels."""
        rows = [row for row, group in enumerate(self.groups) if not group]
        return rows, [self.infos[k].digest for k in rows], [self.annotations[k].label for k in rows]

    def described(self) -> Iterator[tuple[Annotation, ExampleInfo]]:
        return zip(self.annotations, self.infos, strict=True)

    def texts(self) -> tuple[list[str], list[str]]:
        """Each example's label, and each one's name."""
        return [each.label for each in self.annotations], [each.name for each in self.annotations]

    def renamed(self, class_map: Mapping[str, str], task: Task) -> Self:
        spellings = {key_of(old): tidy(new) for old, new in class_map.items()}
        labels = self.texts()[0]
        new = {label: task.respelt(label, spellings) for label in set(labels)}
        return self._labelled([new[label] for label in labels])

    def stratified(self, task: Task) -> Self:
        """With the labels that the splits go by."""
        return self._labelled(task.split_strata(*self.texts(), self.where))

    def _labelled(self, labels: Sequence[str]) -> Self:
        pairs = zip(self.annotations, labels, strict=True)
        return replace(self, annotations=[replace(each, label=label) for each, label in pairs])


Datasets = Mapping[str, RawDataset]
"""By site."""


@dataclass
class Listing:
    """A site's files, not yet decoded."""

    where: str
    annotations: list[Annotation]
    paths: list[str]
    unused: Sequence[str] = ()
    clues: Sequence[Clue] = ()
    doubts: tuple[str, ...] = ()
    beside: Cells | None = None


class Group(NamedTuple):
    """Of examples to predict on."""

    scope: str
    name: str


class Listed(NamedTuple):
    """Files to predict on, with what a manifest says of them."""

    paths: list[str]
    names: list[str]
    groups: list[Group]
    columns: Stored | None


def decoded(
    listings: Mapping[str, Listing], source: Path, spec: InputSpec
) -> dict[str, RawDataset]:
    datasets = {}
    for name, each in listings.items():
        kind = input_of_files(each.paths)
        owner = f"{source.resolve()}\0{name}"
        inputs, infos = kind.read_files(each.paths, spec.of_client(name), owner)
        for row, annotation in enumerate(each.annotations):
            infos[row] = _with_mask(annotation, infos[row])
        dataset = RawDataset(each.where, kind.kind_of(infos), each.annotations, inputs, infos)
        datasets[name] = replace(
            dataset, unused=each.unused, clues=each.clues, doubts=each.doubts, beside=each.beside
        )
    return datasets


def _with_mask(annotation: Annotation, info: ExampleInfo) -> ExampleInfo:
    """The label becomes the mask's values, and a mask that does not fit becomes a problem."""
    if not annotation.mask or info.problem:
        return info
    if not isinstance(info.stack, Source):
        raise InputError(f"{annotation.name} is neither an image nor a volume, so it has no mask.")
    try:
        annotation.mask = Mask.of(annotation.mask.path, info.stack)
    except InputError as error:
        return info._replace(problem=str(error))
    annotation.label = SEPARATOR.join(annotation.mask.classes.values())
    return info
