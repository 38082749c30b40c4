"""Every setting of a run, defined once. Flags, the TOML file and Python keywords all land here."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from unskew.config.base import listed, one_or_many, pairs_or_none
from unskew.config.data import DataSettings

Share = Annotated[float, Field(gt=0, lt=1)]
Augmentation = Literal["shift", "flip", "rotate", "colour"]

MACHINE_SETTINGS = frozenset({"workers", "device", "data_dir", "checkpoint_seconds"})
"""These say where and how a run is carried out, not what it computes, so they may change."""


class Settings(DataSettings):
    """The settings of one run. None is resolved when the run starts, or means "not used"."""

    preset: Literal["quick", "accurate"] | None = Field(
        None, description="The closed form on a pretrained backbone; quick unless you train."
    )
    method: str = Field(
        "dfl-linear", description="A built-in method, or module:name; dfl if you set up training."
    )
    backbone: str | None = Field(
        None,
        description="small, tiny, cnn, alexnet, mlp, a timm model, hf:OWNER/NAME, module:name.",
    )
    backbone_config: str | None = Field(
        None, description="The architecture of a hub's model as JSON, which a run fills in."
    )
    layers: Annotated[tuple[int, ...], BeforeValidator(one_or_many)] | None = Field(
        None, description="Stages of the backbone whose features join its output."
    )
    deviations: bool | None = Field(
        None, description="Each of `layers` also gives its deviation over the image."
    )
    width: float = Field(1.0, gt=0, le=16, description="Widens small, tiny, cnn and mlp.")
    pretrained: bool = Field(True, description="Start a backbone from its published weights.")
    weights: str | None = Field(None, description="A safetensors file to start a backbone from.")
    freeze: bool = Field(False, description="Freeze the backbone and train small branches on it.")
    unfreeze: int | None = Field(None, ge=1, description="Train only the last N stages.")
    lora: int | None = Field(None, ge=1, le=256, description="Train only LoRA of this rank.")
    init: str | None = Field(None, description="A finished run whose weights start this one.")

    rounds: int = Field(30, ge=1, description="Rounds of training; 10 with --freeze.")
    patience: int | None = Field(
        None, ge=1, description="Stop once validation has not improved for this many rounds."
    )
    local_epochs: int = Field(1, ge=1, description="Passes over a site's data in each phase.")
    local_steps: int | None = Field(None, ge=1, description="Steps per phase, in place of epochs.")
    batch_size: int = Field(32, ge=2, description="Examples per step.")
    clients_per_round: int | None = Field(None, ge=1, description="Sites sampled each round.")
    optimizer: Literal["sgd", "adamw"] = Field("sgd", description="The local optimiser.")
    lr: float | None = Field(None, gt=0, description="Learning rate in the first round.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Momentum of SGD.")
    weight_decay: float = Field(5e-4, ge=0, description="Weight decay.")
    clip_norm: float | None = Field(None, gt=0, description="Longest gradient in a local step.")
    schedule: Literal["cosine", "constant"] = Field(
        "cosine", description="How the learning rate falls over the rounds."
    )
    class_weights: Literal["none", "balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = (
        Field(None, description="Weights of the classes in the loss.")
    )
    augment: Annotated[tuple[Augmentation, ...], BeforeValidator(listed)] = Field(
        ("shift",), description="Random changes to training images: shift, flip, rotate, colour."
    )
    transform: str | None = Field(
        None, description="module:name of your own random change to each training input."
    )
    restyle: bool = Field(False, description="Give training inputs other sites' statistics.")
    reestimate: bool = Field(True, description="Re-estimate BatchNorm statistics at each site.")

    metric: str = Field(
        "balanced-accuracy",
        description="What to choose by: balanced-accuracy, accuracy, auroc, average-precision, r2.",
    )
    sensitivity: Annotated[dict[str, Share], BeforeValidator(pairs_or_none)] | None = Field(
        None, description="CLASS=0.9: each site's threshold finds this share of the class."
    )
    select: Literal["best", "last"] = Field("best", description="Which round's model is kept.")
    evaluate_every: int = Field(1, ge=1, description="Rounds between validations.")
    hold_out: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = Field(
        (), description="A site that never trains, to score the shared model on."
    )
    seed: int = Field(0, ge=0, description="Seed of the weights, the batches and the sampling.")
    secure_sum: bool | None = Field(None, description="The coordinator learns only totals.")

    diagnostics: bool = Field(True, description="Measure what the report shows of the branches.")
    show_images: bool = Field(False, description="Put images of your own data in the report.")

    executor: Literal["auto", "clients", "stacked"] = Field(
        "auto", description="Train sites one by one, or stacked into one computation."
    )
    stack_size: int | None = Field(None, ge=1, description="Most sites in one stack.")
    workers: int | None = Field(None, ge=1, description="Processes that train sites.")
    threads: int | None = Field(None, ge=1, description="Threads per site.")
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    precision: Literal["float32", "bfloat16", "float64"] = Field(
        "float32", description="Number format; bfloat16 is mixed precision."
    )
    feature_precision: Literal["float32", "bfloat16"] | None = Field(
        None, description="Of a frozen backbone; bfloat16 applies where the hardware has it."
    )
    checkpoint_seconds: float = Field(20, ge=0, description="Time between checkpoints.")

    methods: dict[str, dict[str, Any]] = Field(
        {}, description="Per method: its own settings, and any of the above for it alone."
    )

    @property
    def trains_part(self) -> bool:
        """Whether the backbone is constant but for its last stages or LoRA."""
        return bool(self.unfreeze or self.lora)
