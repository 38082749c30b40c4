"""A stored model, run over examples as they were read."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from unskew.config.layers import validate
from unskew.config.settings import Settings
from unskew.data import Examples
from unskew.encoders.networks import Joined
from unskew.engine.client.inputs import Hardware
from unskew.engine.client.masks import overlaps
from unskew.engine.client.pictures import as_examples, places_in
from unskew.engine.client.scoring import raw_outputs
from unskew.engine.client.trunk_passes import forward_passes
from unskew.errors import UnskewError, explaining_failures
from unskew.inputs import InputSpec
from unskew.progress import advance
from unskew.runs.trained import StoredRun
from unskew.tasks import TASKS

BLOCK = 256
"""Examples predicted at a time."""
Blocks = Iterator[tuple[Examples, NDArray[np.float64]]]


def outputs_of(
    stored: StoredRun, client: str | None, model: nn.Module, examples: Examples, hardware: Hardware
) -> Blocks:
    """Block by block."""
    for block, outputs in _blocks(stored, model, examples, hardware):
        for name in block.names[np.isnan(TASKS[stored.spec.task].predicted(outputs)).any(axis=1)]:
            whose = "The shared model" if client is None else f"The model of {client}"
            raise UnskewError(
                f"{whose} in {stored.folder.path} gives NaN for the input {name}, so there is no "
                "label for it. Check that input for extreme values. If it is sound, the model "
                "has diverged: train again with a lower --lr."
            )
        yield block, outputs


def _blocks(stored: StoredRun, model: nn.Module, examples: Examples, hardware: Hardware) -> Blocks:
    with explaining_failures():  # predict has returned by now
        spec, classes = stored.spec, stored.classes
        if spec.has_masks:
            yield examples, overlaps(model, examples, spec, classes, hardware)
            return
        if isinstance(model, Joined) and len(examples):
            yield from _joined(model, examples, spec, hardware)
            return
        if len(examples) <= BLOCK:  # too few to repay the tuning of a backbone
            yield examples, raw_outputs(model, examples, len(stored.classes), hardware)
            return
        with forward_passes(model, hardware) as forward:
            for start in range(0, len(examples), BLOCK):
                block = examples.take(slice(start, start + BLOCK))
                outputs = forward(block).astype(np.float64)
                advance("examples", start + len(block), len(examples))
                yield block, outputs


def placed_model(stored: StoredRun, client: str | None, device: str) -> tuple[nn.Module, Hardware]:
    """A frozen trunk gives its features as it did in training."""
    device = validate(Settings, {"device": device}).device
    settings = stored.run_config.with_settings(device=device).settings
    hardware = Hardware.for_trunk(settings) if settings.freeze else Hardware.choose(device)
    model = stored.model(client)
    if settings.freeze and isinstance(model, nn.Sequential):
        model[0] = hardware.in_precision(model[0])
    if isinstance(model, Joined):
        model.trunk = hardware.in_precision(model.trunk)
        model = model if stored.spec.input.has_pixels else model.network  # texts come joined
    return model.to(hardware.device), hardware


def _joined(model: Joined, examples: Examples, spec: InputSpec, hardware: Hardware) -> Blocks:
    size = 1 if model.is_pooled else 16
    for start in range(0, len(examples), size):
        pictures = block = examples.take(slice(start, start + size))
        if block.stacks is not None:
            pictures = as_examples(block.stacks[0].pictures(spec, places_in(block.stacks[0])), spec)
        columns = block.columns and hardware.network_input(block.tabular)
        with torch.no_grad():
            outputs = model(hardware.network_input(pictures), columns)
        advance("examples", start + len(block), len(examples))
        yield block, outputs.double().cpu().numpy()
