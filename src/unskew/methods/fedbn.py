"""FedBN (Li et al., 2021)."""

from unskew.encoders.normalisation import batch_norms
from unskew.errors import InputError
from unskew.methods.contract import Method, ModelSpec
from unskew.tasks import TASKS
from unskew.tensors import Tensors


class FedBN(Method):
    """FedAvg, but BatchNorm layers, weights and statistics alike, stay with their site."""

    tasks = TASKS

    def __init__(self, options: Method.Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        network = self.network()
        layers = set(batch_norms(network).values())
        every_name = network.named_modules(remove_duplicate=False)
        self.local_layers = {name for name, layer in every_name if layer in layers}
        if not self.local_layers:
            raise InputError(
                "fedbn keeps BatchNorm layers local, but this backbone has none, so it would be "
                "fedavg. Use that method, or a backbone with BatchNorm such as small."
            )

    def is_private(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.local_layers

    def disclose(self, weights: Tensors) -> Tensors:
        return {name: value for name, value in weights.items() if self.is_private(name)}
