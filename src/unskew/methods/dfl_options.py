"""DFL's switches, and the two presets that they make."""

from pydantic import Field

from unskew.config.base import Options
from unskew.methods.information import EstimatorName


class DFLOptions(Options):
    """The `dfl-alternating` preset: every published part, and our additions."""

    # Published parts
    invariant_aggregation: bool = Field(
        True, description="Average the invariant extractor only; false averages both."
    )
    separation: float = Field(0.1, ge=0, description="Weight of I_s, between the two branches.")
    alignment: float = Field(0.1, ge=0, description="Weight of I_c, with the global extractor.")
    separation_estimator: EstimatorName = Field("cka", description="How I_s is estimated.")
    alignment_estimator: EstimatorName = Field("infonce", description="How I_c is estimated.")
    peers: int = Field(1, ge=0, le=64, description="Peers' extractors per site and round.")
    transfer: float = Field(0.25, ge=0, description="Weight of diversity transferring.")

    # Our additions
    share_head: bool = Field(True, description="Average the invariant head too.")
    invariant_alone: float = Field(
        0.75, ge=0, le=1, description="Share of the invariant branch's loss that is its own."
    )
    specific_alone: float = Field(
        0.5, ge=0, le=1, description="Share of the specific branch's loss that is its own."
    )
    normalise_specific: bool = Field(True, description="LayerNorm on the specific features.")
    specific_lr: float = Field(1.0, gt=0, description="Factor on `lr` for the specific branch.")
    specific_weights: tuple[float, ...] = Field(
        (0.0, 0.25, 0.5, 1.0),
        min_length=1,
        description="Weights on the specific logits, among which validation chooses.",
    )
    peer_blend: float = Field(
        0.5, ge=0, le=1, description="How far the specific branch moves to its peers' each round."
    )
    server_momentum: float = Field(
        0.5, ge=0, lt=1, description="Nesterov momentum on the change that averaging makes."
    )
    personal_rounds: int = Field(5, ge=0, description="Most rounds of fine-tuning at the end.")
    personal_lr: float = Field(0.3, gt=0, description="Factor on `lr` while fine-tuning.")
    closed_form: bool = Field(True, description="On a frozen backbone, start from dfl-linear.")


class PaperOptions(DFLOptions):
    """The `dfl-paper` preset: a private predictor, Jensen-Shannon critics, and no addition."""

    separation_estimator: EstimatorName = "jensen-shannon"
    alignment_estimator: EstimatorName = "jensen-shannon"
    transfer: float = Field(1.0, ge=0)
    share_head: bool = False
    invariant_alone: float = Field(0.0, ge=0, le=1)
    specific_alone: float = Field(0.0, ge=0, le=1)
    normalise_specific: bool = False
    specific_weights: tuple[float, ...] = Field((1.0,), min_length=1)
    peer_blend: float = Field(0.0, ge=0, le=1)
    server_momentum: float = Field(0.0, ge=0, lt=1)
    personal_rounds: int = Field(0, ge=0)
    closed_form: bool = False
