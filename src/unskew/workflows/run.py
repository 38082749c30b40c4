"""What users hold of a finished run."""

import os
import re
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from unskew.data.sources.in_memory import is_frame
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.runs.results import Results
from unskew.runs.results_file import read_confusions, with_confusions
from unskew.runs.trained import OpenedRun, StoredRun
from unskew.tasks import TASKS
from unskew.workflows.prediction import answer_all, new_outlines


class Run(OpenedRun):
    """The results and models of a finished run. It needs no training data and no network.

    `train`, `resume`, `adapt` and `load` return one. It can stand wherever a path is expected.

    Args:
        path: The run folder.
        method: Your own method, if the run used one. Only `model` needs it.
        backbone: Your own backbone, if the run used one. Only `model` needs it.

    Attributes:
        path: The run folder.
        classes: The names of the classes, in the order of a model's outputs.
        clients: The names of the sites that have a model.

    Raises:
        InputError: The folder holds no run, or one that is unfinished or damaged.
    """

    def __init__(self, path: str | os.PathLike[str], method: Any = None, backbone: Any = None):
        self._stored = StoredRun(path, method, backbone)
        self._confusions = read_confusions(self._stored.folder)
        self.path = self._stored.folder.path
        self.classes = self._stored.classes
        self.clients = self._stored.clients

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def results(self) -> Results:
        """The content of results.json, with each confusion matrix that `clients/` holds.

        For example, `results["accuracy"]["own"]` is the mean test accuracy over the sites, and
        `results["clients"][name]["accuracy"]` is that of one site.
        """
        whole = with_confusions(self._stored.results, self._confusions, len(self.classes))
        return cast(Results, whole)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl: for each round, its losses, validation scores and cost."""
        return self._stored.folder.read_history()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input: (3, side, side) for images, and (features,) for vectors."""
        return self._stored.spec.network_shape

    @property
    def classes_(self) -> Array:
        """`classes` as an array: of integers or booleans, if that is what all the names are."""
        if {name.lower() for name in self.classes} == {"false", "true"}:
            return np.array([name.lower() == "true" for name in self.classes])
        is_numbered = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.classes)
        return np.array(self.classes, np.int64 if is_numbered else object)

    def predict(self, inputs: Any, client: str | None = None, **options: Any) -> Any:
        """Label some inputs, as a scikit-learn estimator does.

        Args:
            inputs: As for `unskew.predict`.
            client: Whose model to use; by default the shared one.
            **options: `sensitivity`, `device`, `column` or `skip_unreadable`, as for
                `unskew.predict`.

        Returns:
            One of `classes_` for each input, or a regression's value. With several labels it is a
            column of 0 and 1 for each. An array gives an array. Other inputs give a pandas series
            or frame, with the index of your data frame or else the inputs' paths.
            Segmentation gives a list of masks, each with the axes and the size of its file, in
            which 0 is the background and the classes count from 1.
        """
        if self._stored.spec.has_masks:
            examples, outlines = new_outlines(self._stored, inputs, client, **options)
            sources: Any = examples.stacks
            return [each.as_stored(mask) for each, mask in zip(sources, outlines, strict=True)]
        names, (_, decided) = answer_all(self._stored, inputs, client, **options)
        if TASKS[self._stored.spec.task].is_multi_label:
            return _like(inputs, names, decided.astype(int), self.classes_)
        return _like(inputs, names, self.classes_[decided] if decided.ndim == 1 else decided[:, 0])

    def predict_proba(self, inputs: Any, client: str | None = None, **options: Any) -> Any:
        """Give each input's probabilities, with a column for each of `classes_`.

        It takes what `predict` takes. The likeliest class need not be the label, because labels
        weigh the classes equally and probabilities follow how common each is at the site.
        """
        if not TASKS[task := self._stored.spec.task].has_classes or self._stored.spec.has_masks:
            raise InputError(f"A model for {task} has no probabilities. Use `predict`.")
        options = {"sensitivity": {}} | options  # a threshold changes labels alone
        names, (predicted, _) = answer_all(self._stored, inputs, client, **options)
        return _like(inputs, names, predicted, self.classes_)

    def model(self, client: str | None = None) -> nn.Module:
        """Make a site's own model, or the shared one.

        Args:
            client: The site whose model to make. Without one, you get the shared model.

        Returns:
            A new module on the CPU, in evaluation mode. It maps a float batch of `input_shape`
            to logits, or to a regression's value. Images are RGB, with values from 0 to 1. It takes
            a table's encoded features and applies no threshold; `predict` and `export` do both.
            Of volumes or groups, the batch is one example's pictures. Columns beside an image are
            its second argument. Masks come as logits of the shape (batch, side, side, class).

        Raises:
            InputError: The site is unknown, its model is not in this copy of the folder, the
                method makes no shared model, or code of your own was not passed again.
        """
        model, rule = self._stored.model(client), self._stored.rule(client)
        if (rule.scale, rule.shift) != ([1], [0]):
            for name, values in {"output_scale": rule.scale, "output_shift": rule.shift}.items():
                model.register_buffer(name, torch.tensor(values), persistent=False)
            model.register_forward_hook(_rescaled)
        return model


def load(run: str | os.PathLike[str], *, method: Any = None, backbone: Any = None) -> Run:
    """Open a finished run.

    Opening a folder never imports code. To use the models of a run that had a method or a
    backbone of your own, pass that again.

    Args:
        run: The run folder.
        method: Your own method, as a subclass of `Method` or as `module:name`.
        backbone: Your own backbone, as you gave it to `train`.

    Returns:
        The run, with its results and its models.

    Raises:
        InputError: The folder holds no run, or one that is unfinished or damaged.
    """
    return Run(run, method, backbone)


def _like(inputs: Any, names: Array, values: Array, columns: Array | None = None) -> Any:
    if hasattr(inputs, "shape") and not is_frame(inputs):
        return values
    import pandas as pd

    keeps_index = isinstance(inputs, pd.DataFrame) and len(inputs) == len(values)
    index = inputs.index if keeps_index else pd.Index(names, name="path")
    return pd.Series(values, index) if columns is None else pd.DataFrame(values, index, columns)


def _rescaled(model: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    """A hook, so that the model keeps its class and the names of its parts."""
    return torch.addcmul(model.output_shift, outputs, model.output_scale)
