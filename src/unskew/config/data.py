"""Settings that decide which examples each site holds."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from unskew.config.base import Options, listed, one_or_many, pairs
from unskew.config.dictionary import as_text

Corruption = Literal["none", "noise", "blur", "pixelate", "jpeg", "dark", "faded", "grey", "tint"]
ROLES = ("path", "label", "client", "group", "split")

MOST_SPLITS = 100
"""Of an assessment."""
NAMING_SETTINGS = frozenset({"column", "ignore_column", "class_map", "subgroup"})
"""These say what a file calls things, so each real site and each later file may have its own."""
_ALIASES = {"site": "client", "image": "path"}


def _by_role(value: Any) -> Any:
    """`site` is stored as `client`. In a table merged from layers, the later of the two wins."""
    given = pairs(value)
    if not isinstance(given, Mapping):
        return given
    for role in given.keys() - {*ROLES, *_ALIASES, "feature", "text", "mask", "time", "event"}:
        raise ValueError(
            f"{role!r} is not among the roles label, site, group, path, mask, text, split, "
            "feature, time and event"
        )
    columns = {_ALIASES.get(role, role): name for role, name in given.items()}
    if len(columns) < len(given) and given is not value:
        raise ValueError("a role is given twice: site and client are one, as are image and path")
    return columns


Columns = Annotated[dict[str, str], BeforeValidator(_by_role)]
Pairs = Annotated[dict[str, str], BeforeValidator(pairs)]
Window = Annotated[tuple[float, Annotated[float, Field(ge=1)]], BeforeValidator(listed)]


class DataSettings(Options):
    """How a source is read and split. None leaves the choice to the source."""

    task: str = Field(
        "classification",
        description="What a label is: classification, multi-label, regression, survival, "
        "segmentation, or a task that you have added. Masks beside images mean segmentation.",
    )
    column: Columns | None = Field(
        None,
        description="The column that has a role, as in label=diagnosis. The roles are label, site, "
        "group (the patient), path, mask, text, split and feature, and for survival time and "
        "event.",
    )
    per: Literal["example", "group"] | None = Field(
        None,
        description="What gets one answer and counts once in the scores: each image or text, or "
        "each group, such as a patient. Unless you set it, the slices of a DICOM series do.",
    )
    dictionary: Annotated[str, BeforeValidator(as_text)] | None = Field(
        None,
        description="A file that states each column's role, type and allowed values: a Table "
        "Schema in JSON, or REDCap's dictionary as CSV.",
    )
    ignore_column: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] | None = Field(
        None, description="A column of a table to leave out of the features."
    )
    class_map: Pairs | None = Field(
        None, description="Another spelling of a class, as in krank=ill."
    )
    subgroup: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] | None = Field(
        None,
        description="A column by which to break the scores down, as in sex or age=50,65. Unless "
        "you set it, columns named sex, gender or age are used.",
    )
    text_model: str | None = Field(
        None,
        description="The model of sentence-transformers for a column of text, by its name on the "
        "hub or its folder. Unless you set it, that is all-MiniLM-L6-v2, which knows English.",
    )
    window: Window | None = Field(
        None, description="The centre and width of the window for CT or grey DICOM, as in 40,400."
    )
    data_dir: str | None = Field(None, description="The folder that holds the benchmarks' files.")
    image_size: int | None = Field(
        None,
        ge=8,
        le=1024,
        description="The side, in pixels, of the square that images are resized to.",
    )
    validation_share: float = Field(
        0.15,
        ge=0,
        lt=1,
        description="The share of each site's examples that is kept for validation.",
    )
    test_share: float = Field(
        0.2, ge=0, lt=1, description="The share of each site's examples that is kept for testing."
    )
    split_seed: int = Field(
        0, ge=0, description="The seed of the splits, and of how data is dealt to simulated sites."
    )
    skip_unreadable: bool = Field(
        False, description="Skip and count examples that cannot be read, instead of stopping."
    )
    examples_per_client: int | None = Field(
        None, ge=1, description="The most training and validation examples that a site keeps."
    )

    epsilon: float | None = Field(
        None,
        ge=0.01,
        le=100,
        description="The budget of differential privacy for all that leaves a site. A lower one is "
        "more private.",
    )
    delta: float | None = Field(
        None,
        ge=1e-12,
        le=0.01,
        description="The chance that the guarantee of epsilon fails. Unless you set it, it is "
        "1e-5, or less at a site of over 10,000 patients.",
    )

    trusted_sites: int | None = Field(
        None,
        ge=1,
        description="Under epsilon, the sites share the noise, and the guarantee holds as long as "
        "this many keep theirs secret. Unless you set it, each site trusts only itself.",
    )
    deal: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Pool the data, and deal it to this many simulated sites.",
    )
    label_skew: float | None = Field(
        None,
        gt=0,
        description="The Dirichlet alpha of the simulated sites' classes. A lower one gives more "
        "skew.",
    )
    quantity_skew: float | None = Field(
        None,
        gt=0,
        description="The Dirichlet alpha of the simulated sites' sizes. A lower one gives more "
        "skew.",
    )
    corruptions: Annotated[tuple[Corruption, ...], BeforeValidator(listed)] | None = Field(
        None,
        description="The changes that the simulated sites' images get in turn, as in "
        "none,blur,dark.",
    )

    clients: int | None = Field(
        None, ge=1, le=10_000, description="The number of sites in a benchmark."
    )
    skew: str | None = Field(
        None, description="The attribute that differs between a benchmark's sites."
    )
    skew_strength: float | None = Field(
        None, ge=0, le=1, description="The share of a benchmark's examples that follow the skew."
    )
    test_per_client: int | None = Field(
        None, ge=0, description="The most test examples that a benchmark's site gets."
    )
    domainnet_classes: int = Field(10, description="The number of DomainNet's classes: 10 or 345.")
    domainnet_cache_gb: float = Field(
        8,
        ge=0,
        description="If DomainNet's decoded images would take more gigabytes than this, they are "
        "decoded during training.",
    )

    @property
    def delta_or_usual(self) -> float:
        return self.delta or 1e-5

    @field_validator("subgroup")
    @classmethod
    def _has_numbers_as_cuts(cls, asked: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for each in asked or ():
            if not re.fullmatch(r"[^=]+(=-?\d+(\.\d+)?(, ?-?\d+(\.\d+)?)*)?", each):
                raise ValueError("must be a column's name, with any cuts as in age=50,65")
        return asked

    @field_validator("domainnet_classes")
    @classmethod
    def _is_a_published_size(cls, classes: int) -> int:
        if classes not in (10, 345):
            raise ValueError("must be 10 or 345")
        return classes
