"""Settings that decide which examples each client holds."""

from pydantic import Field

from unskew.config.base import Options


class DataSettings(Options):
    """How a source is read and split. None leaves the choice to the source."""

    data_dir: str | None = Field(None, description="Folder with a folder per benchmark data set.")
    image_size: int | None = Field(None, ge=8, le=1024, description="Side of an image in pixels.")
    validation_share: float = Field(0.15, ge=0, lt=1, description="Share kept for validation.")
    test_share: float = Field(0.2, ge=0, lt=1, description="Share kept for testing.")
    split_seed: int = Field(0, ge=0, description="Seed of the splits and of a benchmark's clients.")
    skip_unreadable: bool = Field(False, description="Skip and count images that cannot be read.")
