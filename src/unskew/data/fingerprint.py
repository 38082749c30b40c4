"""A hash of everything in a federation that a result depends on."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from unskew.data.federation import Client, Examples, Federation
from unskew.inputs import InputSpec


def fingerprint(
    clients: Mapping[str, Client],
    classes: Sequence[str],
    spec: InputSpec,
    content: Callable[[str, Examples], bytes],
) -> str:
    """`content` gives bytes that stand for the inputs of some of a named site's examples."""
    # Stored runs resume only while this text stays as it is.
    form = f"InputSpec(shape={spec.shape}, interpolation={spec.interpolation!a})"
    state = hashlib.sha256(f"({tuple(classes)!a}, {form})".encode())
    for name, client in clients.items():
        for split, examples in client.splits().items():
            state.update(ascii((name, split, len(examples))).encode())
            state.update(examples.labels.astype(np.int64).tobytes())
            state.update(b"" if examples.targets is None else examples.targets.tobytes())
            state.update(content(name, examples))
    return state.hexdigest()


def with_cells(federation: Federation) -> str:
    """Once it is settled which of the columns beside the inputs are used."""
    state = hashlib.sha256(federation.fingerprint.encode())
    for client in federation.clients.values():
        for examples in client.splits().values():
            state.update(examples.tabular.inputs().tobytes())
    return state.hexdigest()
