"""Settings that decide which examples each site holds."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from unskew.config.base import Options, listed, one_or_many, pairs

Corruption = Literal["none", "noise", "blur", "pixelate", "jpeg", "dark", "faded", "grey", "tint"]
ROLES = ("path", "label", "client", "group", "split")

MOST_SPLITS = 100
"""Of an assessment."""
NAMING_SETTINGS = frozenset({"column", "ignore_column", "class_map"})
"""These say what a file calls things, so each real site and each later file may have its own."""


Pairs = Annotated[dict[str, str], BeforeValidator(pairs)]
Window = Annotated[tuple[float, Annotated[float, Field(ge=1)]], BeforeValidator(listed)]


class DataSettings(Options):
    """How a source is read and split. None leaves the choice to the source."""

    task: str = Field(
        "classification", description="What a label is: classification, multi-label or regression."
    )
    column: Pairs | None = Field(
        None, description="ROLE=NAME: the column for path, label, client, group, split or feature."
    )
    ignore_column: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] | None = Field(
        None, description="A column of a table that is no feature."
    )
    class_map: Pairs | None = Field(None, description="OLD=NEW: another spelling of a class.")
    window: Window | None = Field(
        None, description="CENTRE,WIDTH: the window of grey DICOM images, such as 40,400."
    )
    data_dir: str | None = Field(None, description="Folder with a folder per benchmark data set.")
    image_size: int | None = Field(None, ge=8, le=1024, description="Side of an image in pixels.")
    validation_share: float = Field(0.15, ge=0, lt=1, description="Share kept for validation.")
    test_share: float = Field(0.2, ge=0, lt=1, description="Share kept for testing.")
    split_seed: int = Field(0, ge=0, description="Seed of the splits and of a benchmark's sites.")
    skip_unreadable: bool = Field(False, description="Skip and count images that cannot be read.")
    examples_per_client: int | None = Field(
        None, ge=1, description="Most training plus validation examples that a site keeps."
    )

    epsilon: float | None = Field(
        None, ge=0.01, le=100, description="Differential privacy for all that leaves a site."
    )
    delta: float | None = Field(
        None, ge=1e-12, le=0.01, description="Its chance of failing; 1e-5 by default."
    )

    deal: int | None = Field(
        None, ge=1, le=10_000, description="Pool the data, and deal it to this many sites."
    )
    label_skew: float | None = Field(
        None, gt=0, description="Dirichlet alpha of dealt sites' classes; lower is more skewed."
    )
    quantity_skew: float | None = Field(
        None, gt=0, description="Dirichlet alpha of dealt sites' sizes; lower is more skewed."
    )
    corruptions: Annotated[tuple[Corruption, ...], BeforeValidator(listed)] | None = Field(
        None, description="A,B: what the dealt sites' images get in turn, such as none,blur,dark."
    )

    clients: int | None = Field(None, ge=1, le=10_000, description="Benchmarks: number of sites.")
    skew: str | None = Field(None, description="Benchmarks: the attribute that differs by site.")
    skew_strength: float | None = Field(
        None, ge=0, le=1, description="Benchmarks: share of examples that follow the skew."
    )
    test_per_client: int | None = Field(
        None, ge=0, description="Benchmarks: most test examples that a site gets."
    )
    domainnet_classes: int = Field(10, description="DomainNet: 10 or 345 classes.")
    domainnet_cache_gb: float = Field(
        8, ge=0, description="DomainNet: past this decoded size, decode while training."
    )

    @property
    def delta_or_usual(self) -> float:
        return self.delta or 1e-5

    @field_validator("column")
    @classmethod
    def _are_roles(cls, column: dict[str, str] | None) -> dict[str, str] | None:
        for role in (column or {}).keys() - {*ROLES, "feature"}:
            raise ValueError(f"{role!r} is not among the roles {', '.join(ROLES)}, feature")
        return column

    @field_validator("domainnet_classes")
    @classmethod
    def _is_a_published_size(cls, classes: int) -> int:
        if classes not in (10, 345):
            raise ValueError("must be 10 or 345")
        return classes
