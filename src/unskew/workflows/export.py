"""A trained model as one ONNX file that says how to feed it."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unskew.data import InputSpec
from unskew.errors import InputError, UnskewError, explaining_failures
from unskew.randomness import generator
from unskew.runs.files import write_bytes
from unskew.runs.trained import RunOrPath, StoredRun, open_run
from unskew.tensors import size_in_bytes

MOST_BYTES = 2**31 - 2**24
"""One ONNX file holds under 2 GiB, the graph included."""
TOLERANCE = 1e-3
"""How far onnxruntime's logits may lie from PyTorch's, as a share of the largest."""


@explaining_failures()
def export(
    run: RunOrPath,
    *,
    out: str | os.PathLike[str],
    client: str | None = None,
    method: Any = None,
    backbone: Any = None,
) -> Path:
    """Write a client's model, or the shared one, as an ONNX file. It needs the `onnx` extra.

    The graph's `input` is uint8 RGB of shape (batch, side, side, 3), or float32 vectors. Its
    outputs are `probabilities` and `logits`. The metadata holds `classes` and `input_shape` as
    JSON, and for images the `resize` filter. Where they apply, it also holds a table's `columns`
    and the `black_and_white` values of deeper images. The file appears only if onnxruntime agrees
    with PyTorch.

    Args:
        run: A finished run, or its folder.
        out: The file to write, whose name ends in `.onnx`.
        client: Whose model to write; by default the shared one.
        method: Your own method, if the run used one.
        backbone: Your own backbone, if the run used one.

    Returns:
        The path of the file.
    """
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise InputError(f"Export needs {missing[0]}. In unskew's folder: pip install '.[onnx]'")
    path = Path(out)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is not the name of an ONNX file. Give one such as model.onnx.")
    stored = open_run(run, method, backbone)
    model = _Served(stored.model(client)).eval()
    if size_in_bytes(model.state_dict()) > MOST_BYTES:
        raise InputError("The model is past ONNX's 2 GiB for one file. Use a smaller backbone.")

    graph = _convert(model, stored.spec)
    for key, value in _metadata(stored, client).items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    _verify(content, model, stored.spec)
    write_bytes(path, content)
    return path


class _Served(nn.Module):
    """Takes inputs as they are stored, so that a caller has no scaling to get wrong."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(x.float().permute(0, 3, 1, 2) / 255 if x.dtype == torch.uint8 else x)
        return logits.softmax(1), logits


def _convert(model: nn.Module, spec: InputSpec) -> Any:
    try:
        with _quietly():
            program = torch.onnx.export(
                model,
                (_sample(spec, 2),),
                input_names=["input"],
                output_names=["probabilities", "logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnskewError(f"PyTorch cannot express this backbone in ONNX: {reason}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto


def _metadata(stored: StoredRun, client: str | None) -> dict[str, str]:
    metadata = {
        "classes": json.dumps(stored.classes),
        "input_shape": json.dumps(stored.spec.shape),
        "client": json.dumps(client),
    }
    if stored.spec.columns:
        metadata["columns"] = json.dumps(stored.spec.columns)
    if ranges := sorted({scale[1:] for _, scale in stored.spec.of_client(client).scales}):
        metadata["black_and_white"] = json.dumps(ranges)
    return metadata | ({"resize": stored.spec.interpolation} if stored.spec.is_image else {})


@torch.no_grad()
def _verify(content: bytes, model: nn.Module, spec: InputSpec) -> None:
    """At batch sizes other than the one traced, which a backbone may have baked in."""
    import onnxruntime

    for batch in (1, 5):
        x = _sample(spec, batch)
        expected = model(x)[1].numpy()
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            (logits,) = session.run(["logits"], {"input": x.numpy()})
        except Exception as error:  # onnxruntime's errors share no other base
            raise UnskewError(f"onnxruntime cannot run the exported model: {error}") from error
        allowed = TOLERANCE * max(1, np.abs(expected).max())
        if logits.shape != expected.shape or not np.abs(logits - expected).max() <= allowed:
            raise UnskewError(
                "The exported model disagrees with PyTorch, so no file was written. "
                "The backbone must be deterministic in evaluation mode."
            )


def _sample(spec: InputSpec, batch: int) -> Tensor:
    rng, shape = generator(0, "export"), (batch, *spec.shape)
    if spec.is_image:
        return torch.from_numpy(rng.integers(256, size=shape, dtype=np.uint8))
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs and warns about its own internals, on which a user cannot act."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
