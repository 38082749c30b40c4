"""A user's program for the first release: `python program.py train|begin|resume OUT`."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import Field
from toy import QUICK, images, vectors

import unskew
from unskew.tensors import prefixed, section, weighted_mean, weights_in


def classification_loss(model, batch):
    return {"cross_entropy": batch.cross_entropy(model(batch.x))}


class EveryHook(unskew.Method):
    class Options(unskew.Method.Options):
        pull: float = Field(0.1, ge=0)

    defaults = {"momentum": 0.5}  # noqa: RUF012
    personal_rounds = 2

    def network(self):
        network = self.shared_network()
        network.register_buffer("lean", torch.zeros(()))
        return network

    def is_private(self, name):
        return name in ("head.bias", "lean")

    def start(self, weights):
        return super().start(weights) | {"anchor/bias": weights["head.bias"]}

    def send(self, server, client, rng):
        return server | {"luck/draw": torch.tensor(rng.random(), dtype=torch.float32)}

    def merge(self, server, updates, rng):
        anchors = [section(update.tensors, "mine/") for update in updates]
        anchor = weighted_mean(anchors, rng.integers(1, 5, len(updates)).tolist())
        return weights_in(super().merge(server, updates, rng)) | prefixed(anchor, "anchor/")

    def assemble(self, private, message):
        return weights_in(message) | {name: v / 2 for name, v in weights_in(private).items()}

    def phases(self, round, message):
        frozen = {"features": lambda model, message, x: model.extractor(x)}
        head = unskew.Phase("head", self.head_loss, {"head": 2.0}, frozen, noise=3)
        return [head, unskew.Phase("all", classification_loss)]

    def head_loss(self, model, batch):
        logits = model.head(batch.frozen["features"]) + batch.noise * batch.message["luck/draw"]
        pull = (model.head.bias - batch.message["anchor/bias"]).square().sum()
        return {"fit": batch.cross_entropy(logits), "pull": self.options.pull * pull}

    def reply(self, weights, private, class_counts):
        kept, sent = super().reply(weights, private, class_counts)
        late = {"late/counts": class_counts} if private else {}
        return kept, sent | {"mine/bias": weights["head.bias"]} | late

    def disclose(self, weights):
        return {"head.bias": weights["head.bias"]}

    def personal_phases(self):
        return [unskew.Phase("personal", classification_loss, {"extractor": 0.5})]

    def candidates(self, model, x):
        return torch.stack([model(x), 2 * model(x)])

    def adopt(self, candidate):
        return {"lean": torch.tensor(float(candidate))}


class WholeHeads(EveryHook):
    """The first release halved a fine-tuned head once more before storing it, which was wrong."""

    personal_rounds = 0


class PlainAssembly(EveryHook):
    assemble = unskew.Method.assemble


RELEASED = ["dfl", "dfl-paper", "fedavg", "fedavg-ft", "fedbn", "fedgen", "fedprox", "local"]
AS_IN_FORMAT_1 = {
    "dfl": {"method": "dfl-alternating"},
    "fedgen": {"methods": {"fedgen": {"generator_steps": 2, "follow_authors": False}}},
}
METHODS = {name: name for name in [*RELEASED, "pooled"]}
METHODS |= {"plug-in-1": WholeHeads, "plug-in-2": PlainAssembly}
SOURCES = {
    "images": (images([30] * 5), {"backbone": "tiny", "image_size": 8, "restyle": True}),
    "vectors": (vectors([40] * 4), {"width": 0.1, "metric": "balanced-accuracy"}),
}


def stop(record):
    raise KeyboardInterrupt


def main(command, out):
    warnings.simplefilter("ignore")
    for label, method in METHODS.items():
        own = {} if isinstance(method, str) else {"method": method}
        for kind, (data, settings) in SOURCES.items():
            for executor in ("clients", "stacked"):
                folder = out / f"{label}-{kind}-{executor}"
                given = QUICK | {"metric": "accuracy"} | settings
                given |= {"method": method, "executor": executor, "rounds": 4}
                given |= {"clients_per_round": 3, "stack_size": 3, "local_steps": 2}
                given |= {"batch_size": 8, "methods": {"fedgen": {"generator_steps": 2}}}
                if label == "pooled":  # it validates with the moving averages, which have changed
                    given |= {"select": "last"}
                if hasattr(unskew, "assess"):  # which format 1 lacked
                    given |= AS_IN_FORMAT_1.get(label, {})
                if command == "resume":
                    unskew.resume(folder, data, **own)
                    continue
                with suppress(KeyboardInterrupt):
                    callback = stop if command == "begin" else None
                    unskew.train(data, out=folder, callback=callback, **given)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
