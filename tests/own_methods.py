"""Methods as users write them, with nothing but the public names."""

import torch
import torch.nn.functional as F

import unskew
from unskew import Exchange, Exchanges, Part


class Ridge(unskew.Method):
    """No rounds: the head is solved from sums."""

    def exchanges(self):
        gram = Exchange(
            "gram", {"gram/": Part("sum", "gram")}, measure=self.gram, update=self.solve
        )
        return Exchanges(opening=[gram])

    def gram(self, model, batch):
        x, y = model.extractor(batch.x).double(), F.one_hot(batch.y, self.task.classes).double()
        return {"gram/xx": x.T @ x, "gram/xy": x.T @ y}

    def solve(self, server, total, each, rng):
        weight = torch.linalg.solve(
            total["gram/xx"] + torch.eye(self.task.features), total["gram/xy"]
        )
        return server | {"head.weight": weight.T.float(), "head.bias": torch.zeros(len(weight.T))}


class Recentred(unskew.Method):
    """FedAvg, after which the head's bias is shifted to make the mean logits zero."""

    def exchanges(self):
        parts = {"logits/": Part("sum", "logits")}
        closing = Exchange("recentre", parts, measure=self.logits, update=self.shift)
        return Exchanges(round=super().exchanges().round, closing=[closing])

    def logits(self, model, batch):
        return {"logits/sum": model(batch.x).sum(0), "logits/count": len(batch.x)}

    def shift(self, server, total, each, rng):
        mean = total["logits/sum"] / total["logits/count"]
        return server | {"head.bias": server["head.bias"] - mean}


class Telling(unskew.Method):
    """Declares nothing, keeps its head private, and sends it all the same."""

    def is_private(self, name):
        return name.startswith("head.")

    def reply(self, weights, private, class_counts):
        kept, sent = super().reply(weights, private, class_counts)
        return kept, sent | {"head.bias": kept["head.bias"], "extra/head": kept["head.weight"]}
