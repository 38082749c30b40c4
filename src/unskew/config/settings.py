"""Every setting of a run, defined once. Flags, the TOML file and Python keywords all land here."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from unskew.config.base import listed, one_or_many, pairs_or_none
from unskew.config.data import DataSettings

Share = Annotated[float, Field(gt=0, lt=1)]
Augmentation = Literal["shift", "flip", "rotate", "colour", "grey"]

MACHINE_SETTINGS = frozenset({"workers", "device", "data_dir", "checkpoint_seconds"})
"""These say where and how a run is carried out, not what it computes, so they may change."""


def _numbers(value: Any) -> Any:
    return one_or_many(listed(value))


class Settings(DataSettings):
    """The settings of one run. None is resolved when the run starts, or means "not used"."""

    preset: Literal["quick", "accurate", "tuned"] | None = Field(
        None,
        description="The pretrained backbone on which the closed form is solved, and with tuned "
        "its fine-tuning. It is quick unless you ask for training in rounds.",
    )
    method: str = Field(
        "dfl-linear",
        description="A built-in method, or your own as module:name. It is dfl-linear, the closed "
        "form, or dfl if you ask for training in rounds.",
    )
    backbone: str | None = Field(
        None,
        description="The network that gives the features: small, tiny, cnn, alexnet, mlp, a timm "
        "model, hf:OWNER/NAME, or your own as module:name.",
    )
    backbone_config: str | None = Field(
        None, description="The architecture of a hub's model, as JSON. A run fills it in."
    )
    layers: Annotated[tuple[int, ...], BeforeValidator(one_or_many)] | None = Field(
        None, description="The stages of the backbone whose features join its output."
    )
    deviations: bool | None = Field(
        None, description="Each stage in `layers` also gives its deviation over the image."
    )
    width: float = Field(
        1.0,
        gt=0,
        le=16,
        description="A factor on the width of the backbones small, tiny, cnn and mlp.",
    )
    pretrained: bool = Field(
        True, description="Start a model of timm or of a hub from its published weights."
    )
    weights: str | None = Field(
        None, description="A safetensors file that the backbone starts from."
    )
    freeze: bool = Field(
        False,
        description="Keep the backbone fixed, and learn only from its features, as quick does.",
    )
    unfreeze: int | None = Field(
        None, ge=1, description="Train only this many of the backbone's last stages."
    )
    lora: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Train only low-rank adapters (LoRA) of this rank in the backbone.",
    )
    closed_form: bool | None = Field(
        None,
        description="With freeze, unfreeze or lora, every method starts from the closed form and "
        "ends with it, unless this is false.",
    )
    init: str | None = Field(None, description="A finished run whose weights start this one.")

    rounds: int = Field(
        30,
        ge=1,
        description="The number of rounds of training. On a frozen backbone the default is 10.",
    )
    patience: int | None = Field(
        None, ge=1, description="Stop once validation has not improved for this many rounds."
    )
    local_epochs: int = Field(
        1, ge=1, description="The passes over a site's data in each phase of a round."
    )
    local_steps: int | None = Field(
        None,
        ge=1,
        description="The steps in each phase of a round, in place of whole passes over the data.",
    )
    fewest_steps: int | None = Field(
        None,
        ge=1,
        description="A site whose passes take fewer steps than this goes on until it has as many.",
    )
    batch_size: int = Field(32, ge=2, description="The examples in one step of training.")
    clients_per_round: int | None = Field(
        None,
        ge=1,
        description="The number of sites that are drawn to train in each round. Unless you set it, "
        "all train.",
    )
    optimizer: Literal["sgd", "adam", "adamw"] = Field(
        "sgd", description="The optimiser with which a site trains."
    )
    lr: float | None = Field(None, gt=0, description="The learning rate of the first round.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The momentum of SGD.")
    weight_decay: float = Field(5e-4, ge=0, description="The optimiser's weight decay.")
    clip_norm: float | None = Field(
        None, gt=0, description="A step's gradient is shortened to this length if it is longer."
    )
    schedule: Literal["cosine", "constant"] = Field(
        "cosine", description="How the learning rate falls over the rounds."
    )
    class_weights: Literal["none", "balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = (
        Field(
            None,
            description="How much each class counts: none, balanced, or a table of weights.",
        )
    )
    augment: Annotated[tuple[Augmentation, ...], BeforeValidator(listed)] = Field(
        ("shift",),
        description="Random changes to training images: any of shift, flip, rotate, colour and "
        "grey.",
    )
    transform: str | None = Field(
        None, description="Your own random change to each training input, as module:name."
    )
    restyle: bool = Field(
        False,
        description="Give half of the training inputs the means and deviations of a random site.",
    )
    reestimate: bool = Field(True, description="Each site measures its own BatchNorm statistics.")

    metric: str = Field(
        "balanced-accuracy",
        description="The score that every choice goes by. For classification it is "
        "balanced-accuracy, accuracy or auroc; for multi-label auroc, "
        "average-precision, accuracy or balanced-accuracy; for regression r2; for survival "
        "c-index. A task's first is its default.",
    )
    sensitivity: Annotated[dict[str, Share], BeforeValidator(pairs_or_none)] | None = Field(
        None,
        description="Set each site's threshold so that it finds this share of a class, as in "
        "malignant=0.9.",
    )
    times: (
        Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_numbers)] | None
    ) = Field(
        None,
        max_length=20,
        description="For survival, the times at which to give probabilities, as in 365,1825. "
        "Unless you set them, each site takes a round one near its middle follow-up.",
    )
    select: Literal["best", "last"] = Field(
        "best",
        description="Whether to keep the model of the round that validates best, or of the last.",
    )
    evaluate_every: int = Field(1, ge=1, description="The number of rounds between validations.")
    hold_out: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = Field(
        (),
        description="A site that never trains, and on which the shared model is scored. In a "
        "comparison, `each` takes every site in turn.",
    )
    seed: int = Field(
        0,
        ge=0,
        description="The seed of the first weights, the batches and the drawing of sites. It does "
        "not change the splits.",
    )
    secure_sum: bool | Literal["auto"] | None = Field(
        None,
        description="Mask all that the sites send, so that the coordinator learns only the totals. "
        "A study has auto, which masks sums and means from three sites up.",
    )

    diagnostics: bool = Field(
        True, description="Take the measurements for the report, and write it."
    )
    show_images: bool = Field(False, description="Let the report show images from your own data.")

    executor: Literal["auto", "clients", "stacked"] = Field(
        "auto",
        description="Whether a round's sites train one by one (clients) or as one computation "
        "(stacked).",
    )
    stack_size: int | None = Field(
        None, ge=1, description="The most sites that train as one stacked computation."
    )
    workers: int | None = Field(
        None,
        ge=1,
        description="The number of processes that train sites. It never changes the result.",
    )
    threads: int | None = Field(
        None, ge=1, description="The number of threads with which each site trains."
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="Where to compute: cpu, cuda or cuda:N. With auto, a GPU is used if there is "
        "one.",
    )
    precision: Literal["float32", "bfloat16", "float64"] = Field(
        "float32", description="The number format of training. bfloat16 means mixed precision."
    )
    feature_precision: Literal["float32", "bfloat16"] | None = Field(
        None,
        description="The number format of a backbone that is frozen, or partly so. bfloat16 "
        "applies only where the hardware has it.",
    )
    checkpoint_seconds: float = Field(
        20, ge=0, description="The least time between two checkpoints, in seconds."
    )

    methods: dict[str, dict[str, Any]] = Field(
        {},
        description="A table for each method, with its own options and any setting for it alone.",
    )

    @property
    def trains_part(self) -> bool:
        """Whether the backbone is constant but for its last stages or LoRA."""
        return bool(self.unfreeze or self.lora)

    @property
    def has_trunk(self) -> bool:
        """Whether there is a pretrained backbone that stays as it is."""
        return self.freeze or self.trains_part
