"""The two requests that open a run. Over files, a site can write them for itself."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.config.plugins import hub_location, is_published
from unskew.config.settings import Settings
from unskew.deploy.protocol.packets import Description, Join, Terms
from unskew.deploy.protocol.wire import Packet
from unskew.inputs import InputSpec
from unskew.tensors import Tensors, prefixed


def hello(run: str, terms: Terms, keys: str | None) -> Packet:
    return Packet("hello", terms.model_dump() | {"run": run} | ({"keys": keys} if keys else {}))


def invitation(
    run: str,
    terms: Terms,
    spec: InputSpec,
    classes: Sequence[str],
    sites: Sequence[str],
    initial: Tensors,
    trunk: Tensors | None,
    sends_trunk: bool = False,
    masking_keys: Mapping[str, Any] | None = None,
) -> Packet:
    """A site that is not sent the trunk loads the published one, and compares its hash."""
    join = Join(
        run=run,
        terms=terms,
        data=Description(
            kind=spec.kind, shape=spec.shape, classes=tuple(classes), columns=spec.columns
        ),
        sites=tuple(sites),
        table=spec.table,
        beside=spec.beside,
        target=spec.target,
        trunk=hash_of(trunk) if trunk and not sends_trunk else None,
        masking_keys=dict(masking_keys or {}),
    )
    weights = prefixed(initial, "initial/") | prefixed((sends_trunk and trunk) or {}, "trunk/")
    return Packet("join", join.model_dump(), weights)


def is_public(settings: Settings) -> bool:
    """Whether every site can get the backbone's weights by their name."""
    location = hub_location(settings.backbone or "")
    is_named = is_published(settings.backbone) and not (location and Path(location).is_dir())
    return is_named and settings.pretrained and not settings.weights


def hash_of(weights: Tensors) -> str:
    return hashlib.sha256(Packet("", {}, weights).encode()).hexdigest()
