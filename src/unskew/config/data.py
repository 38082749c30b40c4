"""Settings that decide which examples each client holds."""

from typing import Literal

from pydantic import Field, field_validator

from unskew.config.base import Options


class DataSettings(Options):
    """How a source is read and split. None leaves the choice to the source."""

    data_dir: str | None = Field(None, description="Folder with a folder per benchmark data set.")
    image_size: int | None = Field(None, ge=8, le=1024, description="Side of an image in pixels.")
    validation_share: float = Field(0.15, ge=0, lt=1, description="Share kept for validation.")
    test_share: float = Field(0.2, ge=0, lt=1, description="Share kept for testing.")
    split_seed: int = Field(0, ge=0, description="Seed of the splits and of a benchmark's clients.")
    skip_unreadable: bool = Field(False, description="Skip and count images that cannot be read.")
    examples_per_client: int | None = Field(
        None, ge=1, description="Most training plus validation examples that a client keeps."
    )

    clients: int | None = Field(None, ge=1, le=10_000, description="Benchmarks: number of clients.")
    skew: str | None = Field(None, description="Benchmarks: the attribute that differs by client.")
    skew_strength: float | None = Field(
        None, ge=0, le=1, description="Benchmarks: share of examples that follow the skew."
    )
    label_skew: float | None = Field(
        None, gt=0, description="Benchmarks: Dirichlet alpha of class shares; lower is more skewed."
    )
    test_per_client: int | None = Field(
        None, ge=0, description="Benchmarks: most test examples that a client gets."
    )
    domainnet_classes: int = Field(10, description="DomainNet: 10 or 345 classes.")
    domainnet_cache_gb: float = Field(
        8, ge=0, description="DomainNet: past this decoded size, decode while training."
    )

    edition: Literal[1, 2] = Field(
        2, description="The rules of reading, splitting and training. A stored run keeps its own."
    )

    @field_validator("domainnet_classes")
    @classmethod
    def _is_a_published_size(cls, classes: int) -> int:
        if classes not in (10, 345):
            raise ValueError("must be 10 or 345")
        return classes
