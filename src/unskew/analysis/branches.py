"""What the finished models do on each other's data, and what each branch of them holds."""

import copy
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.analysis import probes
from unskew.analysis.attribution import grad_cam
from unskew.analysis.heads import NO_HEAD, find_heads, trace
from unskew.analysis.sampling import HeldOutSample, draw, of_classes, spread
from unskew.encoders.networks import TwoBranch
from unskew.engine.client.groups import ReusedModel
from unskew.engine.client.inputs import chunks
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.client.scoring import fit_statistics, outputs
from unskew.inputs.example import Indices
from unskew.methods.information import CKA
from unskew.metrics import mean_of_defined, predicted_classes
from unskew.runs.storage import read_tensors
from unskew.tensors import Tensors, prefixed, section

PROBED_MODELS = 3
TRAINING_EXAMPLES = 64
FEWEST_IN_A_GROUP = 5
"""The centre of fewer examples would say too much about each."""


@dataclass(frozen=True)
class View:
    """What one site's model makes of the whole sample."""

    logits: Tensor
    features: dict[str, probes.Features]
    branch_logits: dict[str, Tensor]


class BranchAnalysis:
    """Always one site's extractor on all the sites' examples: features from each site's own
    private extractor would give the site away, whatever they held.
    """

    def __init__(self, runtime: ClientRuntime, sample: HeldOutSample) -> None:
        self.runtime, self.sample, self.labels = runtime, sample, sample.examples.labels
        self.reused = ReusedModel(copy.deepcopy(runtime.reused.network))
        x = runtime.hardware.network_input(sample.examples, slice(2))
        self.branches = find_heads(self._load(sample.clients[0]), x)
        self.views = {client: self._view(client) for client in sample.clients}
        self.probed = [self.views[client] for client in spread(sample.clients, PROBED_MODELS)]
        self.targets = {"label": self.labels, "client": sample.owners}
        if sample.examples.attributes is not None:
            self.targets["attribute"] = sample.examples.attributes
        self.points = {
            branch: probes.principal_components(features, 2)
            for branch, features in self.probed[0].features.items()
        }

    def measure(self) -> dict[str, Any]:
        """Nothing in the result belongs to a single example."""
        clients = self.sample.clients
        measured: dict[str, Any] = {
            "sample": {
                "split": "validation",
                "clients": clients,
                "examples": len(self.labels),
                "classes": len(np.unique(self.labels)),
            },
            "cross_accuracy": [self._by_client(self.views[client].logits) for client in clients],
            "branches": {branch: self._describe(branch) for branch in self.branches},
            "embedding": {branch: self._centres(points) for branch, points in self.points.items()},
        }
        if not self.branches:
            measured["not_probed"] = NO_HEAD
        if "specific" in self.branches:
            pairs = [self._pair(client, clients[k - 1]) for k, client in enumerate(clients)]
            measured["pair"] = {key: mean_of_defined(p[key] for p in pairs) for key in pairs[0]}
        return measured

    def per_example(self, client: str) -> Tensors:
        """The site's points in each embedding, and Grad-CAM of its first example."""
        rows, hardware = self.sample.rows(client), self.runtime.hardware
        examples = self.sample.examples.take(rows)
        tensors = {f"points/{b}": torch.from_numpy(p[rows]).float() for b, p in self.points.items()}
        for target, values in self.targets.items():
            tensors[f"groups/{target}"] = torch.from_numpy(values[rows])
        model: Any = self._load(client)
        networks = dict.fromkeys(self.branches, model)
        if "specific" in self.branches:
            invariant = nn.Sequential(model.extractor, model.head)
            networks = {"invariant": invariant, "specific": model.specific}
        x = hardware.network_input(examples, slice(1))
        for name, branch in networks.items():
            if (heat := grad_cam(branch, x, hardware.place(examples.labels[:1]))) is not None:
                tensors[f"heat/{name}"] = heat[0].float().cpu()
        return tensors

    @torch.no_grad()
    def _view(self, client: str) -> View:
        model, heads = self._load(client), [head for head, _ in self.branches.values()]
        features, own_logits = {}, {}
        batches = chunks(self.sample.examples, self.runtime.hardware)
        passes = [trace(model, heads, x) for x in batches]
        for branch, (head, place) in self.branches.items():
            calls = [seen[head][place] for _, seen in passes]
            features[branch] = torch.cat([call.features for call in calls]).cpu().double().numpy()
            own_logits[branch] = torch.cat([call.output for call in calls]).cpu()
        return View(torch.cat([logits for logits, _ in passes]).cpu(), features, own_logits)

    def _describe(self, branch: str) -> dict[str, Any]:
        features = [view.features[branch] for view in self.probed]
        found = {}
        for name, targets in self.targets.items():
            given = None if name == "label" else self.labels
            scores = [s for each in features if (s := probes.probe(each, targets, given))]
            if scores:
                found[name] = {
                    "accuracy": fmean(score["accuracy"] for score in scores),
                    "chance": scores[0]["chance"],
                    "variance": fmean(probes.variance_share(f, targets, given) for f in features),
                }
        alone = np.array([self._by_client(v.branch_logits[branch]) for v in self.views.values()])
        elsewhere = alone[~np.eye(len(alone), dtype=bool)]
        return {
            "probes": found,
            "dimensions": fmean(map(probes.effective_dimensions, features)),
            "own": float(alone.diagonal().mean()),
            "others": mean_of_defined(elsewhere.tolist()),
        }

    def _centres(self, points: probes.Features) -> dict[str, Any]:
        """Per class, site and attribute: its number, and the mean and deviation of its points."""
        centres: dict[str, Any] = {}
        for target, values in self.targets.items():
            large = np.flatnonzero(np.bincount(values) >= FEWEST_IN_A_GROUP).tolist()
            groups = {value: points[values == value] for value in large}
            centres[target] = [
                {"group": value, "mean": each.mean(0).tolist(), "deviation": each.std(0).tolist()}
                for value, each in groups.items()
            ]
        return centres

    def _pair(self, client: str, peer: str) -> dict[str, float | None]:
        """How a site's two branches work together, with the specific one at full weight."""
        view, rows, hardware = self.views[client], self.sample.rows(client), self.runtime.hardware
        held_out = self.sample.examples.take(rows)
        own = self.runtime.federation.clients[client].train
        train = draw(of_classes(own, self.sample.classes), TRAINING_EXAMPLES)
        invariant, specific = (view.branch_logits[name][rows] for name in self.branches)
        model = self._load(client)
        assert isinstance(model, TwoBranch)
        measured: dict[str, float | None] = {
            "specific_weight": float(model.specific_weight),
            "dependence": None,
            "invariant": _accuracy(invariant, held_out.labels),
            "both": _accuracy(invariant + specific, held_out.labels),
            "both_on_training": None,
            "swapped": None,
        }
        if any(view is each for each in self.probed):
            a, b = view.features.values()
            measured["dependence"] = dependence(a, b, self.labels)
        if len(train):
            model.specific_weight.fill_(1)
            measured["both_on_training"] = _accuracy(outputs(model, train, hardware), train.labels)
        if peer != client:
            part = "specific.extractor."
            model.load_state_dict(prefixed(section(self._weights(peer), part), part), strict=False)
            if self.runtime.settings.reestimate:
                fit_statistics(model.specific, train, hardware)
            swapped = invariant + outputs(model.specific, held_out, hardware)
            measured["swapped"] = _accuracy(swapped, held_out.labels)
        return measured

    def _by_client(self, logits: Tensor) -> list[float]:
        rows = map(self.sample.rows, self.sample.clients)
        return [_accuracy(logits[each], self.labels[each]) for each in rows]

    def _load(self, client: str) -> nn.Module:
        return self.reused.load(self._weights(client)).eval()

    def _weights(self, client: str) -> Tensors:
        return read_tensors(self.runtime.folder.client_model(client))


def dependence(a: probes.Features, b: probes.Features, labels: Indices) -> float:
    """Linear CKA given the class: about 0 for independent features, and 1 for the same ones."""
    return float(CKA(a.shape[1])(*map(torch.from_numpy, (a, b, labels))))


def _accuracy(logits: Tensor, labels: Indices) -> float:
    return float((predicted_classes(logits.double().numpy()) == labels).mean())
