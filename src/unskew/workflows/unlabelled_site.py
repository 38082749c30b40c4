"""What a site without labels can change of the shared model: its offset, or its statistics."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from unskew.config.layers import Values
from unskew.data import SPLITS, Client, Examples, Federation
from unskew.encoders.normalisation import batch_norms, reestimate
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware, chunks
from unskew.engine.client.scoring import STATISTICS_FEWEST, STATISTICS_MOST, outputs
from unskew.errors import InputError
from unskew.heads.centring import is_usual, offset_of
from unskew.heads.moments import Totals
from unskew.methods.closed_form import as_head
from unskew.methods.exchange import POOLED
from unskew.randomness import generator
from unskew.runs.folder import RunFolder
from unskew.runs.run_config import RunConfig
from unskew.runs.storage import read_tensors, write_tensors
from unskew.runs.trained import StoredRun
from unskew.tasks import TASKS
from unskew.tensors import section, weights_of
from unskew.workflows.lifecycle import restore_initial_model

FEWEST_FOR_A_CLASS = 10
EARLY_LAYERS = 2
"""Their maps tell how a picture looks. Later ones tell its class, and so the site's mix."""
FARTHEST_CLASS = 3.0
"""In deviations. No class with a tenth of the examples lies further from the mean of all."""


def fewest_examples(origin: StoredRun) -> int:
    """It refuses a run of which unlabelled examples can change nothing."""
    if origin.spec.table or origin.spec.beside:
        raise InputError(
            "In a table, another mean is a fact about the patients, so rows without labels cannot "
            "improve the shared model. Use it as it is, or give labelled data."
        )
    network = origin.network(None) if origin.has_shared_model() else nn.Identity()
    if batch_norms(network):
        return STATISTICS_FEWEST
    if isinstance(network, nn.Identity) or not _totals(origin):
        raise InputError(
            "Unlabelled data can change a shared model's BatchNorm statistics, or centre a closed "
            f"form that classifies images, and {origin.folder.path} has neither. Give labelled "
            "data, in a folder per class."
        )
    return FEWEST_FOR_A_CLASS * len(origin.classes)


def join_unlabelled(
    examples: Examples, origin: StoredRun, folder: RunFolder, run_config: RunConfig, client: str
) -> tuple[Values, Values]:
    """Store the shared model as it suits the site. Without labels it has no scores."""
    hardware, count = Hardware.choose(run_config.settings.device), len(examples)
    network = origin.network(None).to(hardware.device)
    trunk = restore_initial_model(folder, run_config).embedder
    examples = examples.take(generator(0, "sample").permutation(count)[:STATISTICS_MOST])
    facts: Values = {"unlabelled": count}
    if not batch_norms(network):
        _centre(network, origin, examples, hardware)
        facts["centred"] = True
    else:
        if trunk is not None:
            nothing = examples.take(slice(0))
            alone = Federation({client: Client(examples, nothing, nothing)}, (), origin.spec, "")
            embedded = embed(alone, trunk, Hardware.for_trunk(run_config.settings))
            examples = embedded.clients[client].train
        if not _take_statistics(network, examples, hardware):
            facts["centred"] = False
    write_tensors(folder.client_model(client), weights_of(network))
    scores = dict.fromkeys([*TASKS[origin.spec.task].stored, "confusion", "shared"])
    scores |= dict.fromkeys(SPLITS, 0) | facts
    return scores, {"validation": None, "validation_loss": None, "steps": 0}


def _take_statistics(network: nn.Module, examples: Examples, hardware: Hardware) -> bool:
    """Only those that another mix of classes cannot explain, and whether there were any."""
    measured = deepcopy(network)
    looks = torch.cat([_look(x) for x in chunks(examples, hardware)]).cpu()
    usual = examples.take(np.flatnonzero(is_usual(looks)))
    reestimate(measured, chunks(usual, hardware))
    has_changed = False
    layers = zip(batch_norms(network).values(), batch_norms(measured).values(), strict=True)
    for depth, (old, new) in enumerate(layers):
        if old.running_mean is None or old.running_var is None:
            continue
        assert new.running_mean is not None and new.running_var is not None
        if isinstance(old, nn.BatchNorm1d):
            gap = (new.running_mean - old.running_mean) / (old.running_var + old.eps).sqrt()
            takes = (gap.abs() > FARTHEST_CLASS) & (depth == 0)
        else:
            takes = torch.full(old.running_mean.shape, depth < EARLY_LAYERS)
        old.running_mean[takes] = new.running_mean[takes]
        old.running_var[takes] = new.running_var[takes]
        has_changed |= bool(takes.any())
    return has_changed


def _look(x: Tensor) -> Tensor:
    """A vector itself, or the mean and deviation of each of an image's channels."""
    return x if x.ndim == 2 else torch.cat(torch.std_mean(x.flatten(2), 2), 1)


def _centre(network: nn.Module, origin: StoredRun, examples: Examples, hardware: Hardware) -> None:
    logits = outputs(origin.model(None).to(hardware.device), examples, hardware)
    logits = logits.round(decimals=3).unique(dim=0)  # a copy says nothing new
    if len(logits) < FEWEST_FOR_A_CLASS * len(origin.classes) / 2:
        raise InputError(f"Only {len(logits)} of these images differ. Give more of them.")
    totals, bias = _totals(origin), network.state_dict()["head.bias"]
    assert totals
    bias -= offset_of(logits, as_head(weights_of(network), "head"), totals).to(bias)


def _totals(origin: StoredRun) -> Totals | None:
    is_of_images = origin.spec.input.has_pixels and TASKS[origin.spec.task].is_single_label
    is_of_images &= not origin.spec.is_pooled
    if not (is_of_images and origin.results.get("pooled")) or origin.run_config.settings.epsilon:
        return None
    totals = Totals.of_others(section(read_tensors(origin.folder.pooled), f"{POOLED}totals/"))
    if not totals or totals.known.sum() < max(2, len(origin.classes) / 2):
        raise InputError(
            f"The sites of {origin.folder.path} had too few patients of each class to pass on how "
            "it looks, which unlabelled images are compared with. Give labelled data, in a folder "
            "per class, or use the shared model."
        )
    return totals
