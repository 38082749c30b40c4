"""The options of `dfl-paper`, and the set of them that is named `dfl-alternating`."""

from typing import Any

from pydantic import Field, create_model

from unskew.config.base import Options
from unskew.methods.information import EstimatorName


class PaperOptions(Options):
    """By default a private predictor, Jensen-Shannon critics, and none of our additions."""

    # Published parts
    invariant_aggregation: bool = Field(
        True, description="Average the invariant extractor only; false averages both."
    )
    separation: float = Field(0.1, ge=0, description="Weight of I_s, between the two branches.")
    alignment: float = Field(0.1, ge=0, description="Weight of I_c, with the global extractor.")
    separation_estimator: EstimatorName = Field(
        "jensen-shannon", description="How I_s is estimated."
    )
    alignment_estimator: EstimatorName = Field(
        "jensen-shannon", description="How I_c is estimated."
    )
    peers: int = Field(1, ge=0, le=64, description="Peers' extractors per site and round.")
    transfer: float = Field(1.0, ge=0, description="Weight of diversity transferring.")

    # Our additions
    share_head: bool = Field(False, description="Average the invariant head too.")
    invariant_alone: float = Field(
        0.0, ge=0, le=1, description="Share of the invariant branch's loss that is its own."
    )
    specific_alone: float = Field(
        0.0, ge=0, le=1, description="Share of the specific branch's loss that is its own."
    )
    normalise_specific: bool = Field(False, description="LayerNorm on the specific features.")
    specific_lr: float = Field(1.0, gt=0, description="Factor on `lr` for the specific branch.")
    specific_weights: tuple[float, ...] = Field(
        (1.0,),
        min_length=1,
        description="Weights on the specific logits, among which validation chooses.",
    )
    peer_blend: float = Field(
        0.0, ge=0, le=1, description="How far the specific branch moves to its peers' each round."
    )
    server_momentum: float = Field(
        0.0, ge=0, lt=1, description="Nesterov momentum on the change that averaging makes."
    )
    personal_rounds: int = Field(0, ge=0, description="Most rounds of fine-tuning at the end.")
    personal_lr: float = Field(0.3, gt=0, description="Factor on `lr` while fine-tuning.")


ALTERNATING = {
    "separation_estimator": "cka",
    "alignment_estimator": "infonce",
    "transfer": 0.25,
    "share_head": True,
    "invariant_alone": 0.75,
    "specific_alone": 0.5,
    "normalise_specific": True,
    "specific_weights": (0.0, 0.25, 0.5, 1.0),
    "peer_blend": 0.5,
    "server_momentum": 0.5,
    "personal_rounds": 5,
}
AlternatingOptions: Any = create_model(  # type: ignore[call-overload]
    "AlternatingOptions",
    __base__=PaperOptions,
    **{
        name: (PaperOptions.model_fields[name].rebuild_annotation(), value)
        for name, value in ALTERNATING.items()
    },
)
