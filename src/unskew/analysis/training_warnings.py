"""Signs, in what a run stored, that its training went wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

REBOUND = 1.5
"""A loss is suspect once it ends this many times its lowest value, and above its first."""
FEWEST_DIMENSIONS = 1.5
OVERFITTING_GAP = 0.1
OVERFITTING_COST = 0.02


def training_warnings(
    history: Sequence[Mapping[str, Any]], diagnostics: Mapping[str, Any], loss_name: str
) -> dict[str, str]:
    """A plain sentence for each kind of trouble that shows."""
    found = {}
    # The MI terms may be negative, and say nothing of the fit.
    training = [
        sum(value for term, value in record["losses"].items() if term.endswith(loss_name))
        for record in history
    ]
    validation = [r["validation_loss"] for r in history if r["validation_loss"] is not None]
    for data, losses in {"validation": validation, "training": training}.items():
        if losses and losses[-1] > max(losses[0], REBOUND * min(losses)):
            trouble = "diverging" if data == "training" else "diverging or overfitting"
            found["divergence"] = (
                f"Training is {trouble}. The {data} loss ended at {losses[-1]:.3g}, above where it "
                f"began; its lowest was {min(losses):.3g}. Try a lower --lr."
            )

    if diagnostics.get("sample", {}).get("split") != "validation":
        return found  # what was measured on test data must not steer a setting

    for name, branch in diagnostics["branches"].items():
        # One direction is all that two classes need.
        needed = FEWEST_DIMENSIONS if diagnostics["sample"]["classes"] > 3 else 0.5
        if branch["dimensions"] < needed:
            what = "The extractor" if name == "features" else f"The {name} branch"
            found[f"collapse/{name}"] = (
                f"{what} has collapsed. Its features vary in only {branch['dimensions']:.1f} "
                "directions, so it can hardly tell inputs apart. Try a lower --lr."
            )

    pair = diagnostics.get("pair", {})
    if (
        pair.get("both_on_training") is not None
        and pair["both_on_training"] - pair["both"] > OVERFITTING_GAP
        and pair["invariant"] - pair["both"] > OVERFITTING_COST
    ):
        found["overfitting"] = (
            f"The specific branch overfits. At full weight the model gets "
            f"{pair['both_on_training']:.0%} of training examples right but {pair['both']:.0%} of "
            f"validation ones, where the invariant branch alone gets {pair['invariant']:.0%}. "
            "Try a lower specific_lr."
        )
    return found
