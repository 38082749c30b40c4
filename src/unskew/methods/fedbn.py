"""FedBN (Li et al., 2021)."""

from torch import nn

from unskew.encoders.adapters import Adapted
from unskew.encoders.normalisation import batch_norms
from unskew.errors import InputError
from unskew.methods.contract import Method, ModelSpec
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class FedBN(Method):
    """FedAvg, but BatchNorm layers, weights and statistics alike, stay with their site.

    Under `unfreeze` the statistics are the published ones, so that leaves the weights.
    """

    tasks = TASKS

    def __init__(self, options: Method.Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        network = self.network()
        self.local_layers = _names_of_batch_norms(network)
        if isinstance(extractor := network.extractor, Adapted):
            layers = _names_of_batch_norms(extractor.trunk)
            places = (k for k, n in enumerate(extractor.names) if n.rpartition(".")[0] in layers)
            self.local_layers = {f"extractor.changes.{place}" for place in places}
        if task.settings.lora:
            raise InputError(
                "fedbn keeps BatchNorm layers local, but --lora changes none, so it would be "
                "fedavg. Use that method, or --unfreeze without --lora."
            )
        if not self.local_layers:
            raise InputError(
                "fedbn keeps BatchNorm layers local, but this backbone has none that train, so "
                "it would be fedavg. Use that method, or a backbone with BatchNorm such as small."
            )

    def is_private(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.local_layers

    def disclose(self, weights: Tensors) -> Tensors:
        return {name: value for name, value in weights.items() if self.is_private(name)}


def _names_of_batch_norms(network: nn.Module) -> set[str]:
    layers = set(batch_norms(network).values())
    return {n for n, layer in network.named_modules(remove_duplicate=False) if layer in layers}
